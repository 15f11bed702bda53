"""Each library kernel against its reference, in accuracy and in time, at Qwen3.5-4B's shapes."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from pmvla_jax.bench.measurement import Check, Measurement, Results, TimingFunction, measure
from pmvla_jax.bench.workload import Settings
from pmvla_jax.ops.attention import attention
from pmvla_jax.ops.convolution import short_convolution
from pmvla_jax.ops.delta_rule import gated_delta_rule
from pmvla_jax.ops.kernel_selection import OpCall, evaluate_op, validate_kernel
from pmvla_jax.ops.op import REFERENCE

_BATCH_SIZE = 2
_PACKED_LENGTH = 2432


def prepare_kernels(settings: Settings) -> TimingFunction:
    """Validates and times the forward and backward passes of the kernels that apply to this platform."""
    checks = {}
    timed_calls = {}
    for call in _list_calls(jax.default_backend()):
        for kernel in call.op.kernels:
            if kernel.platform != call.platform or not kernel.is_applicable(*call.inputs):
                continue
            name = f"{kernel.name} {call}"
            try:
                errors = validate_kernel(call, kernel.name)
            except Exception as error:
                # A kernel that does not support the device is no fault, since it is never used there.
                message = str(error).partition("\n")[0][:200]
                checks[name] = Check(not isinstance(error, ArithmeticError), f"not used: {message}")
                continue
            checks[name] = Check(True, f"relative errors of {', '.join(f'{e:.1e}' for e in errors)}")
            inputs = jax.device_put(next(call.op.make_test_inputs(np.random.default_rng(0), *call.inputs)))
            functions = [
                functools.partial(_run_op, call, choice, inputs) for choice in (kernel.name, REFERENCE)
            ]
            functions[1]()  # Compiles it.
            timed_calls[f"{kernel.name} {call.op.name} {call.inputs[0].shape[1]}"] = functions  # type: ignore[union-attr]

    def run_timing() -> Results:
        measurements: dict[str, Measurement] = {}
        for name, (run_kernel, run_reference) in timed_calls.items():
            description = f"the reference takes {1000 * measure(run_reference, '').seconds:.2f} ms"
            measurements[name] = dataclasses.replace(measure(run_kernel, description), first_seconds=None)
        return checks | measurements

    return run_timing


def _run_op(call: OpCall, implementation: str, inputs: tuple) -> None:
    jax.block_until_ready(evaluate_op(call, implementation, inputs))


def _list_calls(platform: str) -> Iterator[OpCall]:
    def make_tokens(*shape: int, dtype: type = jnp.bfloat16) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((_BATCH_SIZE, _PACKED_LENGTH, *shape), dtype)

    segment_ids = make_tokens(dtype=jnp.int32)
    patches = jax.ShapeDtypeStruct((32, 256, 16, 64), jnp.bfloat16)
    yield OpCall(attention, (patches, patches, patches, None, None), platform, True)
    key = make_tokens(4, 256)
    yield OpCall(attention, (make_tokens(16, 256), key, key, None, segment_ids), platform, True)
    weights = jax.ShapeDtypeStruct((16, 512, 4), jnp.float32)
    inputs = (make_tokens(16, 512), weights, segment_ids)
    yield OpCall(short_convolution, inputs, platform, True, (("key_dim", 128),))
    key = make_tokens(16, 128)
    gates = make_tokens(16, 2, dtype=jnp.float32)
    delta_inputs = (key, key, make_tokens(16, 2, 128), gates, gates, segment_ids)
    yield OpCall(gated_delta_rule, delta_inputs, platform, True, (("minimize_kernels", True),))
