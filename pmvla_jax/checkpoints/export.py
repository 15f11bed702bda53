"""Writing any checkpoint in the authors' layout."""

import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from pmvla_jax.checkpoints import safetensors_weights
from pmvla_jax.checkpoints.sources import Checkpoint
from pmvla_jax.errors import InputError
from pmvla_jax.formats import release
from pmvla_jax.formats.locations import is_remote
from pmvla_jax.formats.model_card import model_card
from pmvla_jax.formats.tensor_files import write_tensors
from pmvla_jax.formats.tensor_names import EMBEDDING, QWEN, TIED_HEAD, parameter_table

_GROUP_BYTES = 1 << 30


def export(
    checkpoint: Checkpoint,
    folder: str | os.PathLike,
    *,
    dtype: str | None = None,
    ema: bool = False,
    stock: bool = False,
    check: Callable[[Path], None] | None = None,
) -> None:
    """In the checkpoint's precision, or in `dtype`. The folder appears whole, after `check`, or not at all.

    With `stock`, it holds the backbone and the RGB tower alone, as transformers saves Qwen3.5.
    """
    if is_remote(folder):
        raise InputError(f"{folder}: export to a disk, and copy the folder from there.")
    target, spec = epath.Path(folder).resolve(), checkpoint.spec
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{folder} is not empty.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
        draft, tensors = epath.Path(scratch) / "export", _tensors(checkpoint, dtype, ema)
        if stock:
            write_tensors(
                ((name.removeprefix(QWEN), t) for name, t in tensors if name.startswith(QWEN)), draft, {}
            )
            for name, content in spec.qwen_files.items():
                (draft / name).write_bytes(content)
        else:
            release.write_spec(spec, draft)
            write_tensors(tensors, draft / release.WEIGHTS, {"tied_weights": {TIED_HEAD: EMBEDDING}})
            (draft / "README.md").write_text(model_card(spec))
        if check:
            check(Path(draft))
        os.replace(draft, target)  # Unlike epath's, it takes the place of an empty folder.


def _tensors(checkpoint: Checkpoint, dtype: str | None, ema: bool) -> Iterator[tuple[str, np.ndarray]]:
    stored, pending = checkpoint.dtypes(), parameter_table(checkpoint.spec.architecture)
    own = checkpoint.tensors.dtypes if checkpoint.tensors else {}
    while pending:
        sizes = np.cumsum([4 * np.prod(entry.shape) for entry in pending])
        count = max(int(np.searchsorted(sizes, _GROUP_BYTES)), 1)
        group, pending = pending[:count], pending[count:]
        values = checkpoint.load(
            {e.path: jax.ShapeDtypeStruct(e.shape, stored[e.path]) for e in group}, ema=ema
        )
        for entry in group:
            for name, tensor in safetensors_weights.split(entry, np.asarray(values.pop(entry.path))):
                yield name, tensor.astype(jnp.dtype(dtype or own.get(name, tensor.dtype)), copy=False)
