"""The TPU kernels without a TPU: their results in Pallas's interpret mode, and their lowering."""

import dataclasses
import functools
import importlib.util
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pmvla_jax.ops.attention import attention, splash
from pmvla_jax.ops.delta_rule import gated_delta_rule, tokamax
from pmvla_jax.ops.kernel_selection import TOLERANCE, OpCall, evaluate_op, validate_kernel
from pmvla_jax.ops.op import REFERENCE, Kernel
from tests.support import ROOT

requires_tokamax = pytest.mark.skipif(
    importlib.util.find_spec("tokamax") is None,
    reason="tokamax is not installed: it needs Python 3.12, and `make test-newest` installs it",
)


def make_delta_rule_inputs(length=150, head_dim=128):
    """Two key heads with two value heads each. The default `length` ends within the third chunk."""
    key = jax.ShapeDtypeStruct((2, length, 2, head_dim), jnp.bfloat16)
    value = jax.ShapeDtypeStruct((2, length, 2, 2, head_dim), jnp.bfloat16)
    gate = jax.ShapeDtypeStruct(value.shape[:-1], jnp.float32)
    return key, key, value, gate, gate, jax.ShapeDtypeStruct((2, length), jnp.int32)


DELTA_RULE_CALL = OpCall(gated_delta_rule, make_delta_rule_inputs(), "cpu", needs_gradients=True)


def replace_kernel(call, function):
    """Returns `call` with `function` as its op's only kernel, under the name "tokamax"."""
    kernel = Kernel("tokamax", "cpu", function, tokamax.is_applicable)
    return dataclasses.replace(call, op=dataclasses.replace(call.op, kernels=(kernel,)))


def fake_tpu_v6e(monkeypatch):
    """Makes this process's CPU pass for a TPU v6e in the device checks of this package and of tokamax."""
    from jax._src import tpu_info
    from tokamax._src.ops.kda.pallas_mosaic_tpu import PallasMosaicTpuKimiDeltaAttention

    get_v6e_info = functools.partial(tpu_info.get_tpu_info_for_chip, tpu_info.ChipVersion.TPU_V6E, 1)
    monkeypatch.setitem(tpu_info.registry, "cpu", get_v6e_info)
    monkeypatch.setattr(PallasMosaicTpuKimiDeltaAttention, "supported_on", lambda self, device: True)
    monkeypatch.setattr(tokamax, "_get_device_kind", lambda: "TPU v6 lite")


@pytest.fixture(scope="module")
def emulated_tpu():
    """A fake TPU v6e. As on a TPU, a matmul at the default precision rounds its operands to bfloat16."""
    bind = jax.lax.dot_general_p.bind

    def bind_with_rounding(*operands, precision, **params):
        if precision is None or precision[0] == jax.lax.Precision.DEFAULT:
            operands = (jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7) for x in operands)
        return bind(*operands, precision=precision, **params)

    with pytest.MonkeyPatch.context() as monkeypatch:
        fake_tpu_v6e(monkeypatch)
        monkeypatch.setattr(jax.lax.dot_general_p, "bind", bind_with_rounding)
        jax.clear_caches()  # Cached traces contain the matmuls from before or during the patch.
        yield
    jax.clear_caches()


@pytest.mark.parametrize(
    ("device_kind", "head_dim", "is_installed", "expected"),
    [
        ("TPU v6 lite", 128, True, True),
        ("TPU7x", 128, True, True),
        ("TPU v5", 128, True, False),
        ("TPU v5 lite", 128, True, False),
        ("cpu", 128, True, False),
        ("TPU v6 lite", 16, True, False),
        ("TPU v6 lite", 128, False, False),
    ],
)
def test_tokamax_applicability(device_kind, head_dim, is_installed, expected, monkeypatch):
    monkeypatch.setattr(tokamax, "_get_device_kind", lambda: device_kind)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: object() if is_installed else None)
    assert tokamax.is_applicable(*make_delta_rule_inputs(head_dim=head_dim)) is expected


def make_attention_inputs(length, num_heads, num_kv_heads, head_dim):
    query = jax.ShapeDtypeStruct((2, length, num_heads, head_dim), jnp.bfloat16)
    key = jax.ShapeDtypeStruct((2, length, num_kv_heads, head_dim), jnp.bfloat16)
    return query, key, key, None, jax.ShapeDtypeStruct((2, length), jnp.int32)


def test_splash_matches_the_reference_on_packed_sequences():
    kernel = Kernel("splash", "cpu", functools.partial(splash.compute_attention, interpret=True), bool)
    op = dataclasses.replace(attention, kernels=(kernel,))
    call = OpCall(op, make_attention_inputs(600, 4, 2, 128), "cpu", needs_gradients=True)
    (error,) = validate_kernel(call, "splash")
    assert error < TOLERANCE


def list_kernel_names(traced):
    return set(re.findall(r'kernel_name = "(\w+)"', traced.lower(lowering_platforms=("tpu",)).as_text()))


def test_splash_lowers_for_a_tpu_at_the_models_size():
    call = OpCall(attention, make_attention_inputs(2560, 16, 4, 256), "tpu", needs_gradients=True)
    kernel_names = list_kernel_names(evaluate_op.trace(call, "splash", call.inputs))
    assert {name.split("_")[2] for name in kernel_names} == {"fwd", "dq", "dkv"}


@requires_tokamax
@pytest.mark.usefixtures("emulated_tpu")
class TestTokamaxResults:
    @pytest.mark.parametrize("needs_gradients", [False, True])
    def test_it_passes_validation_without_warnings(self, needs_gradients, caplog):
        call = dataclasses.replace(DELTA_RULE_CALL, needs_gradients=needs_gradients)
        random_key_error, _, strong_decay_error = validate_kernel(call, "tokamax")
        assert random_key_error < 0.01
        assert strong_decay_error < 0.01
        assert caplog.messages == []

    def test_repeated_keys_keep_their_precision_under_remat(self, caplog):
        """There, JAX traces custom rules outside the caller's precision context."""
        call = replace_kernel(DELTA_RULE_CALL, jax.checkpoint(tokamax.compute_outputs))
        _, inputs, _ = gated_delta_rule.make_test_inputs(np.random.default_rng(0), *call.inputs)
        expected = evaluate_op(DELTA_RULE_CALL, "tokamax", inputs)
        assert_relative_errors_below(evaluate_op(call, "tokamax", inputs), expected, 1e-3)
        assert caplog.messages == []

    def test_only_the_strong_decay_inputs_expose_the_per_channel_kernels_overflow(self, monkeypatch):
        from tokamax import ops

        apply_kernel = ops.kimi_delta_attention

        def apply_per_channel(query, key, value, gate, beta, per_channel_gate, **options):
            return apply_kernel(query, key, value, jnp.broadcast_to(gate, key.shape), beta, **options)

        monkeypatch.setattr(ops, "kimi_delta_attention", apply_per_channel)

        def compute_without_resets(*inputs):
            # A reset is itself a strong decay, so only the log decays may supply one here.
            return tokamax.compute_outputs(*inputs[:-1], jnp.ones_like(inputs[-1]))

        call = replace_kernel(DELTA_RULE_CALL, compute_without_resets)
        call = dataclasses.replace(call, needs_gradients=False)
        all_inputs = gated_delta_rule.make_test_inputs(np.random.default_rng(0), *call.inputs)
        is_finite = [bool(jnp.isfinite(evaluate_op(call, "tokamax", inputs)).all()) for inputs in all_inputs]
        assert is_finite == [True, True, False]

    @pytest.mark.parametrize("strong_log_decay", [-100.0, -np.inf])
    def test_weak_decays_keep_their_precision_after_strong_decays(self, strong_log_decay):
        inputs = next(gated_delta_rule.make_test_inputs(np.random.default_rng(1), *DELTA_RULE_CALL.inputs))
        _, _, _, log_decay, _, _ = inputs
        log_decay[:, :40] = strong_log_decay
        log_decay[:, 64:128] = strong_log_decay
        assert_matches_reference(inputs)

    def test_the_state_resets_at_every_change_of_segment_id(self):
        inputs = next(gated_delta_rule.make_test_inputs(np.random.default_rng(2), *DELTA_RULE_CALL.inputs))
        _, _, value, log_decay, _, segment_ids = inputs
        # Leading padding, a repeated id, a change at a chunk boundary, and segments of one token.
        segment_ids[0] = np.repeat([0, 7, 2, 7, 0], [20, 44, 1, 70, 15])
        segment_ids[1] = np.repeat(np.arange(52), [*[1] * 50, 60, 40])
        log_decay /= 100
        assert_matches_reference(inputs)

        expected = evaluate_op(DELTA_RULE_CALL, "tokamax", inputs)[0]
        value[0, :20] *= 1000
        actual = evaluate_op(DELTA_RULE_CALL, "tokamax", inputs)[0]
        np.testing.assert_allclose(np.float32(actual[0, 20:]), np.float32(expected[0, 20:]), atol=1e-6)


def assert_relative_errors_below(actual, expected, tolerance):
    for arrays in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        actual_array, expected_array = map(np.float32, arrays)
        assert np.linalg.norm(actual_array - expected_array) < tolerance * np.linalg.norm(expected_array)


def assert_matches_reference(inputs):
    expected = evaluate_op(DELTA_RULE_CALL, REFERENCE, inputs, in_float32=True)
    assert_relative_errors_below(evaluate_op(DELTA_RULE_CALL, "tokamax", inputs), expected, 0.01)


def print_stage2_kernel_names():
    """Prints the kernels in the full-size train step. It needs a new process, to set the device count."""
    jax.config.update("jax_num_cpu_devices", 256)
    from tokamax._src.ops.kda import pallas_mosaic_tpu_bwd_kernel, pallas_mosaic_tpu_fwd_kernel

    from pmvla_jax.training.mesh import make_mesh
    from pmvla_jax.training.planning.planner import trace_step
    from pmvla_jax.training.planning.workload import workload
    from pmvla_jax.training.recipe import load_recipe

    monkeypatch = pytest.MonkeyPatch()
    fake_tpu_v6e(monkeypatch)
    for module in (pallas_mosaic_tpu_fwd_kernel, pallas_mosaic_tpu_bwd_kernel):
        monkeypatch.setattr(module, "get_interpret", lambda: False)
    recipe = load_recipe("stage2")
    mesh = make_mesh(recipe)
    assert mesh.size == 256
    print(*list_kernel_names(trace_step(recipe, workload(recipe), mesh, "tpu")))


@requires_tokamax
def test_the_stage2_step_lowers_for_256_tpus_with_both_kernels():
    """Outside `shard_map`, lowering a Mosaic kernel for several devices raises an error."""
    code = "from tests.ops.test_tpu_kernels import print_stage2_kernel_names; print_stage2_kernel_names()"
    process = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    # tokamax logs this if it is traced outside the context that also sets its precision.
    assert "Autotuning cache miss" not in process.stderr
    splash_names = ("splash_mha_fwd", "splash_mha_dq", "splash_mha_dkv")
    tokamax_names = ("fused_gate_intra", "kda_fwd_h_o", "kda_bwd_dAv", "fused_dhu_wy_intra")
    assert [name for name in (*splash_names, *tokamax_names) if name not in process.stdout] == []
