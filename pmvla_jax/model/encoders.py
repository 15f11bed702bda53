"""Other second encoders, for the ablations: a linear embedding, and one ViT for SigLIP2 and DINOv3."""

import functools
import math

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pmvla_jax.formats.architecture import EncoderArchitecture
from pmvla_jax.model.execution import ExecutionConfig
from pmvla_jax.model.layers import (
    LayerNorm,
    Linear,
    Mlp,
    attend,
    create_param,
    make_uniform_init,
    project,
)
from pmvla_jax.model.stack import Stack, apply_remat
from pmvla_jax.model.vision import extract_patches, merge_patches, resize_positions
from pmvla_jax.ops import rotary


class LinearEmbedding(nn.Module):
    token_side: int
    features: int
    execution_config: ExecutionConfig

    @nn.compact
    def __call__(self, images: Float[Array, "N H W 3"]) -> Float[Array, "N tokens features"]:
        return Linear(self.features, self.execution_config, column_parallel=False, name="projection")(
            extract_patches(images, self.token_side, 1)
        )


class VitBlock(nn.Module):
    config: EncoderArchitecture
    execution_config: ExecutionConfig

    @nn.compact
    def __call__(
        self, x: Float[Array, "N L d"], _: None, rope: rotary.RotaryEmbedding | None
    ) -> tuple[Float[Array, "N L d"], None]:
        config = self.config
        execution_config = self.execution_config
        is_dinov3 = config.kind == "dinov3"

        def apply_layer_scale(name: str, branch: Array) -> Array:
            return (
                (branch * create_param(self, name, nn.initializers.ones, (config.width,))).astype(x.dtype)
                if is_dinov3
                else branch
            )

        normed = LayerNorm(config.epsilon, name="attention_norm")(x)
        query, key, value = (
            Linear(
                config.width,
                execution_config,
                column_parallel=True,
                use_bias=not (is_dinov3 and name == "key"),
                name=name,
            )(normed).reshape(*x.shape[:2], config.heads, -1)
            for name in ("query", "key", "value")
        )
        if rope:
            query, key = rotary.apply_rope(query, rope), rotary.apply_rope(key, rope)
        x += apply_layer_scale(
            "attention_scale",
            Linear(config.width, execution_config, column_parallel=False, name="output")(
                attend(execution_config, query, key, value).reshape(x.shape)
            ),
        )
        mlp = Mlp(
            config.mlp_width,
            config.width,
            functools.partial(jax.nn.gelu, approximate=not is_dinov3),
            execution_config,
            name="mlp",
        )
        return x + apply_layer_scale("mlp_scale", mlp(LayerNorm(config.epsilon, name="mlp_norm")(x))), None


class Vit(nn.Module):
    """Its patches pass through a merger like the RGB tower's, which starts fresh."""

    config: EncoderArchitecture
    token_side: int
    features: int
    execution_config: ExecutionConfig

    @nn.compact
    def __call__(self, images: Float[Array, "N H W 3"]) -> Float[Array, "N tokens features"]:
        config = self.config
        execution_config = self.execution_config
        merge = self.token_side // config.patch
        grid, small = (
            (images.shape[1] // config.patch, images.shape[2] // config.patch),
            nn.initializers.normal(0.02),
        )
        init = make_uniform_init(3 * config.patch**2)
        kernel = create_param(
            self, "patch_weights", init, (config.width, 3, config.patch, config.patch), "embed"
        )
        x = project(
            extract_patches(images, config.patch, merge), kernel.reshape(config.width, -1), execution_config
        )
        x, rope = x + create_param(self, "patch_bias", init, (config.width,)), None
        if config.kind == "siglip2":
            table = create_param(self, "positions", small, (config.positions, config.width), None, "embed")
            x += extract_patches(resize_positions(table, grid), 1, merge)
        else:
            prefix = [
                create_param(self, name, small, (1, count, config.width))
                for name, count in (("class_token", 1), ("registers", config.registers))
            ]
            x = jnp.concatenate(
                [einops.repeat(jnp.concatenate(prefix, axis=1), "1 l d -> n l d", n=len(x)), x], axis=1
            )
            # Patch centers span -1 to 1, a whole turn each way. The tokens before them do not turn.
            centers = 2 * (np.indices(grid).transpose(1, 2, 0) + 0.5) / grid - 1
            angles = np.pad(
                2 * np.pi * extract_patches(centers, 1, merge), [(1 + config.registers, 0), (0, 0)]
            )
            rope = rotary.embed_grid(
                angles, rotary.compute_inv_freq(config.width // config.heads // 4, config.rotary_base)
            )
        blocks = Stack(
            apply_remat(VitBlock, execution_config),
            (config, execution_config),
            config.depth,
            execution_config,
            name="blocks",
        )
        x, _ = blocks(x.astype(execution_config.dtype), None, rope)
        x = LayerNorm(config.epsilon, name="final_norm")(x[:, -math.prod(grid) :])
        return merge_patches(x, merge, self.features, execution_config)
