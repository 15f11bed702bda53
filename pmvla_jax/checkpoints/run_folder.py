"""The Orbax checkpoints of a run: `checkpoints/<step>/`, each with `params` and the optimiser's state."""

import contextlib
import errno
import os
import re
import shutil
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from etils import epath
from jax.experimental import multihost_utils
from jax.sharding import make_single_device_sharding
from orbax.checkpoint import v1 as ocp

from pmvla_jax.errors import InputError, unknown
from pmvla_jax.formats.locations import absolute, is_remote
from pmvla_jax.formats.release import WEIGHTS
from pmvla_jax.model.adapters import adapter_paths, adapter_shapes, merge
from pmvla_jax.model.params import FlatParams, flatten, unflatten

_BEST_COMPRESSION = 0.8
_CHUNK_BYTES = 1 << 26


def steps_in(folder: epath.Path) -> list[int]:
    """The complete checkpoints, oldest first."""
    directory = folder / WEIGHTS
    paths = [path for path in directory.iterdir() if path.name.isdecimal()] if directory.exists() else []
    # A local checkpoint gets its name when it is whole. In a bucket, a last file says so.
    local = not is_remote(folder)
    return sorted(int(path.name) for path in paths if local or (path / "commit_success.txt").exists())


def find_step(folder: epath.Path, name: str | None) -> int:
    steps = steps_in(folder)
    if not steps:
        raise InputError(f"The run in {folder} has not saved a checkpoint yet.")
    if name is not None and name not in map(str, steps):
        raise unknown("step", name, map(str, steps))
    return int(name or steps[-1])


def load_parameters(folder: epath.Path, step: int, wanted: FlatParams, *, ema: bool = False) -> FlatParams:
    """Adapters are merged. With `ema`, the averaged weights stand in for those that were trained."""
    directory, device = folder / WEIGHTS / str(step), make_single_device_sharding(jax.local_devices()[0])
    wanted = {path: like.update(sharding=like.sharding or device) for path, like in wanted.items()}
    if ema and not (directory / "ema").exists():
        raise InputError(f"The run in {folder} kept no averaged weights; see optimizer.ema_decay.")
    with _reading(directory):
        stored, averaged = _listing(directory, "params"), _listing(directory, "ema") if ema else {}
        adapted = {path: like for path, like in wanted.items() if adapter_paths(path)[0] in stored}
        for path, like in adapted.items():
            wanted |= adapter_shapes(
                {path: like}, stored[adapter_paths(path)[0]].shape[1], path.split("/")[:1]
            )
        loaded: FlatParams = {}
        context = _context(wanted)
        context.pytree.loading.partial_load = True
        for name in ("params", "ema"):
            if part := {path: like for path, like in wanted.items() if (path in averaged) == (name == "ema")}:
                with context:
                    loaded |= flatten(
                        ocp.load(absolute(directory), unflatten(part), checkpointable_name=name)
                    )
    for path, like in adapted.items():
        loaded[path] = jax.device_put(
            merge(loaded[path], *map(loaded.pop, adapter_paths(path))), like.sharding
        )
    return loaded


def _listing(directory: epath.Path, name: str) -> FlatParams:
    return flatten(ocp.metadata(absolute(directory), checkpointable_name=name).metadata)


class Saver:
    """Saves in the background. An older checkpoint goes only after a newer one is complete."""

    def __init__(self, folder: epath.Path, keep: int, abstract: Mapping[str, Any]):
        self._folder, self._abstract = folder, dict(abstract)
        self._checkpointer = ocp.training.Checkpointer(
            absolute(folder / WEIGHTS),
            context=_context(abstract),
            preservation_policy=ocp.training.preservation_policies.LatestN(keep),  # type: ignore[arg-type]
            cleanup_tmp_directories=True,
        )

    def save(self, step: int, parts: Mapping[str, Any]) -> None:
        self.wait()
        # A save that cannot fit would fill the disk for everyone else on it first.
        least = _BEST_COMPRESSION * sum(leaf.nbytes for leaf in jax.tree.leaves(parts))
        if not is_remote(self._folder) and shutil.disk_usage(self._folder).free < least:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._checkpointer.save_checkpointables_async(step, dict(parts), force=True)

    def restore(self, step: int) -> dict[str, Any]:
        with _reading(self._folder / WEIGHTS / str(step)):
            return self._checkpointer.load_checkpointables(step, self._abstract)

    def set_aside(self, step: int) -> None:
        """Renames a damaged checkpoint, so that the run can pass its step again and nothing is deleted."""
        if jax.process_index() == 0:
            directory = self._folder / WEIGHTS / str(step)
            taken = len(list(directory.parent.glob(f"damaged-{step}-*")))
            directory.rename(directory.with_name(f"damaged-{step}-{taken}"))
        multihost_utils.sync_global_devices(f"set aside {step}")
        self._checkpointer.reload()

    def wait(self) -> None:
        self._checkpointer.wait()

    def close(self) -> None:
        self.wait()
        self._checkpointer.close()


@contextlib.contextmanager
def naming_a_full_disk(folder: epath.Path) -> Iterator[None]:
    """A checkpoint, a log or a settings file may be the first to meet it."""
    try:
        yield
    except Exception as error:
        if not re.search("No space left|Disk quota exceeded", "".join(traceback.format_exception(error))):
            raise
        safe = [f" Step {step} is safe, and the same command resumes from it." for step in steps_in(folder)]
        raise InputError(f"Writing to {folder} failed: the disk is full.{''.join(safe[-1:])}") from error


def _context(tensors: Any) -> ocp.Context:
    # Bounds the host memory that saving and loading add. Orbax refuses a tensor above the bound.
    in_flight = 4 * max(leaf.size for leaf in jax.tree.leaves(tensors)) + _CHUNK_BYTES
    context = ocp.Context()
    context.memory.write_concurrent_bytes = context.memory.read_concurrent_bytes = in_flight
    # By default a tensor is one chunk, and is copied whole to be encoded, compressed and buffered.
    context.array.saving.storage_options.chunk_byte_size = _CHUNK_BYTES
    context.array.saving.ocdbt_target_data_file_size = 4 * _CHUNK_BYTES
    return context


@contextlib.contextmanager
def _reading(directory: epath.Path) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds, plain `Exception` among them.
        raise InputError(f"The checkpoint {directory} is damaged: {_first_line(error)}") from error


def _first_line(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
