"""The backbone's linear attention: Gated DeltaNet."""

from typing import NamedTuple

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from pmvla_jax.formats.architecture import TextArchitecture
from pmvla_jax.model.attention import AttentionMetadata
from pmvla_jax.model.execution import ExecutionConfig, apply_op
from pmvla_jax.model.layers import (
    RmsNorm,
    create_param,
    make_output_projection,
    make_uniform_init,
    project_jointly,
)
from pmvla_jax.ops.convolution import short_convolution
from pmvla_jax.ops.delta_rule import gated_delta_rule
from pmvla_jax.ops.delta_rule.reference import Gates, State, compute_outputs_and_state, decode_token


class DeltaNetCache(NamedTuple):
    conv_state: Float[Array, "B W H channels"]  # The convolution's last inputs.
    recurrent_state: State


class GatedDeltaNet(nn.Module):
    """Takes complete sequences and no cache, or one token and the cache of those before it."""

    config: TextArchitecture
    execution_config: ExecutionConfig

    @nn.compact
    def __call__(
        self, x: Float[Array, "B T d"], metadata: AttentionMetadata, cache: DeltaNetCache | None
    ) -> tuple[Float[Array, "B T d"], DeltaNetCache | None]:
        config = self.config
        execution_config = self.execution_config
        num_heads = config.delta_key_heads
        key_dim, _, value_channels = config.delta_sections
        channels = 2 * key_dim + value_channels
        kernel_size = config.convolution_width
        head_shape = (*x.shape[:2], num_heads, -1)
        value_shape = (*head_shape, config.delta_value_size)

        features = {"qkvz": num_heads * (channels + value_channels), "gates": 2 * config.delta_value_heads}
        qkvz, gates = project_jointly(self, x, features, execution_config)
        qkv, z = jnp.split(qkvz.reshape(head_shape), [channels], axis=-1)
        z = checkpoint_name(z, "matmul")  # With the convolution kernel's residuals, this replaces `qkvz`.
        weight_shape = (num_heads * channels, 1, kernel_size)
        weights = create_param(self, "convolution", make_uniform_init(kernel_size), weight_shape, "heads")
        weights = weights.reshape(num_heads, channels, kernel_size)
        log_decay, beta = self._compute_gates(gates)

        if cache is None:
            segment_ids = metadata.segment_ids
            query, key, value = apply_op(
                short_convolution, execution_config, qkv, weights, segment_ids, key_dim=key_dim
            )
            inputs = (query, key, value.reshape(value_shape), log_decay, beta, segment_ids)
            is_accelerator = execution_config.platform != "cpu"
            if execution_config.return_cache:
                output, state = compute_outputs_and_state(*inputs, minimize_kernels=is_accelerator)
                # A prompt is longer than the convolution, so its last inputs are never padding.
                cache = DeltaNetCache(qkv[:, -kernel_size:], state)
            else:
                output = apply_op(
                    gated_delta_rule, execution_config, *inputs, minimize_kernels=is_accelerator
                )
        else:
            conv_state = jnp.concatenate([cache.conv_state[:, 1:], qkv], axis=1)
            segment_ids = jnp.ones(conv_state.shape[:2], int)
            query, key, value = short_convolution(conv_state, weights, segment_ids, key_dim=key_dim)
            token = (query, key, value[:, -1:].reshape(value_shape), log_decay, beta)
            output, state = decode_token(cache.recurrent_state, *(array[:, -1] for array in token))
            cache = DeltaNetCache(conv_state, state)

        # The output is linear in the queries, so their scale is applied here, where it fuses with the norm.
        output = output.reshape(value_shape).astype(jnp.float32) * key_dim**-0.5
        output = RmsNorm(config.norm_epsilon, zero_centered=False, name="output_norm")(output)
        output *= jax.nn.silu(z.reshape(value_shape).astype(jnp.float32))
        output_projection = make_output_projection(config.width, execution_config, "output")
        return output_projection(output.reshape(*x.shape[:2], -1)), cache

    def _compute_gates(self, gates: Float[Array, "B T gates"]) -> tuple[Gates, Gates]:
        """Returns the log decay and beta."""
        num_heads = self.config.delta_key_heads
        shape = (self.config.delta_value_heads,)
        b, a = einops.rearrange(gates.astype(jnp.float32), "b t (h s r) -> s b t h r", h=num_heads, s=2)
        A_log = create_param(self, "log_rate", nn.initializers.zeros, shape).reshape(num_heads, -1)
        dt_bias = create_param(self, "step_bias", _init_dt_bias, shape).reshape(num_heads, -1)
        return -jnp.exp(A_log) * jax.nn.softplus(a + dt_bias), jax.nn.sigmoid(b)


def _init_dt_bias(key: Array, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
    """Returns biases at which a head's state decays over 50 to 1,000 tokens."""
    return jax.random.uniform(key, shape, dtype, minval=-7, maxval=-4)
