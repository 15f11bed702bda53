"""JAX's splash attention, on TPUs."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

_BLOCK_SIZE = 512


def compute_attention(
    query: Float[Array, "B T H e"],
    key: Float[Array, "B T G e"],
    value: Float[Array, "B T G e"],
    mask: None,
    segment_ids: Int[Array, "B T"],
    *,
    interpret: bool = False,
) -> Float[Array, "B T H e"]:
    """Computes `reference.compute_attention` for `segment_ids`. With `interpret`, it runs on a CPU."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash  # Pallas takes a second to import.

    _, length, num_heads, head_dim = query.shape
    padding = -length % _BLOCK_SIZE
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((length + padding,) * 2)] * num_heads),
        block_sizes=splash.BlockSizes(*[_BLOCK_SIZE] * 8),  # type: ignore[arg-type]
        interpret=interpret,
    )
    query = (query * head_dim**-0.5).astype(query.dtype)
    inputs = (jnp.pad(x, [(0, 0), (0, padding), (0, 0), (0, 0)]).swapaxes(1, 2) for x in (query, key, value))
    segment_ids = jnp.pad(segment_ids, [(0, 0), (0, padding)])
    return jax.vmap(kernel)(*inputs, splash.SegmentIds(segment_ids, segment_ids)).swapaxes(1, 2)[:, :length]


def is_applicable(
    query: jax.ShapeDtypeStruct, key: object, value: object, mask: object, segment_ids: object
) -> bool:
    """Returns whether the attention is causal and has blocks to skip."""
    return segment_ids is not None and query.shape[1] >= 2 * _BLOCK_SIZE
