"""The device mesh, and which rows of a batch each host reads."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from pmvla_jax.errors import InputError
from pmvla_jax.inputs.batch import Batch
from pmvla_jax.model.sharding import MESH_AXES, RULES
from pmvla_jax.training.hardware import GPUS_A_HOST
from pmvla_jax.training.recipe import Recipe

_MOST_TENSOR = 4  # Qwen3.5-4B has four key-value heads.


def mesh_shape(recipe: Recipe, devices: int, fast_groups: int) -> tuple[int, int, int]:
    """Weights are split where links are fast, in a TPU slice or a GPU host, and replicated beyond."""
    config, spare = recipe.mesh, min(devices // recipe.rows, _MOST_TENSOR)
    automatic = (
        1
        if config.replica or config.fsdp or spare < 2
        else math.gcd(devices // fast_groups, 1 << spare.bit_length() - 1)
    )
    tensor = config.tensor or automatic
    replica = config.replica or (max(devices // (config.fsdp * tensor), 1) if config.fsdp else fast_groups)
    fsdp = config.fsdp or max(devices // (replica * tensor), 1)
    if replica * fsdp * tensor != devices:
        raise InputError(
            f"A mesh of replica={replica}, fsdp={fsdp}, tensor={tensor} cannot use {devices} devices."
        )
    return replica, fsdp, tensor


def batch_shape(recipe: Recipe, groups: int) -> tuple[int, int]:
    """Returns (micro-batches, sequences per micro-batch), for `groups` of devices that share the batch."""
    accumulation = recipe.accumulation or 1
    return accumulation, math.ceil(recipe.rows / (groups * accumulation)) * groups


def make_mesh(recipe: Recipe, devices: Sequence[Any] | None = None) -> Mesh:
    devices = list(devices or jax.devices())
    if devices[0].platform != "tpu":
        whole_hosts = devices[0].platform == "gpu" and len(devices) % GPUS_A_HOST == 0
        shape = mesh_shape(recipe, len(devices), len(devices) // GPUS_A_HOST if whole_hosts else 1)
        grid = np.array(sorted(devices, key=lambda device: (device.process_index, device.id))).reshape(shape)
    else:
        slices = len({getattr(device, "slice_index", 0) for device in devices})
        replica, fsdp, tensor = mesh_shape(recipe, len(devices), slices)
        if replica % slices:
            raise InputError(f"mesh.replica={replica} has to be a multiple of the {slices} slices.")
        inside = (replica // slices, fsdp, tensor)
        if slices > 1:
            grid = mesh_utils.create_hybrid_device_mesh(
                inside, (slices, 1, 1), devices, allow_split_physical_axes=True
            )
        else:
            grid = mesh_utils.create_device_mesh(inside, devices, allow_split_physical_axes=True)
    return Mesh(grid, MESH_AXES, axis_types=(AxisType.Auto,) * 3)


@dataclasses.dataclass(frozen=True)
class RowPlacement:
    """A step's `rows`, as (parts, rows a part). Empty rows at the end let any devices divide them."""

    mesh: Mesh
    rows: int
    shape: tuple[int, int]

    @classmethod
    def of(cls, recipe: Recipe, mesh: Mesh) -> "RowPlacement":
        return cls(mesh, recipe.rows, batch_shape(recipe, mesh.size // mesh.shape["tensor"]))

    @classmethod
    def at_once(cls, rows: int, mesh: Mesh) -> "RowPlacement":
        groups = mesh.size // mesh.shape["tensor"]
        return cls(mesh, rows, (1, -(-rows // groups) * groups))

    @property
    def sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(None, RULES["batch"]))

    @functools.cached_property
    def lanes(self) -> list[int | None]:
        """This host's rows, with None for an empty one."""
        numbers = np.arange(np.prod(self.shape)).reshape(self.shape)
        indices = self.sharding.addressable_devices_indices_map(self.shape).values()
        own = np.unique([numbers[index] for index in indices])
        return [lane if lane < self.rows else None for lane in own.tolist()]

    def place(self, local: Batch) -> Batch:
        """The global batch, from the rows that `lanes` lists."""

        def place(rows: np.ndarray) -> jax.Array:
            by_part = rows.reshape(self.shape[0], len(rows) // self.shape[0], *rows.shape[1:])
            return jax.make_array_from_process_local_data(
                self.sharding, by_part, (*self.shape, *rows.shape[1:])
            )

        return Batch(*map(place, local))

    def abstract(self, row: Batch) -> Batch:
        return Batch(
            *(jax.ShapeDtypeStruct((*self.shape, *x.shape[1:]), x.dtype, sharding=self.sharding) for x in row)
        )
