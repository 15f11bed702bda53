"""The Qwen3.5 language model and its tied head."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pmvla_jax.formats.architecture import LayerType, TextArchitecture
from pmvla_jax.model.attention import AttentionCache, AttentionMetadata, GatedAttention
from pmvla_jax.model.execution import ExecutionConfig
from pmvla_jax.model.gated_delta_net import DeltaNetCache, GatedDeltaNet
from pmvla_jax.model.layers import RmsNorm, create_param, make_output_projection, project, project_jointly
from pmvla_jax.model.sharding import constrain
from pmvla_jax.model.stack import Stack, apply_remat
from pmvla_jax.ops import rotary

Hidden = Float[Array, "B T d"]
Cache = AttentionCache | DeltaNetCache | None
_ATTENTION_CLASSES = {"full_attention": GatedAttention, "linear_attention": GatedDeltaNet}


class Features(NamedTuple):
    """`layers` and `caches` have an entry for each group, stacked or listed as in `Stack`."""

    final: Hidden  # After the final norm.
    layers: Any  # The output of each layer of a group.
    caches: Any


class Layer(nn.Module):
    config: TextArchitecture
    execution_config: ExecutionConfig
    layer_type: LayerType

    @nn.compact
    def __call__(self, x: Hidden, metadata: AttentionMetadata, cache: Cache) -> tuple[Hidden, Cache]:
        config = self.config
        attention = _ATTENTION_CLASSES[self.layer_type](config, self.execution_config, name="mixer")
        attn_output, cache = attention(RmsNorm(config.norm_epsilon, name="mixer_norm")(x), metadata, cache)
        x += attn_output
        normed = RmsNorm(config.norm_epsilon, name="mlp_norm")(x)
        features = {"gate": config.mlp_width, "up": config.mlp_width}
        gate, up = project_jointly(self, normed, features, self.execution_config)
        hidden = jax.nn.silu(gate.astype(jnp.float32)) * up
        return x + make_output_projection(config.width, self.execution_config, "down")(hidden), cache


class LayerGroup(nn.Module):
    config: TextArchitecture
    execution_config: ExecutionConfig

    @nn.compact
    def __call__(
        self, x: Hidden, caches: tuple[Cache, ...] | None, metadata: AttentionMetadata
    ) -> tuple[Hidden, tuple[tuple[Hidden, ...], tuple[Cache, ...]]]:
        layer_class = apply_remat(Layer, self.execution_config)
        outputs = []
        new_caches = []
        for index, layer_type in enumerate(self.config.group):
            layer = layer_class(self.config, self.execution_config, layer_type, name=f"layer_{index}")
            x, cache = layer(x, metadata, caches[index] if caches else None)
            outputs.append(x)
            new_caches.append(cache)
        return x, (tuple(outputs), tuple(new_caches))


class Backbone(nn.Module):
    config: TextArchitecture
    execution_config: ExecutionConfig

    def setup(self) -> None:
        config = self.config
        init = nn.initializers.normal(config.width**-0.5)
        self.embedding = create_param(
            self, "embedding", init, (config.vocabulary, config.width), "vocabulary"
        )
        self.groups = Stack(LayerGroup, (config, self.execution_config), config.groups, self.execution_config)
        self.final_norm = RmsNorm(config.norm_epsilon)

    def embed(self, tokens: Int[Array, "B T"]) -> Hidden:
        """Returns the float32 embeddings of `tokens`."""
        return constrain(self.embedding[tokens].astype(jnp.float32), "batch")

    def __call__(
        self,
        x: Hidden,
        positions: Int[Array, "B T 3"],
        segment_ids: Int[Array, "B S"],
        caches: Any = None,
        cache_position: Int[Array, ""] | None = None,
    ) -> Features:
        config = self.config
        rotary_dim = int(config.head_size * config.rotary_fraction)
        inv_freq = rotary.compute_inv_freq(
            rotary_dim // 2, config.rotary_base, self.execution_config.rope_dtype
        )
        rope = rotary.embed_interleaved(positions, inv_freq, config.rotary_sections)
        x, outputs = self.groups(x, caches, AttentionMetadata(segment_ids, rope, cache_position))
        layers, caches = map(list, zip(*outputs, strict=True)) if self.execution_config.unroll else outputs
        return Features(self.final_norm(x).astype(self.execution_config.dtype), layers, caches)

    def compute_logits(self, final: Float[Array, "*b d"]) -> Float[Array, "*b V"]:
        """Returns the float32 logits of the hidden states `final`."""
        return project(final, self.embedding, self.execution_config).astype(jnp.float32)
