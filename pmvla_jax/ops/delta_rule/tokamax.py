"""tokamax's Kimi delta attention, on TPU v6 and later. With one gate per head it is the gated delta rule."""

import importlib.util
import re
from collections.abc import Callable

import einops
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pmvla_jax.ops.delta_rule.reference import Gates, Keys, Values

_CHUNK_SIZE = 64
_HEAD_DIMS = (128, 256)
_MIN_GENERATION = 6
# This scales the state by 1e-13, far below float32's rounding error. The kernel subtracts cumulative sums
# of log decays, so a lower value would only cost the later tokens of the chunk their precision.
_RESET_LOG_DECAY = -30.0


def compute_outputs(
    query: Keys,
    key: Keys,
    value: Values,
    log_decay: Gates,
    beta: Gates,
    segment_ids: Int[Array, "B T"],
    **reference_options: object,
) -> Values:
    """Computes `reference.compute_outputs` with Mosaic TPU kernels."""
    _, length, num_heads, group_size, _ = value.shape
    # The library's `segment_ids` need a static bound on the number of segments, and it pads each segment to
    # whole chunks with a gather. Decaying the state to zero at each segment's start needs neither.
    is_segment_start = jnp.diff(segment_ids, prepend=segment_ids[:, :1]) != 0
    is_reset = is_segment_start[..., None, None] | (log_decay < _RESET_LOG_DECAY)
    log_decay = jnp.where(is_reset, _RESET_LOG_DECAY, log_decay)
    # The library takes one query and key for each value head.
    query, key = (einops.repeat(x, "b t h k -> b t h r k", r=group_size) for x in (query, key))

    def convert_layout(x: Float[Array, "B T H R *d"]) -> Float[Array, "HR B padded_T *d"]:
        padding = [(0, 0), (0, -length % _CHUNK_SIZE), *[(0, 0)] * (x.ndim - 2)]
        return einops.rearrange(jnp.pad(x, padding), "b t h r ... -> (h r) b t ...")

    outputs = _apply_kernel(*map(convert_layout, (query, key, value, log_decay[..., None], beta)))
    return einops.rearrange(outputs[:, :, :length], "(h r) b t v -> b t h r v", h=num_heads)


def is_applicable(
    query: jax.ShapeDtypeStruct, key: object, value: jax.ShapeDtypeStruct, *other_inputs: object
) -> bool:
    """Returns whether tokamax is installed and supports the head dimensions and this host's TPU.

    It is false in a plan: without a TPU, tokamax emits Pallas's interpreter instead of its kernels.
    """
    has_supported_heads = query.shape[-1] in _HEAD_DIMS and value.shape[-1] in _HEAD_DIMS
    generation = re.match(r"TPU ?v?(\d+)", _get_device_kind())
    has_supported_tpu = generation is not None and int(generation[1]) >= _MIN_GENERATION
    return has_supported_heads and has_supported_tpu and importlib.util.find_spec("tokamax") is not None


def _get_device_kind() -> str:
    return jax.local_devices()[0].device_kind


def _call_library(
    query: Float[Array, "H B T dk"],
    key: Float[Array, "H B T dk"],
    value: Float[Array, "H B T dv"],
    log_decay: Float[Array, "H B T 1"],
    beta: Float[Array, "H B T"],
) -> Float[Array, "H B T dv"]:
    from tokamax import config
    from tokamax.ops import kimi_delta_attention

    # The kernel inverts each chunk's triangular matrix by a power series, whose terms cancel on repeated
    # keys. A TPU's default precision rounds them to bfloat16, which multiplies the errors by up to 7.
    # The autotuning cache has no entries for the model's shapes, and logs a warning for each miss.
    with jax.default_matmul_precision("highest"), config.ignore_autotuning_cache(True):
        outputs, _ = kimi_delta_attention(
            query,
            key,
            value,
            log_decay,
            beta,
            scale=1.0,
            per_channel_gate=False,  # The kernel for per-channel gates overflows on strong decays.
            chunk_size=_CHUNK_SIZE,
            implementation="mosaic",
        )
    return outputs


def _compute_gradients(
    apply_vjp: Callable[[Array], tuple[Array, ...]], cotangent: Float[Array, "H B T dv"]
) -> tuple[Array, ...]:
    from tokamax import config

    with config.ignore_autotuning_cache(True):
        return apply_vjp(cotangent)


# Under `scan` or `remat`, JAX would trace the library's rules after `_call_library` has returned, at the
# default precision. These rules trace them inside the call. The backward kernel needs only the default.
# `optimize_remat` preempts the library's own, which would trace a forward pass without residuals later.
_apply_kernel = jax.custom_vjp(_call_library)
_apply_kernel.defvjp(lambda *inputs: jax.vjp(_call_library, *inputs), _compute_gradients, optimize_remat=True)
