"""The one table from logical axis names to the (replica, fsdp, tensor) mesh."""

import itertools
import math
from collections.abc import Mapping, Sequence

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array

MESH_AXES = ("replica", "fsdp", "tensor")
RULES: Mapping[str, tuple[str, ...]] = {
    "batch": ("replica", "fsdp"),
    "embed": ("fsdp",),  # The residual stream's side of a weight.
    "heads": ("tensor",),  # Also the MLP's intermediate channels.
    "vocabulary": ("tensor", "fsdp"),
    "layers": (),
}


def make_partition_spec(
    axes: Sequence[str | None], shape: Sequence[int], mesh_shape: Mapping[str, int]
) -> PartitionSpec:
    """Shards the leading axes of `shape`, named by `axes`. One that is not divisible is replicated."""
    entries = []
    for axis, length in zip(axes, shape, strict=False):
        names = tuple(name for name in RULES[axis] if mesh_shape[name] > 1) if axis else ()
        is_divisible = length % math.prod(mesh_shape[name] for name in names) == 0
        entries.append(names if names and is_divisible else None)
    return PartitionSpec(*entries)


def get_local_shape(
    shape: Sequence[int], spec: PartitionSpec, mesh_shape: Mapping[str, int]
) -> tuple[int, ...]:
    """Returns the shape of one device's shard of an array of `shape` under `spec`."""
    return tuple(
        length // math.prod(mesh_shape[name] for name in jax.tree.leaves(names))
        for length, names in itertools.zip_longest(shape, spec)
    )


def constrain(x: Array, *axes: str | None) -> Array:
    """Shards the activation `x` by its logical `axes`. Without a mesh it has no effect."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.size == 1:
        return x
    return jax.lax.with_sharding_constraint(x, make_partition_spec(axes, x.shape, mesh.shape))
