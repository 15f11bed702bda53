"""Opening a checkpoint: a run folder, the authors' layout, or stock Qwen3.5, by path or hub id."""

import dataclasses
import os

import numpy as np
from etils import epath

from pmvla_jax.checkpoints import run_folder, safetensors_weights
from pmvla_jax.errors import InputError, blaming
from pmvla_jax.formats import qwen, release
from pmvla_jax.formats.locations import locate
from pmvla_jax.formats.model_spec import ImageFormat, ModelSpec, PromptFormat
from pmvla_jax.formats.tensor_files import TensorFiles, open_release_weights, open_stock_weights
from pmvla_jax.formats.tensor_names import parameter_table
from pmvla_jax.model.params import FlatParams, abstract_parameters


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Its weights are in `tensors`, or else in step `step` of the run folder."""

    folder: epath.Path
    spec: ModelSpec
    tensors: TensorFiles | None = None
    step: int | None = None

    def dtypes(self) -> dict[str, np.dtype]:
        """The precision that keeps all of each parameter."""
        if self.tensors is None:
            return {path: np.dtype(np.float32) for path in abstract_parameters(self.spec.architecture)}
        table, stored = parameter_table(self.spec.architecture), self.tensors.dtypes
        return {
            entry.path: max((stored[name] for name in entry.tensors()), key=lambda d: d.itemsize)
            for entry in table
        }

    def load(self, wanted: FlatParams, *, ema: bool = False) -> FlatParams:
        """The parameters `wanted`, each in its dtype and sharding."""
        if self.tensors is None:
            assert self.step is not None
            return run_folder.load_parameters(self.folder, self.step, wanted, ema=ema)
        if ema:
            raise InputError(f"{self.folder} has no averaged weights; only a run folder can.")
        table = {entry.path: entry for entry in parameter_table(self.spec.architecture)}
        return {
            path: safetensors_weights.load(self.tensors, table[path], like) for path, like in wanted.items()
        }


def open_checkpoint(source: str | os.PathLike) -> Checkpoint:
    """Checks names and shapes, and reads no tensor. `source` may be one file or step in `checkpoints/`."""
    path = locate(source, "model", only=release.HUB_FILES)
    folder, chosen = (path.parent.parent, path) if path.parent.name == release.WEIGHTS else (path, None)
    if not (folder / release.CONFIG).exists() or (path / release.CONFIG).exists():
        folder, chosen = path, None
    if (folder / release.RUN_RECORD).exists():
        return Checkpoint(
            folder, release.read_spec(folder), step=run_folder.find_step(folder, chosen and chosen.name)
        )
    if (folder / release.CONFIG).exists():
        spec, tensors = open_release_weights(release.read_spec(folder), chosen or folder / release.WEIGHTS)
        return Checkpoint(folder, spec, tensors)
    if (folder / "config.json").exists():
        files = qwen.read_files(folder)
        with blaming(folder):
            spec = ModelSpec(qwen.read_architecture(files), ImageFormat(), PromptFormat(), files)
        return Checkpoint(folder, spec, open_stock_weights(spec, folder))
    raise InputError(f"{source} is not a checkpoint: it has neither {release.CONFIG} nor config.json.")
