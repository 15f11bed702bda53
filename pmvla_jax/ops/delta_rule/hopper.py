"""jax-linear-attention's gated delta rule, on H100 and H200 GPUs."""

import importlib.util
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from pmvla_jax.ops.delta_rule.reference import MIN_LOG_DECAY, Gates, Keys, Values

_CHUNK_SIZE = 64
_HEAD_DIMS = (64, 128)


def compute_outputs(
    query: Keys,
    key: Keys,
    value: Values,
    log_decay: Gates,
    beta: Gates,
    segment_ids: Int[Array, "B T"],
    **reference_options: object,
) -> Values:
    """Computes `reference.compute_outputs` with Mosaic GPU kernels."""
    from jla.ops.mosaic_gpu.gated_delta_rule import gated_delta_rule

    batch_size, length = segment_ids.shape
    # The library pads each sequence to whole chunks, which copies every input. Concatenating a few
    # sequences gives whole chunks without a copy.
    group_size = _CHUNK_SIZE // math.gcd(length, _CHUNK_SIZE)
    if batch_size % group_size:
        group_size = 1

    def concatenate_sequences(x: Array, *trailing_shape: int) -> Array:
        return x.reshape(batch_size // group_size, group_size * length, *trailing_shape)

    is_segment_start = jnp.diff(segment_ids, prepend=segment_ids[:, :1] - 1) != 0
    outputs, _ = gated_delta_rule(
        concatenate_sequences(query, *query.shape[2:]),
        concatenate_sequences(key, *key.shape[2:]),
        concatenate_sequences(value, -1, value.shape[-1]),
        concatenate_sequences(jnp.maximum(log_decay, MIN_LOG_DECAY), -1),
        concatenate_sequences(beta, -1),
        scale=1.0,
        segment_ids=jnp.cumsum(concatenate_sequences(is_segment_start), axis=1),
    )
    return outputs.reshape(value.shape)


def is_applicable(
    query: jax.ShapeDtypeStruct, key: object, value: jax.ShapeDtypeStruct, *other_inputs: object
) -> bool:
    """Returns whether the `hopper` extra is installed and supports the head dimensions."""
    has_supported_heads = query.shape[-1] in _HEAD_DIMS and value.shape[-1] in _HEAD_DIMS
    return has_supported_heads and importlib.util.find_spec("jla") is not None
