"""Which parameters a run holds, in what precision, and which of them it trains."""

import jax.numpy as jnp
from jax.sharding import Mesh

from pmvla_jax.formats.architecture import Architecture
from pmvla_jax.formats.tensor_names import UNUSED
from pmvla_jax.model.adapters import adapter_shapes, is_adapter
from pmvla_jax.model.params import FlatParams, abstract_parameters, may_be_rounded
from pmvla_jax.training.recipe import Recipe


def peak_rate(recipe: Recipe, path: str) -> float:
    """Zero for a frozen parameter. An adapted expert still trains its encoders and its decoder."""
    part = path.split("/")[0]
    replaced = part in recipe.adapted_parts and (part != "expert" or "/stack/" in path)
    if part == UNUSED or (replaced and not is_adapter(path)):
        return 0.0
    return getattr(recipe.optimizer.rates, part)


def run_parameters(recipe: Recipe, architecture: Architecture, mesh: Mesh | None = None) -> FlatParams:
    """Shapes and shardings. A frozen matrix needs no float32 master, and is held as the products take it."""
    leaves = abstract_parameters(architecture, mesh)
    rounded = {
        path: like.update(dtype=jnp.dtype(recipe.dtype))
        for path, like in leaves.items()
        if may_be_rounded(path) and not peak_rate(recipe, path) and not path.startswith(UNUSED)
    }
    adapters = adapter_shapes(leaves, recipe.lora.rank, recipe.adapted_parts) if recipe.lora else {}
    return leaves | rounded | adapters
