"""Devices to compile for, made from a description."""

import contextlib
import dataclasses
import importlib.util
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies

from pmvla_jax.errors import InputError, unknown
from pmvla_jax.training.hardware import GIB, GPUS_A_HOST, HARDWARE, Hardware

_MOST_DEVICES = 16_384
_HOPPER = {"major": 9, "minor": 0, "cores": 132, "threads": 2048, "shared": 233_472}
_GPU_CORES = {
    "h100": _HOPPER,
    "h200": _HOPPER,
    "b200": _HOPPER | {"major": 10, "cores": 148},
    "rtx4090": {"major": 8, "minor": 9, "cores": 128, "threads": 1536, "shared": 102_400},
}  # Compute capability, multiprocessors, and each one's threads and shared bytes.
_GPU_DESCRIPTION = """
gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: {threads}
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {block} shared_memory_per_core: {shared}
  core_count: {cores} fpus_per_core: 128 clock_rate_ghz: 1.98 l2_cache_size: 52428800
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: {bandwidth:.0f} device_memory_size: {memory:.0f}
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability {{ major: {major} minor: {minor} }}
}}
platform_name: "CUDA"
dnn_version_info {{ major: 9 minor: 29 }}
runtime_version {{ major: 13 minor: 0 }}
device_description_str: "NVIDIA {name}"
"""


@dataclasses.dataclass(frozen=True)
class Target:
    hardware: Hardware
    count: int
    slices: int = 1

    @property
    def fast_groups(self) -> int:
        """TPU slices or GPU hosts: the default number of replicas."""
        return self.slices if self.hardware.platform == "tpu" else max(self.count // GPUS_A_HOST, 1)

    @property
    def has_compiler(self) -> bool:
        packages = (
            ("libtpu",) if self.hardware.platform == "tpu" else ("jax_cuda13_plugin", "jax_cuda12_plugin")
        )
        return any(importlib.util.find_spec(name) for name in packages)

    @contextlib.contextmanager
    def enable_kernels(self) -> Iterator[None]:
        """Makes jax-linear-attention, which inspects the local device, accept an absent Hopper GPU."""
        with contextlib.ExitStack() as stack:
            if _GPU_CORES.get(self.hardware.name) == _HOPPER and importlib.util.find_spec("jla"):
                for module in ("scalar_gate", "short_conv"):
                    stack.enter_context(
                        mock.patch(f"jla.ops.mosaic_gpu.{module}.is_hopper", return_value=True)
                    )
            yield

    def devices(self) -> list[Any]:
        if self.hardware.platform == "tpu":
            sides = _torus(self.count // self.slices, 3 if self.hardware.name == "v5p" else 2)
            return topologies.get_topology_desc(
                f"{self.hardware.name}:{sides}", "tpu", num_slices=self.slices
            ).devices
        jax.devices()  # Finds the CUDA plugin.
        cores = _GPU_CORES[self.hardware.name]
        fields = dataclasses.asdict(self.hardware) | {"name": self.hardware.name.upper()}
        description = _GPU_DESCRIPTION.format(block=cores["shared"] - 1024, **cores, **fields)
        shape = f"1x{self.fast_groups}x{self.count // self.fast_groups}"
        return topologies.get_topology_desc(
            platform="cuda", target_config=description, topology=shape
        ).devices


def parse_target(text: str, slices: int = 1, memory_gib: float | None = None) -> Target:
    name, _, digits = text.lower().partition(":")
    if name not in HARDWARE:
        raise unknown("hardware", name, HARDWARE)
    hardware, count = HARDWARE[name], int(digits) if digits.isdecimal() else 0
    if not 0 < count <= _MOST_DEVICES:
        raise InputError(f"--hardware {text} needs a count from 1 to {_MOST_DEVICES}, such as {name}:8.")
    if hardware.platform == "gpu" and (slices > 1 or (count > GPUS_A_HOST and count % GPUS_A_HOST)):
        raise InputError(f"GPUs come in hosts of up to {GPUS_A_HOST}, without slices; {text} does not.")
    if hardware.platform == "tpu" and (count % slices or (count // slices).bit_count() != 1):
        raise InputError(f"A TPU slice needs a power of two of chips; {count} over {slices} is not.")
    return Target(
        dataclasses.replace(hardware, memory=memory_gib * GIB) if memory_gib else hardware, count, slices
    )


def _torus(chips: int, dimensions: int) -> str:
    doublings = int(math.log2(chips))
    sides = [2 ** ((doublings + index) // dimensions) for index in range(dimensions)]
    return "x".join(map(str, sorted(sides, reverse=dimensions == 3 and chips < 8)))
