"""The inverse of a unit lower-triangular matrix, by block doubling."""

import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

# Up to this size, blocks are too small for a matrix unit. As elementwise sums, their matmuls fuse.
_MAX_ELEMENTWISE_SIZE = 8
# With at most this many entries in a batch of blocks, a kernel launch costs more than the arithmetic.
_MAX_LAUNCH_BOUND_ENTRIES = 1 << 16


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def invert_unit_lower(
    matrix: Float[Array, "*b C C"], minimize_kernels: bool = False
) -> Float[Array, "*b C C"]:
    """Returns the inverse of the identity plus the strictly lower triangle of `matrix`.

    Block doubling stays exact on repeated keys, where a power series loses every digit.
    `minimize_kernels` is for accelerators.
    """
    return _invert_blocks(matrix, minimize_kernels)


def _invert_blocks(matrix: Float[Array, "*b C C"], minimize_kernels: bool) -> Float[Array, "*b C C"]:
    """inverse([[A, 0], [B, D]]) = [[A', 0], [-D' B A', D']], with A and D inverted in one batched call."""
    size = matrix.shape[-1]
    if size == 1:
        return jnp.ones_like(matrix)
    if size % 2:
        padding = [*[(0, 0)] * (matrix.ndim - 2), (0, 1), (0, 1)]
        return _invert_blocks(jnp.pad(matrix, padding), minimize_kernels)[..., :size, :size]
    half = size // 2
    diagonal_blocks = jnp.stack([matrix[..., :half, :half], matrix[..., half:, half:]])
    upper, lower = _invert_blocks(diagonal_blocks, minimize_kernels)
    is_launch_bound = minimize_kernels and upper.size <= _MAX_LAUNCH_BOUND_ENTRIES
    max_elementwise_size = 2 * _MAX_ELEMENTWISE_SIZE if is_launch_bound else _MAX_ELEMENTWISE_SIZE
    multiply = _multiply_elementwise if half <= max_elementwise_size else _multiply
    corner = -multiply(lower, multiply(matrix[..., half:, :half], upper))
    return jnp.block([[upper, jnp.zeros_like(upper)], [corner, lower]])


def _multiply(a: Float[Array, "*b n n"], b: Float[Array, "*b n n"]) -> Float[Array, "*b n n"]:
    return jnp.matmul(a, b, precision="highest")


def _multiply_elementwise(a: Float[Array, "*b n n"], b: Float[Array, "*b n n"]) -> Float[Array, "*b n n"]:
    return functools.reduce(jnp.add, (a[..., :, i, None] * b[..., None, i, :] for i in range(a.shape[-1])))


def _run_forward(matrix: Array, minimize_kernels: bool) -> tuple[Array, Array]:
    inverse = checkpoint_name(_invert_blocks(matrix, minimize_kernels), "inverse")
    return inverse, inverse


def _run_backward(minimize_kernels: bool, inverse: Array, cotangent: Array) -> tuple[Array]:
    return (-jnp.tril(inverse.mT @ cotangent @ inverse.mT, -1),)


invert_unit_lower.defvjp(_run_forward, _run_backward)
