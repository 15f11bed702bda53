"""The optimiser and its schedule."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from pmvla_jax.model.params import FlatParams, Params, flatten, is_kernel, unflatten
from pmvla_jax.training.recipe import OptimizerConfig, Recipe
from pmvla_jax.training.trainable import peak_rate


def schedule(config: OptimizerConfig, steps: int, update: Int[Array, ""]) -> Float[Array, ""]:
    """The share of the peak rate: a line up from 0, then a cosine down. Updates count from 0."""
    warmup = round(config.warmup_share * steps)
    progress = jnp.clip((update - warmup) / max(steps - warmup, 1), 0, 1)
    cosine = config.final_share + (1 - config.final_share) * (1 + jnp.cos(jnp.pi * progress)) / 2
    return jnp.where(update < warmup, update / max(warmup, 1), cosine)


def direction(config: OptimizerConfig) -> optax.GradientTransformation:
    """From clipped gradients to the step for a rate of 1."""
    scaling = optax.scale_by_adam(*config.betas, eps=config.epsilon)
    if config.kind == "adafactor":
        scaling = optax.chain(optax.scale_by_factored_rms(), optax.clip_by_block_rms(1.0))
    elif config.kind == "muon":
        scaling = optax.partition({"matrix": _muon(config.betas[0]), "other": scaling}, _muon_labels)
    return optax.chain(scaling, optax.add_decayed_weights(config.weight_decay))


def descend(recipe: Recipe, params: FlatParams, updates: FlatParams, share: Float[Array, ""]) -> FlatParams:
    return {path: params[path] - peak_rate(recipe, path) * share * update for path, update in updates.items()}


def _muon(momentum: float) -> optax.GradientTransformation:
    """Orthogonal updates, scaled to the size that Adam's have, so that both take the same rates."""

    def axes(matrix: Array) -> optax.contrib.MuonDimensionNumbers:
        is_patch_kernel = matrix.ndim > 3
        return optax.contrib.MuonDimensionNumbers(
            *((tuple(range(1, matrix.ndim)), 0) if is_patch_kernel else (-1, -2))
        )

    def scale(update: Array, _: object) -> Array:
        sides = (len(update), update[0].size) if update.ndim > 3 else update.shape[-2:]
        return 0.2 * max(sides) ** 0.5 * update

    orthogonal = optax.contrib.scale_by_muon(
        beta=momentum, weight_dimension_numbers=lambda tree: jax.tree.map(axes, tree)
    )
    return optax.chain(orthogonal, optax.stateless_with_tree_map(scale))


def _muon_labels(params: Params) -> Params:
    is_matrix = {path: is_kernel(path) or path.endswith("patch_weights") for path in flatten(params)}
    return unflatten({path: "matrix" if matrix else "other" for path, matrix in is_matrix.items()})
