"""Choosing an op's implementation. A kernel is used only after it has matched the reference on the device."""

import dataclasses
import functools
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from pmvla_jax.ops.kernel_call import is_floating
from pmvla_jax.ops.op import REFERENCE, Op

# A relative error. Rounding to bfloat16 gives under 0.01, and a wrong mask or scale over 0.1.
TOLERANCE = 0.03
# On ill-conditioned inputs, a kernel may have this multiple of the bfloat16 reference's own error.
_MAX_ERROR_RATIO = 2.0

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class OpCall:
    """One use of an op on one device."""

    op: Op
    inputs: tuple[jax.ShapeDtypeStruct | None, ...]
    platform: str
    needs_gradients: bool
    options: tuple[tuple[str, Any], ...] = ()

    def __str__(self) -> str:
        return f"{self.op.name} {' '.join(str(list(x.shape)) for x in self.inputs[:2] if x is not None)}"


@functools.cache
def select_implementation(call: OpCall, kernel_names: tuple[str, ...]) -> str:
    """Returns the first of `kernel_names` that applies to `call` and passes validation, or "reference"."""
    for kernel in call.op.kernels:
        if kernel.name not in kernel_names or kernel.platform != call.platform:
            continue
        if not kernel.is_applicable(*call.inputs):
            continue
        # On another thread, validation is outside the caller's trace and mesh.
        with ThreadPoolExecutor(1) as executor:
            error = executor.submit(validate_kernel, call, kernel.name).exception()
        if error is None:
            log.info("%s uses %s", call, kernel.name)
            return kernel.name
        log.info("%s cannot use %s: %s", call, kernel.name, str(error).partition("\n")[0][:200])
    log.log(logging.DEBUG if call.platform == "cpu" else logging.INFO, "%s uses the reference", call)
    return REFERENCE


def validate_kernel(call: OpCall, implementation: str) -> list[float]:
    """Raises `ArithmeticError` if `implementation` differs from the float32 reference on the test inputs.

    Returns the largest relative error for each set of inputs.
    If `call.platform` is absent, as in a plan, the kernel only has to accept the shapes.
    """
    if jax.default_backend() != call.platform:
        evaluate_op.eval_shape(call, implementation, call.inputs)
        return []
    max_errors = []
    for inputs in call.op.make_test_inputs(np.random.default_rng(0), *call.inputs):
        expected = evaluate_op(call, REFERENCE, inputs, in_float32=True)
        errors = np.asarray(_compute_errors(evaluate_op(call, implementation, inputs), expected))
        max_errors.append(float(errors.max()))
        if (errors <= TOLERANCE).all():
            continue
        reference_errors = np.asarray(_compute_errors(evaluate_op(call, REFERENCE, inputs), expected))
        if not (errors <= np.maximum(TOLERANCE, _MAX_ERROR_RATIO * reference_errors)).all():
            raise ArithmeticError(
                f"the relative errors of its outputs and gradients are {np.round(errors, 3)}, "
                f"and those of the bfloat16 reference are {np.round(reference_errors, 3)}"
            )
    return max_errors


@functools.partial(jax.jit, static_argnames=("call", "implementation", "in_float32"))
def evaluate_op(call: OpCall, implementation: str, inputs: tuple[Any, ...], in_float32: bool = False) -> Any:
    """Returns the outputs and, if `call.needs_gradients`, the gradients of the floating-point inputs."""
    float_inputs = {
        index: x.astype(jnp.float32) if in_float32 else x for index, x in enumerate(inputs) if is_floating(x)
    }

    def apply_op(float_inputs: dict[int, Array]) -> Any:
        all_inputs = (float_inputs.get(index, x) for index, x in enumerate(inputs))
        return call.op(*all_inputs, implementation=implementation, **dict(call.options))

    def make_cotangent(output: Array) -> Array:
        # The same pseudorandom values in both dtypes.
        values = jnp.sin(jnp.arange(output.size, dtype=jnp.float32) % 10_007 * 12.9898)
        return values.astype(jnp.bfloat16).astype(output.dtype).reshape(output.shape)

    with jax.default_matmul_precision("highest" if in_float32 else None):
        if not call.needs_gradients:
            return apply_op(float_inputs)
        outputs, apply_vjp = jax.vjp(apply_op, float_inputs)
        return outputs, apply_vjp(jax.tree.map(make_cotangent, outputs))


@jax.jit
def _compute_errors(actual: Any, expected: Any) -> Array:
    errors = jax.tree.map(lambda a, e: jnp.linalg.norm(a - e) / jnp.linalg.norm(e), actual, expected)
    return jnp.stack(jax.tree.leaves(errors))
