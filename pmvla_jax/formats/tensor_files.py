"""Weights in safetensors files, read in slices and written a file at a time."""

import dataclasses
import os
from collections.abc import Iterable, Mapping

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy
from etils import epath

from pmvla_jax.errors import InputError, blaming
from pmvla_jax.formats import qwen
from pmvla_jax.formats import tensor_names as names
from pmvla_jax.formats.documents import json_bytes, read_json
from pmvla_jax.formats.locations import is_remote
from pmvla_jax.formats.model_spec import ModelSpec
from pmvla_jax.formats.tensor_names import Shape

INDEX = "model.safetensors.index.json"
FILE_BYTES = 2 << 30
_DTYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
_LISTED = 20


class TensorFiles:
    """The tensors of one weight file, or of a folder of them, with `prefix` put before each name."""

    def __init__(self, path: epath.Path, prefix: str = ""):
        self.shapes: dict[str, Shape] = {}
        self.dtypes: dict[str, np.dtype] = {}
        self._homes: dict[str, tuple[epath.Path, str]] = {}
        for file in _weight_files(path):
            with blaming(file, OSError, safetensors.SafetensorError), _open(file) as tensors:
                for stored in tensors.keys():  # noqa: SIM118
                    name, header = prefix + stored, tensors.get_slice(stored)
                    if header.get_dtype() not in _DTYPES:
                        raise InputError(
                            f"{stored} is {header.get_dtype()}; quantised weights are not supported."
                        )
                    self.shapes[name] = tuple(header.get_shape())
                    self.dtypes[name] = np.dtype(_DTYPES[header.get_dtype()])
                    self._homes[name] = file, stored

    def forget(self, prefix: str) -> None:
        self.shapes = {name: shape for name, shape in self.shapes.items() if not name.startswith(prefix)}

    def mirror(self, prefix: str, copy: str) -> None:
        """Offers the tensors under `prefix` under `copy` too."""
        for name in [name for name in self.shapes if name.startswith(prefix)]:
            twin = copy + name.removeprefix(prefix)
            self.shapes[twin], self.dtypes[twin] = self.shapes[name], self.dtypes[name]
            self._homes[twin] = self._homes[name]

    def read(self, name: str, parts: Iterable[tuple[slice, ...]]) -> list[np.ndarray]:
        # Closing the file each time unmaps it, so its pages do not add up to a second copy of the model.
        file, stored = self._homes[name]
        with _open(file) as tensors:
            tensor = tensors.get_slice(stored)
            return [tensor[part] for part in parts]


def open_release_weights(spec: ModelSpec, path: epath.Path) -> tuple[ModelSpec, TensorFiles]:
    """Weights in the authors' layout, and `spec` with the two sizes that only they can settle."""
    tensors = TensorFiles(path)
    tensors.forget(names.TIED_HEAD)
    text, expert = spec.architecture.text, spec.architecture.expert
    if expert and (shape := tensors.shapes.get(f"{names.EXPERT}model.proj_out_2.bias")):
        expert = dataclasses.replace(expert, unused_outputs=shape[0])
    if (shape := tensors.shapes.get(names.EMBEDDING)) and shape[0] >= qwen.token_count(spec.qwen_files):
        text = dataclasses.replace(text, vocabulary=shape[0])
    architecture = dataclasses.replace(spec.architecture, text=text, expert=expert)
    with blaming(path):
        require_shapes(tensors.shapes, names.tensor_shapes(architecture))
    return dataclasses.replace(spec, architecture=architecture), tensors


def open_stock_weights(spec: ModelSpec, folder: epath.Path) -> TensorFiles:
    """Stock Qwen3.5 under the authors' names, with the RGB tower standing for the pointmap tower too."""
    tensors = TensorFiles(folder, prefix=names.QWEN)
    tensors.forget(names.TIED_HEAD)
    tensors.forget(f"{names.QWEN}mtp.")
    tensors.mirror(names.RGB_TOWER, names.POINTMAP_TOWER)
    with blaming(folder):
        require_shapes(tensors.shapes, names.tensor_shapes(spec.architecture))
    return tensors


def write_tensors(
    tensors: Iterable[tuple[str, np.ndarray]], folder: epath.Path, metadata: Mapping[str, object]
) -> None:
    """Writes numbered files and their index, holding about `FILE_BYTES` at a time."""
    folder.mkdir(parents=True, exist_ok=True)
    written: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        safetensors.numpy.save_file(pending, os.fspath(folder / f"{len(written)}.part"), {"format": "pt"})
        written.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and sum(held.nbytes for held in pending.values()) + tensor.nbytes > FILE_BYTES:
            flush()
        pending[name] = np.ascontiguousarray(tensor)
        total += tensor.nbytes
    flush()

    weight_map: dict[str, str] = {}
    for index, held in enumerate(written):
        file = f"model-{index + 1:05d}-of-{len(written):05d}.safetensors"
        (folder / f"{index}.part").rename(folder / file)
        weight_map |= dict.fromkeys(held, file)
    (folder / INDEX).write_bytes(
        json_bytes({"metadata": {"total_size": total, **metadata}, "weight_map": weight_map})
    )


def require_shapes(found: Mapping[str, Shape], wanted: Mapping[str, Shape]) -> None:
    """Lists the tensors that are missing, extra or misshapen, if any."""
    faults = {
        "missing": [name for name in wanted if name not in found],
        "extra": [name for name in found if name not in wanted],
        "misshapen": [
            f"{name}: {found[name]}, not {shape}"
            for name, shape in wanted.items()
            if found.get(name, shape) != shape
        ],
    }
    lines = []
    for kind, listed in faults.items():
        if listed:
            more = [f"and {len(listed) - _LISTED} more"] * (len(listed) > _LISTED)
            lines += [f"{len(listed)} {kind}:", *(f"  {name}" for name in listed[:_LISTED] + more)]
    if lines:
        raise InputError("\n".join(["The weights do not fit the model.", *lines]))


def _open(file: epath.Path) -> safetensors.safe_open:
    return safetensors.safe_open(os.fspath(file), "numpy")


def _weight_files(path: epath.Path) -> list[epath.Path]:
    if is_remote(path):
        raise InputError(
            f"{path}: safetensors files are read from a disk. Copy the folder, or mount the bucket."
        )
    if path.suffix == ".safetensors":
        return [path]
    if (path / INDEX).exists():
        index = read_json(path / INDEX)
        with blaming(path / INDEX, KeyError):
            return [path / os.path.basename(name) for name in sorted(set(index["weight_map"].values()))]
    files = sorted(path.glob("*.safetensors"))
    if len(files) == 1:
        return files
    if files:
        raise InputError(f"{path} has several weight files and no index. Name one, such as {files[-1]}.")
    if path.suffix == ".pt" or any(path.glob("*.pt")):
        raise InputError(
            f"{path} holds pickled weights, which can run code. Convert them to safetensors first."
        )
    raise InputError(f"{path} holds no weights.")
