"""Benchmarks of saving and loading a checkpoint."""

import functools
import os
import tempfile
from pathlib import Path

import jax
import numpy as np
from etils import epath

from pmvla_jax.bench.measurement import Measurement, Results, TimingFunction, time_call
from pmvla_jax.bench.workload import Settings, make_model_spec
from pmvla_jax.checkpoints.run_folder import Saver
from pmvla_jax.model.params import abstract_parameters
from pmvla_jax.training.mesh import make_mesh
from pmvla_jax.training.recipe import Recipe

_DISK_PROBE_BYTES = 1 << 28


def prepare_checkpoint(settings: Settings) -> TimingFunction:
    """Times the backbone's layers in float32. The floor is plain writing and reading on the same disk."""
    return functools.partial(_time_checkpoint, settings)


def _time_checkpoint(settings: Settings) -> Results:
    mesh = make_mesh(Recipe(1, 1), jax.local_devices()[:1])
    abstract_params = {
        path.replace("/", "."): abstract
        for path, abstract in abstract_parameters(make_model_spec(settings).architecture, mesh).items()
        if path.startswith("backbone/groups")
    }
    rng = np.random.default_rng(0)  # Tiled noise would compress.
    params = {
        p: jax.device_put(rng.random(x.shape, np.float32), x.sharding) for p, x in abstract_params.items()
    }
    size = sum(param.nbytes for param in params.values())
    with tempfile.TemporaryDirectory() as directory:
        probe_path = Path(directory, "probe")
        content = rng.bytes(min(size, _DISK_PROBE_BYTES))
        saver = Saver(epath.Path(directory), 1, {"params": abstract_params})

        def write_probe() -> None:
            with probe_path.open("wb") as file:
                file.write(content)
                os.fsync(file.fileno())

        def save_checkpoint() -> None:
            saver.save(1, {"params": params})
            saver.wait()

        write_seconds = time_call(write_probe) * size / len(content)
        read_seconds = time_call(probe_path.read_bytes) * size / len(content)
        save_seconds = time_call(save_checkpoint)
        params.clear()
        load_seconds = time_call(lambda: jax.block_until_ready(saver.restore(1)))
        saver.close()
    description = f"{size / 1e9:.2f} GB"
    return {
        "save": Measurement(save_seconds, description, floor_seconds=write_seconds),
        "load": Measurement(load_seconds, description, floor_seconds=read_seconds),
    }
