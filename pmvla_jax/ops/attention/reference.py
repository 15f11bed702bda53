"""Grouped-query attention in plain JAX."""

import einops
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


def compute_attention(
    query: Float[Array, "B T H e"],
    key: Float[Array, "B S G e"],
    value: Float[Array, "B S G e"],
    mask: Bool[Array, "B #T S"] | None = None,
    segment_ids: Int[Array, "B T"] | None = None,
) -> Float[Array, "B T H e"]:
    """Attends under `mask`, or causally within each of `segment_ids`. The softmax is float32.

    A fully masked query gets a finite, meaningless result.
    """
    if segment_ids is not None:
        mask = make_causal_mask(segment_ids)
    query = einops.rearrange(query, "b t (g r) e -> b g r t e", g=key.shape[2])
    key, value = (einops.rearrange(x, "b s g e -> b g s e") for x in (key, value))
    scores = jnp.einsum("bgrte,bgse->bgrts", query, key, preferred_element_type=jnp.float32)
    scores *= query.shape[-1] ** -0.5
    if mask is not None:
        scores = jnp.where(mask[:, None, None], scores, -1e30)
    weights = jax.nn.softmax(scores).astype(value.dtype)
    return einops.rearrange(jnp.einsum("bgrts,bgse->bgrte", weights, value), "b g r t e -> b t (g r) e")


def make_causal_mask(segment_ids: Int[Array, "B T"]) -> Bool[Array, "B T T"]:
    """Returns the mask under which a token attends to itself and to earlier tokens of its segment."""
    return jnp.tri(segment_ids.shape[1], dtype=bool) & (segment_ids[:, :, None] == segment_ids[:, None, :])
