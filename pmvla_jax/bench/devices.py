"""The JAX device that is timed: its measured limits, and random weights on it."""

import functools
import os

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pmvla_jax.bench.machine import Machine
from pmvla_jax.bench.measurement import measure
from pmvla_jax.bench.workload import Settings, get_weight_scale
from pmvla_jax.model.params import FlatParams
from pmvla_jax.training.flops import measured_flops

_NOISE_SIZE = 100_003


def get_device_memory() -> float:
    """Returns the bytes that a benchmark may use on the first device."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2  # Other programs need the rest.


def prepare_machine(settings: Settings) -> functools.partial[Machine]:
    """Returns a function that measures the first device, with matmuls in `settings.dtype`."""
    return functools.partial(_measure_machine, settings.dtype)


def _measure_machine(dtype: str) -> Machine:
    device = jax.local_devices()[0]
    is_cpu = device.platform == "cpu"
    matrix = jax.random.uniform(jax.random.key(0), (1 << 14 if is_cpu else 1 << 16, 1 << 14))
    sum_rows = jax.jit(lambda x: x.sum(axis=1))
    read_seconds = measure(lambda: sum_rows(matrix).block_until_ready(), "").seconds
    name = f"{os.cpu_count()} CPU cores" if is_cpu else device.device_kind
    bandwidth = matrix.nbytes / read_seconds
    return Machine(device.platform, name, get_device_memory(), measured_flops(dtype), bandwidth)


def create_random_params(abstract_params: FlatParams) -> FlatParams:
    """Tiles one block of noise into each of `abstract_params`, which is far faster than sampling them."""
    noise = jax.random.uniform(jax.random.key(0), (_NOISE_SIZE,), minval=-1)
    return {
        path: jax.device_put(_tile_noise(noise, abstract.shape, abstract.dtype), abstract.sharding)
        for path, abstract in abstract_params.items()
    }


@functools.partial(jax.jit, static_argnums=(1, 2))
def _tile_noise(noise: Float[Array, "n"], shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
    return jnp.resize((noise * get_weight_scale(shape)).astype(dtype), shape)
