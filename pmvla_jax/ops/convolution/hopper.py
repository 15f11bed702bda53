"""jax-linear-attention's fused convolution, on H100 and H200 GPUs."""

import functools
import importlib.util
import math

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, PartitionSpec
from jaxtyping import Array, Float, Int

from pmvla_jax.ops.convolution.reference import QueryKeyValue

# Each thread block walks 64 tokens in sequence, so fewer tokens than this leave most of the GPU idle.
_MIN_TOKENS = 1024


def convolve_qkv(
    qkv: Float[Array, "B T H C"],
    weights: Float[Array, "H C W"],
    segment_ids: Int[Array, "B T"],
    *,
    key_dim: int,
) -> QueryKeyValue:
    """Computes `reference.convolve_qkv` with one kernel each for the queries, the keys and the values."""
    function = functools.partial(_convolve_on_one_device, key_dim=key_dim)
    if jax.sharding.get_abstract_mesh().empty and jax.device_count() > 1:
        # With several visible devices, the library runs only inside a `shard_map`.
        mesh = AbstractMesh((1,), ("device",))
        spec = PartitionSpec()
        function = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return function(qkv, weights, segment_ids)


def is_applicable(qkv: jax.ShapeDtypeStruct, *other_inputs: object) -> bool:
    """Returns whether the `hopper` extra is installed and `qkv` has enough tokens."""
    return importlib.util.find_spec("jla") is not None and math.prod(qkv.shape[:2]) >= _MIN_TOKENS


def _convolve_on_one_device(
    qkv: Float[Array, "B T H C"], weights: Float[Array, "H C W"], segment_ids: Int[Array, "B T"], key_dim: int
) -> QueryKeyValue:
    from jla.ops.mosaic_gpu.short_conv import short_conv
    from jla.ops.mosaic_gpu.short_conv_l2norm import short_conv_l2norm

    normalizing_conv = functools.partial(short_conv_l2norm, head_dim=key_dim)
    split_indices = [key_dim, 2 * key_dim]
    query, key, value = (
        convolve(
            x.reshape(*x.shape[:2], -1), x_weights.reshape(-1, weights.shape[-1]), segment_ids=segment_ids
        ).reshape(x.shape)
        for convolve, x, x_weights in zip(
            (normalizing_conv, normalizing_conv, short_conv),
            jnp.split(qkv, split_indices, axis=-1),
            jnp.split(weights, split_indices, axis=1),
            strict=True,
        )
    )
    return query, key, value
