"""The action expert's dropout masks, sampled for all blocks at once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Key

from pmvla_jax.formats.architecture import ExpertArchitecture


class DropoutSites(NamedTuple):
    """One value for each dropout of a block. A site's index seeds its mask, so the order is fixed."""

    attention_output: Any
    mlp_hidden: Any
    mlp_output: Any


def get_keep_probabilities(config: ExpertArchitecture) -> DropoutSites:
    """Returns the probability that each site of a block keeps a value."""
    keep_probability = 1 - config.dropout
    final_keep_probability = keep_probability if config.final_dropout else 1
    # The attention output passes two dropouts, which are equivalent to one.
    return DropoutSites(keep_probability * final_keep_probability, keep_probability, final_keep_probability)


def sample_masks(
    config: ExpertArchitecture, keys: Key[Array, "B"], num_blocks: int, token_shape: tuple[int, ...]
) -> DropoutSites:
    """Returns masks of shape (num_blocks, B, *token_shape, features), or None at sites without dropout.

    Each sequence has its own key, so its masks do not depend on how the batch is split. Sampling them
    outside the blocks keeps the generator's many instructions out of every unrolled and recomputed layer.
    """

    def split_keys(keys: Key[Array, "B"], _: None) -> tuple[Key[Array, "B"], Key[Array, "B"]]:
        next_keys, block_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        return next_keys, block_keys

    _, block_keys = jax.lax.scan(split_keys, keys, length=num_blocks)

    def sample_site(site_index: int, keep_probability: float, features: int) -> Array | None:
        def sample_sequence(key: Key[Array, ""]) -> Array:
            site_key = jax.random.fold_in(key, site_index)
            return jax.random.bernoulli(site_key, keep_probability, (*token_shape, features))

        return None if keep_probability == 1 else jax.vmap(jax.vmap(sample_sequence))(block_keys)

    features = (config.width, 4 * config.width, config.width)
    masks = DropoutSites(*map(sample_site, range(3), get_keep_probabilities(config), features))
    # Without the barrier, XLA would fuse a copy of the generator into each consumer.
    return jax.lax.optimization_barrier(masks)


def apply_dropout(
    x: Float[Array, "*shape"], mask: Bool[Array, "*shape"] | None, keep_probability: float
) -> Float[Array, "*shape"]:
    """Zeroes `x` outside `mask` and rescales the rest. Without `mask` it returns `x`."""
    return x if mask is None else jnp.where(mask, x / keep_probability, 0)
