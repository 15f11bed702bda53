"""The backbone's gated softmax attention."""

from typing import NamedTuple

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pmvla_jax.formats.architecture import TextArchitecture
from pmvla_jax.model.execution import ExecutionConfig
from pmvla_jax.model.layers import Linear, RmsNorm, attend, make_output_projection
from pmvla_jax.ops.rotary import RotaryEmbedding, apply_rope


class AttentionMetadata(NamedTuple):
    segment_ids: Int[
        Array, "B S"
    ]  # While decoding, those of the entire cache, with 0 at unwritten positions.
    rope: RotaryEmbedding
    cache_position: Int[Array, ""] | None = None  # While decoding, the new token's index in the cache.


class AttentionCache(NamedTuple):
    keys: Float[Array, "B S G e"]
    values: Float[Array, "B S G e"]


class GatedAttention(nn.Module):
    """Takes complete sequences and no cache, or one token and the cache of those before it."""

    config: TextArchitecture
    execution_config: ExecutionConfig

    @nn.compact
    def __call__(
        self, x: Float[Array, "B T d"], metadata: AttentionMetadata, cache: AttentionCache | None
    ) -> tuple[Float[Array, "B T d"], AttentionCache | None]:
        config = self.config
        execution_config = self.execution_config
        features = 2 * (config.heads + config.key_value_heads) * config.head_size
        qkv = Linear(features, execution_config, column_parallel=True, use_bias=False, name="qkv")(x)
        qkv = einops.rearrange(qkv, "b t (g n e) -> b t g n e", g=config.key_value_heads, e=config.head_size)
        query, gate = einops.rearrange(qkv[..., :-2, :], "b t g (r s) e -> s b t (g r) e", s=2)
        query, key = (
            apply_rope(RmsNorm(config.norm_epsilon, name=name)(heads), metadata.rope).astype(qkv.dtype)
            for name, heads in (("query_norm", query), ("key_norm", qkv[..., -2, :]))
        )
        entries = AttentionCache(key, qkv[..., -1, :])
        if cache is None:
            cache = entries
            attn_output = attend(execution_config, query, *entries, segment_ids=metadata.segment_ids)
        else:
            cache = jax.tree.map(
                lambda stored, new: stored.at[:, metadata.cache_position].set(new[:, 0]), cache, entries
            )
            attn_output = attend(execution_config, query, *cache, mask=metadata.segment_ids[:, None] > 0)
        attn_output *= jax.nn.sigmoid(gate.astype(jnp.float32))
        output_projection = make_output_projection(config.width, execution_config, "output")
        output = output_projection(attn_output.reshape(*x.shape[:2], -1))
        return output, cache if execution_config.return_cache else None
