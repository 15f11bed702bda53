"""The action expert: a transformer that reads the backbone and predicts a noisy action chunk's velocity.

Time runs from 0 (noise) to 1 (data). B sequences contain A action chunks, each at R timesteps.
Block i attends to backbone layer i's images if i mod 4 is 0, to its text if it is 2, and otherwise to itself.
"""

import functools
import operator
from typing import Any, NamedTuple

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

from pmvla_jax.formats.architecture import CODER_WIDTH, TIME_FEATURES, ExpertArchitecture, TextArchitecture
from pmvla_jax.model.dropout import DropoutSites, apply_dropout, get_keep_probabilities, sample_masks
from pmvla_jax.model.execution import ExecutionConfig
from pmvla_jax.model.layers import (
    LayerNorm,
    Linear,
    Mlp,
    attend,
    create_param,
    gelu,
    standardize,
)
from pmvla_jax.model.sharding import constrain
from pmvla_jax.model.stack import Stack, apply_remat

Chunks = Float[Array, "B A R horizon action_dim"]
Tokens = Float[Array, "B A R S D"]
DropoutKeys = Key[Array, "B"] | None
_EPSILON = 1e-5


class CrossAttentionSource(NamedTuple):
    """The image tokens or the text tokens of a prompt, and which action chunk may attend to each."""

    token_indices: Int[Array, "B K"]
    mask: Bool[Array, "B A K"]


Sources = tuple[CrossAttentionSource, CrossAttentionSource]


class Context(NamedTuple):
    """The inputs of one block that do not depend on the noisy actions."""

    modulation: Float[Array, "#B #A R 2D"]
    key_value: Float[Array, "B K 2D"] | None


class BlockContext(nn.Module):
    config: ExpertArchitecture
    execution_config: ExecutionConfig

    @nn.compact
    def __call__(self, time: Float[Array, "#B #A R D"], hidden: Float[Array, "B K d"] | None) -> Context:
        hidden_size = self.config.width
        make_linear = functools.partial(Linear, execution_config=self.execution_config)
        modulation = make_linear(2 * hidden_size, column_parallel=False, name="modulation")(time)
        if hidden is None:
            return Context(modulation, None)
        normed = LayerNorm(_EPSILON, name="norm")(hidden)
        projected = make_linear(hidden_size, column_parallel=False, name="projection")(normed)
        key_value = make_linear(2 * hidden_size, column_parallel=True, name="key_value")(projected)
        return Context(modulation, key_value)


class ContextGroup(nn.Module):
    config: ExpertArchitecture
    execution_config: ExecutionConfig
    num_blocks: int

    @nn.compact
    def __call__(
        self, _: None, layers: tuple[Float[Array, "B T d"], ...] | None, shared_input: tuple[Array, Sources]
    ) -> tuple[None, tuple[Context, ...]]:
        time, sources = shared_input
        block_class = apply_remat(BlockContext, self.execution_config)
        contexts = []
        for index in range(self.num_blocks):
            hidden = None
            if layers is not None and index % 2 == 0:
                token_indices = _get_source(sources, index).token_indices[..., None]
                hidden = jnp.take_along_axis(layers[index], token_indices, axis=1, mode="clip")
                hidden = constrain(hidden, "batch")
            block = block_class(self.config, self.execution_config, name=f"block_{index}")
            contexts.append(block(time, hidden))
        return None, tuple(contexts)


class Block(nn.Module):
    config: ExpertArchitecture
    execution_config: ExecutionConfig

    @nn.compact
    def __call__(
        self, x: Tokens, context: Context, mask: Bool[Array, "B A K"], dropout_masks: DropoutSites
    ) -> Tokens:
        config = self.config
        drop_attention_output, drop_mlp_hidden, drop_mlp_output = (
            functools.partial(apply_dropout, mask=dropout_mask, keep_probability=keep_probability)
            for dropout_mask, keep_probability in zip(
                dropout_masks, get_keep_probabilities(config), strict=True
            )
        )
        scale, shift = jnp.split(context.modulation[..., None, :].astype(jnp.float32), 2, axis=-1)
        attn_output = self._attend(standardize(x, _EPSILON) * (1 + scale) + shift, context.key_value, mask)
        output_projection = Linear(config.width, self.execution_config, column_parallel=False, name="output")
        x += drop_attention_output(output_projection(attn_output.reshape(x.shape)))
        mlp = self._create_mlp()
        return x + drop_mlp_output(mlp(standardize(x, _EPSILON), drop_mlp_hidden))

    def _create_mlp(self) -> Mlp:
        config = self.execution_config
        sizes = (4 * self.config.width, self.config.width)
        if config.platform == "gpu" and not config.training:
            # XLA turns this form of `gelu` into a cuBLAS epilogue, which runs in float32.
            return Mlp(*sizes, jax.nn.gelu, config, activation_dtype=config.dtype, name="mlp")
        return Mlp(*sizes, gelu, config, name="mlp")

    def _attend(
        self, x: Tokens, key_value: Float[Array, "B K 2D"] | None, mask: Bool[Array, "B A K"]
    ) -> Array:
        hidden_size = self.config.width
        head_dim = self.config.head_size
        if key_value is None:
            qkv = Linear(3 * hidden_size, self.execution_config, column_parallel=True, name="qkv")(x)
            return self._attend_to_self(qkv)
        query = Linear(hidden_size, self.execution_config, column_parallel=True, name="query")(x)
        query = einops.rearrange(query, "b a r s (h e) -> b (a r s) h e", e=head_dim)
        key, value = jnp.unstack(
            einops.rearrange(key_value, "b k (h n e) -> b k h n e", n=2, e=head_dim), axis=3
        )
        mask = jnp.repeat(mask, x.shape[2] * x.shape[3], axis=1)
        return attend(self.execution_config, query, key, value, mask=mask)

    def _attend_to_self(self, qkv: Float[Array, "B A R S 3D"]) -> Array:
        config = self.execution_config
        num_timesteps, length = qkv.shape[2:4]
        qkv = einops.rearrange(qkv, "b a r s (h n e) -> (b a r) s h n e", n=3, e=self.config.head_size)
        mask = None
        if config.platform == "gpu" and num_timesteps > 1:
            # A chunk's timesteps share one masked sequence: alone, each is too short for cuDNN's tiles.
            qkv = qkv.reshape(-1, num_timesteps * length, *qkv.shape[2:])
            timestep_ids = np.arange(num_timesteps).repeat(length)
            mask = jnp.broadcast_to(timestep_ids[:, None] == timestep_ids, (len(qkv), *[qkv.shape[1]] * 2))
        query, key, value = jnp.unstack(qkv, axis=3)
        return attend(config, query, key, value, mask=mask)


class BlockGroup(nn.Module):
    config: ExpertArchitecture
    execution_config: ExecutionConfig

    @nn.compact
    def __call__(
        self, x: Tokens, per_layer_input: tuple[tuple[Context, ...], DropoutSites], sources: Sources
    ) -> tuple[Tokens, tuple[Tokens, ...]]:
        contexts, dropout_masks = per_layer_input
        block_class = apply_remat(Block, self.execution_config)
        outputs = []
        for index, context in enumerate(contexts):
            block = block_class(self.config, self.execution_config, name=f"block_{index}")
            block_masks = jax.tree.map(operator.itemgetter(index), dropout_masks)
            x = block(x, context, _get_source(sources, index).mask, block_masks)
            outputs.append(x)
        return x, tuple(outputs)


class ActionExpert(nn.Module):
    config: ExpertArchitecture
    text_config: TextArchitecture
    execution_config: ExecutionConfig

    def setup(self) -> None:
        config = self.config
        execution_config = self.execution_config
        hidden_size = config.width
        num_groups = self.text_config.groups
        self.time_encoder = Mlp(hidden_size, hidden_size, jax.nn.silu, execution_config)
        context_arguments = (config, execution_config, len(self.text_config.group))
        self.context = Stack(ContextGroup, context_arguments, num_groups, execution_config)
        self.state_encoder = Mlp(CODER_WIDTH, hidden_size, jax.nn.relu, execution_config)
        self.action_input = Linear(hidden_size, execution_config, column_parallel=False)
        self.action_encoder = Mlp(hidden_size, hidden_size, jax.nn.silu, execution_config)
        if config.add_positions:
            init = nn.initializers.normal(0.02)
            self.positions = create_param(
                self, "positions", init, (config.positions, hidden_size), None, "embed"
            )
        self.groups = Stack(BlockGroup, (config, execution_config), num_groups, execution_config)
        self.decoder = Mlp(CODER_WIDTH, config.action_dim, jax.nn.relu, execution_config)

    def compute_contexts(
        self, layers: Any, sources: Sources | None, timestep_indices: Int[Array, "#B #A R"]
    ) -> Any:
        """Returns each block's `Context`, for all `timestep_indices`. Without `layers` it has no keys."""
        num_frequencies = TIME_FEATURES // 2
        angles = timestep_indices[..., None] * _compute_frequencies(num_frequencies, num_frequencies - 1)
        time = self.time_encoder(jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1))
        return self.context(None, layers, (jax.nn.silu(time.astype(jnp.float32)), sources))[1]

    def predict_velocity(
        self,
        actions: Chunks,
        timestep_indices: Int[Array, "#B #A R"],
        state: Float[Array, "B A state_dim"],
        contexts: Any,
        sources: Sources,
        dropout_keys: DropoutKeys = None,
    ) -> Chunks:
        """Returns the velocity of the noisy `actions`, given the `contexts` for their `timestep_indices`."""
        config = self.config
        embedded = self.action_input(actions)
        angles = timestep_indices[..., None, None] * _compute_frequencies(
            config.width // 2, config.width // 2
        )
        time = jnp.broadcast_to(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1), embedded.shape)
        x = self.action_encoder(jnp.concatenate([embedded, time], axis=-1)).astype(jnp.float32)
        if config.add_positions:
            x += self.positions[: config.horizon]
        state_token = einops.repeat(self.state_encoder(state), "b a d -> b a r 1 d", r=actions.shape[2])
        x = constrain(jnp.concatenate([state_token, x], axis=-2), "batch")
        masks = DropoutSites(None, None, None)
        if dropout_keys is not None and config.dropout:
            masks = sample_masks(config, dropout_keys, self.text_config.depth, x.shape[1:-1])
            masks = jax.tree.map(
                lambda mask: mask.reshape(self.text_config.groups, -1, *mask.shape[1:]), masks
            )
        x, _ = self.groups(x, (contexts, masks), sources)
        return self.decoder(x[..., 1:, :]).astype(jnp.float32)


def _get_source(sources: Sources, block_index: int) -> CrossAttentionSource:
    image_source, text_source = sources
    return image_source if block_index % 4 < 2 else text_source


def _compute_frequencies(count: int, period: int) -> Float[np.ndarray, "count"]:
    return (10_000 ** (-np.arange(count) / period)).astype(np.float32)
