import dataclasses
import logging
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pmvla_jax.errors import InputError
from pmvla_jax.ops.attention import attention
from pmvla_jax.ops.attention.reference import compute_attention
from pmvla_jax.ops.delta_rule import gated_delta_rule, reference
from pmvla_jax.ops.kernel_selection import OpCall, select_implementation, validate_kernel
from pmvla_jax.ops.op import Kernel
from tests.support import ROOT


def make_abstract(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


KEY = make_abstract(2, 20, 2, 8)
MASKED_INPUTS = (make_abstract(2, 9, 2, 8), KEY, KEY, make_abstract(2, 9, 20, dtype=bool), None)
PACKED_INPUTS = (make_abstract(2, 20, 4, 8), KEY, KEY, None, make_abstract(2, 20, dtype=jnp.int32))


def make_call(op, function, inputs, needs_gradients=True):
    """Returns a call of `op` whose only kernel, named "cudnn", is `function` and runs on the CPU."""
    op = dataclasses.replace(op, kernels=(Kernel("cudnn", "cpu", function, lambda *inputs: True),))
    return OpCall(op, inputs, "cpu", needs_gradients)


@pytest.mark.parametrize("inputs", [MASKED_INPUTS, PACKED_INPUTS])
def test_cudnn_is_asked_for_the_same_attention(inputs, monkeypatch):
    """JAX's own implementation of the call replaces cuDNN's."""
    original = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *a, implementation, **k: original(*a, **k))
    (error,) = validate_kernel(OpCall(attention, inputs, "cpu", True), "cudnn")
    assert 0 < error < 0.01


@pytest.mark.parametrize(
    "wrong_kernel",
    [
        lambda q, k, v, mask, ids: compute_attention(q, k, v),
        lambda q, k, v, mask, ids: compute_attention(q * 1.3, k, v, mask),
        lambda q, k, v, mask, ids: compute_attention(q, jax.lax.stop_gradient(k), v, mask),
        lambda q, k, v, mask, ids: compute_attention(q, k, v, mask) * np.nan,
    ],
)
def test_validation_rejects_a_wrong_attention_kernel(wrong_kernel):
    with pytest.raises(ArithmeticError):
        validate_kernel(make_call(attention, wrong_kernel, MASKED_INPUTS), "cudnn")


def invert_by_power_series(matrix, minimize_kernels):
    power = -jnp.tril(matrix, -1)
    inverse = jnp.eye(matrix.shape[-1]) + power
    for _ in range(5):
        power @= power
        inverse += inverse @ power
    return inverse


def ignore_segments(*inputs):
    return reference.compute_outputs(*inputs[:5], jnp.ones_like(inputs[5]))


def use_power_series(*inputs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reference, "invert_unit_lower", invert_by_power_series)
        return reference.compute_outputs(*inputs)


@pytest.mark.parametrize("wrong_kernel", [ignore_segments, use_power_series])
def test_validation_covers_packed_segments_and_repeated_keys(wrong_kernel):
    key = make_abstract(2, 64, 1, 32)
    gates = make_abstract(2, 64, 1, 1, dtype=jnp.float32)
    inputs = (key, key, make_abstract(2, 64, 1, 1, 8), gates, gates, make_abstract(2, 64, dtype=jnp.int32))
    with pytest.raises(ArithmeticError):
        validate_kernel(make_call(gated_delta_rule, wrong_kernel, inputs, needs_gradients=False), "cudnn")


def test_only_an_allowed_and_correct_kernel_is_selected_also_inside_a_trace(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pmvla_jax"), "propagate", True)
    caplog.set_level(logging.INFO, "pmvla_jax")
    correct = make_call(attention, compute_attention, MASKED_INPUTS)
    wrong = make_call(attention, lambda q, k, v, mask, ids: v[:, :9], MASKED_INPUTS)
    selected = []
    for call, names in ((correct, ("cudnn",)), (correct, ("hopper",)), (wrong, ("cudnn",))):
        jax.eval_shape(lambda call=call, names=names: selected.append(select_implementation(call, names)))
    assert selected == ["cudnn", "reference", "reference"]
    assert "attention [2, 9, 2, 8] [2, 20, 2, 8] uses cudnn" in caplog.text
    assert "cannot use cudnn: the relative errors" in caplog.text


def test_an_unknown_implementation_is_named():
    with pytest.raises(InputError, match="Did you mean 'cudnn'"):
        attention(*MASKED_INPUTS, implementation="cudn")


def test_layers_share_one_trace_of_each_pass_of_a_kernel():
    traces = []

    def record_trace(*inputs):
        traces.append(inputs)
        return compute_attention(*inputs)

    op = make_call(attention, record_trace, MASKED_INPUTS).op

    def apply_layers(x):
        for _ in range(4):
            x = op(x, x, x, None, None, implementation="cudnn")
        return x.sum()

    jax.eval_shape(jax.grad(apply_layers), make_abstract(2, 5, 2, 8, dtype=jnp.float32))
    assert len(traces) == 1


def test_each_device_passes_a_kernel_its_sequences_and_heads():
    code = """
import dataclasses, jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_num_cpu_devices", 4)
from pmvla_jax.model.execution import ExecutionConfig, apply_op
from pmvla_jax.model.sharding import MESH_AXES
from pmvla_jax.ops.attention import attention
from pmvla_jax.ops.op import Kernel

shapes = set()
kernel = Kernel("cudnn", "cpu", lambda *x: shapes.add(x[0].shape) or attention(*x), lambda *x: True)
op = dataclasses.replace(attention, kernels=(kernel,))
rng = np.random.default_rng(0)
segment_ids = np.cumsum(rng.random((4, 6)) < 0.3, axis=1, dtype=np.int32)
mesh = jax.make_mesh((1, 2, 2), MESH_AXES, axis_types=(jax.sharding.AxisType.Auto,) * 3)
for num_kv_heads, expected_shape in ((2, (2, 6, 2, 8)), (1, (2, 6, 4, 8))):
    inputs = [rng.normal(size=(4, 6, heads, 8)).astype("f4") for heads in (4, num_kv_heads, num_kv_heads)]
    def compute_gradients(attend):
        return jax.jit(jax.grad(lambda inputs: jnp.sin(attend(*inputs, None, segment_ids)).sum()))(inputs)
    expected = compute_gradients(attention)
    shapes.clear()
    with jax.set_mesh(mesh):
        actual = compute_gradients(lambda *inputs: apply_op(op, ExecutionConfig(), *inputs))
    assert shapes == {expected_shape}, shapes
    for actual_gradient, expected_gradient in zip(actual, expected):
        np.testing.assert_allclose(actual_gradient, expected_gradient, atol=1e-5)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
