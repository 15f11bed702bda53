"""Qwen3.5's vision tower. One encodes RGB and a second, of the same shape, encodes pointmaps."""

import functools
import math
from typing import Any, NamedTuple

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from pmvla_jax.formats.architecture import VisionArchitecture
from pmvla_jax.model.execution import ExecutionConfig
from pmvla_jax.model.layers import (
    LayerNorm,
    Linear,
    Mlp,
    attend,
    create_param,
    gelu,
    make_uniform_init,
    project,
)
from pmvla_jax.model.sharding import constrain
from pmvla_jax.model.stack import Stack, apply_remat
from pmvla_jax.ops import rotary

PATCH_EMBEDDING = "patch_embedding"  # The name of a precomputed `PatchEmbedding` among a tower's parameters.
_EPSILON = 1e-6


class PatchEmbedding(NamedTuple):
    """A tower's input layer for one image size. It depends only on the weights."""

    kernel: Float[Array, "d values"]
    offsets: Float[Array, "L d"]  # The bias plus the position embedding.


def extract_patches(
    images: Shaped[Any, "*b H W c"], patch_size: int, spatial_merge_size: int
) -> Shaped[Any, "*b L values"]:
    """Flattens each patch of `images` channel first. Patches that merge into one token are consecutive."""
    pattern = "... (h mh y) (w mw x) c -> ... (h w mh mw) (c y x)"
    return einops.rearrange(
        images, pattern, mh=spatial_merge_size, mw=spatial_merge_size, y=patch_size, x=patch_size
    )


class VisionBlock(nn.Module):
    config: VisionArchitecture
    execution_config: ExecutionConfig

    @nn.compact
    def __call__(
        self, x: Float[Array, "N L d"], _: None, rope: rotary.RotaryEmbedding
    ) -> tuple[Float[Array, "N L d"], None]:
        config = self.config
        execution_config = self.execution_config
        normed = LayerNorm(_EPSILON, name="attention_norm")(x)
        qkv = Linear(3 * config.width, execution_config, column_parallel=True, name="qkv")(normed)
        query, key, value = jnp.unstack(qkv.reshape(*x.shape[:2], config.heads, 3, -1), axis=3)
        query, key = (rotary.apply_rope(heads, rope) for heads in (query, key))
        attn_output = attend(execution_config, query, key, value).reshape(x.shape)
        x += Linear(config.width, execution_config, column_parallel=False, name="output")(attn_output)
        mlp = Mlp(config.mlp_width, config.width, gelu, execution_config, name="mlp")
        return x + mlp(LayerNorm(_EPSILON, name="mlp_norm")(x)), None


class VisionTower(nn.Module):
    config: VisionArchitecture
    features: int
    execution_config: ExecutionConfig

    @nn.compact
    def __call__(self, images: Float[Array, "N H W 3"]) -> Float[Array, "N tokens features"]:
        config = self.config
        execution_config = self.execution_config
        grid = (images.shape[1] // config.patch, images.shape[2] // config.patch)
        kernel, offsets = self._get_patch_embedding(grid)
        x = project(extract_patches(images, config.patch, config.merge), kernel, execution_config) + offsets
        x = constrain(x.astype(execution_config.dtype), "batch")

        coordinates = extract_patches(np.indices(grid).transpose(1, 2, 0), 1, config.merge)
        head_dim = config.width // config.heads
        inv_freq = rotary.compute_inv_freq(head_dim // 4, 10_000, execution_config.rope_dtype)
        block_class = apply_remat(VisionBlock, execution_config)
        blocks = Stack(block_class, (config, execution_config), config.depth, execution_config, name="blocks")
        x, _ = blocks(x, None, rotary.embed_grid(coordinates, inv_freq))

        x = LayerNorm(_EPSILON, name="merger_norm")(x)
        return merge_patches(x, config.merge, self.features, execution_config)

    def _get_patch_embedding(self, grid: tuple[int, int]) -> PatchEmbedding:
        if self.has_variable("params", PATCH_EMBEDDING):
            return self.variables["params"][PATCH_EMBEDDING]
        config = self.config
        shape = (config.width, 3, config.temporal_patch, config.patch, config.patch)
        init = make_uniform_init(math.prod(shape[1:]))
        weights = create_param(self, "patch_weights", init, shape, "embed")
        bias = create_param(self, "patch_bias", init, shape[:1])
        table_shape = (config.positions, config.width)
        table = create_param(self, "positions", nn.initializers.normal(0.02), table_shape, None, "embed")
        return compute_patch_embedding(weights, bias, table, grid, config.merge)


def compute_patch_embedding(
    weights: Float[Array, "d 3 time y x"],
    bias: Float[Array, "d"],
    position_table: Float[Array, "positions d"],
    grid: tuple[int, int],
    spatial_merge_size: int,
) -> PatchEmbedding:
    """Combines a tower's stored input parameters for images of `grid` patches."""
    # Every time step contains the same frame, so their weights act as their sum.
    kernel = weights.sum(axis=2).reshape(len(weights), -1)
    positions = extract_patches(resize_positions(position_table, grid), 1, spatial_merge_size)
    return PatchEmbedding(kernel, bias + positions)


def merge_patches(
    x: Float[Array, "N L d"], spatial_merge_size: int, features: int, config: ExecutionConfig
) -> Float[Array, "N tokens features"]:
    """Merges adjacent patches of `x` into tokens. It adds a `merger` to the calling module."""
    x = einops.rearrange(x, "n (t m) d -> n t (m d)", m=spatial_merge_size**2)
    exact_gelu = functools.partial(jax.nn.gelu, approximate=False)
    return Mlp(x.shape[-1], features, exact_gelu, config, name="merger")(x)


def resize_positions(
    table: Float[Array, "positions d"], grid: tuple[int, int]
) -> Float[Array, "rows columns d"]:
    """Interpolates the square position `table` bilinearly to `grid`, with the corners aligned."""
    side = math.isqrt(len(table))
    rows, columns = (_compute_bilinear_weights(length, side) for length in grid)
    return jnp.einsum("ri,ijd,cj->rcd", rows, table.reshape(side, side, -1), columns, precision="highest")


def _compute_bilinear_weights(length: int, side: int) -> Float[np.ndarray, "length side"]:
    distances = np.abs(np.linspace(0, side - 1, length)[:, None] - np.arange(side))
    return np.maximum(1 - distances, 0).astype(np.float32)
