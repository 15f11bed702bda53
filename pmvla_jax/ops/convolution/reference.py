"""A causal depthwise convolution, SiLU, and the L2 normalization of queries and keys, in plain JAX."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

QueryKeyValue = tuple[Float[Array, "B T H dk"], Float[Array, "B T H dk"], Float[Array, "B T H values"]]


def convolve_qkv(
    qkv: Float[Array, "B T H C"],
    weights: Float[Array, "H C W"],
    segment_ids: Int[Array, "B T"],
    *,
    key_dim: int,
) -> QueryKeyValue:
    """Convolves `qkv` within each segment, in float32, and splits it after `key_dim` and twice that."""
    length = qkv.shape[1]
    kernel_size = weights.shape[-1]
    weights = weights.astype(jnp.float32)
    padded = jnp.pad(qkv, [(0, 0), (kernel_size - 1, 0), (0, 0), (0, 0)])
    padded_ids = jnp.pad(segment_ids, [(0, 0), (kernel_size - 1, 0)])
    total = qkv * weights[..., -1]
    for tap in range(kernel_size - 1):
        is_same_segment = (padded_ids[:, tap : tap + length] == segment_ids)[..., None, None]
        total += jnp.where(is_same_segment, padded[:, tap : tap + length], 0) * weights[..., tap]
    query, key, value = jnp.split(jax.nn.silu(total), [key_dim, 2 * key_dim], axis=-1)
    return _normalize(query).astype(qkv.dtype), _normalize(key).astype(qkv.dtype), value.astype(qkv.dtype)


def _normalize(x: Float[Array, "*b d"]) -> Float[Array, "*b d"]:
    return x * jax.lax.rsqrt(jnp.sum(x**2, axis=-1, keepdims=True) + 1e-6)
