"""cuDNN's flash attention, on NVIDIA GPUs."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pmvla_jax.ops.attention.reference import make_causal_mask


def compute_attention(
    query: Float[Array, "B T H e"],
    key: Float[Array, "B S G e"],
    value: Float[Array, "B S G e"],
    mask: Bool[Array, "B #T S"] | None = None,
    segment_ids: Int[Array, "B T"] | None = None,
) -> Float[Array, "B T H e"]:
    """Computes `reference.compute_attention` with cuDNN."""
    is_causal = segment_ids is not None  # The kernel then skips half of its blocks.
    if segment_ids is not None:
        mask = make_causal_mask(segment_ids)
    if mask is not None:
        # A fully masked query would overflow in the backward pass, so it attends to every key.
        mask |= ~mask.any(axis=-1, keepdims=True)
        mask = jnp.broadcast_to(mask, (*query.shape[:2], key.shape[1]))[:, None]
    return jax.nn.dot_product_attention(
        query, key, value, mask=mask, is_causal=is_causal, implementation="cudnn"
    )


def is_applicable(query: jax.ShapeDtypeStruct, *other_inputs: object) -> bool:
    """Returns whether cuDNN supports the head dimension of `query`."""
    return query.shape[-1] % 8 == 0
