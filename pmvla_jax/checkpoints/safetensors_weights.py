"""Parameters to and from the authors' tensors, through the name table."""

import itertools
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.sharding import make_single_device_sharding

from pmvla_jax.formats.tensor_files import TensorFiles
from pmvla_jax.formats.tensor_names import Parameter, Piece

_BLOCK_BYTES = 64 << 20
_ALIGNMENT = 64


def load(tensors: TensorFiles, entry: Parameter, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Reads only the parts that this host's devices hold, a device at a time."""
    sharding = like.sharding or make_single_device_sharding(jax.local_devices()[0])
    shards = []
    for device, index in sharding.addressable_devices_indices_map(entry.shape).items():
        assert index is not None
        shard = _aligned_empty(sharding.shard_shape(entry.shape), like.dtype)
        for pieces, layer in zip(entry.layers, shard if entry.stacked else [shard], strict=True):
            _read_layer(tensors, pieces, index[entry.stacked :], layer)
        shards.append(jax.device_put(shard, device))
    return jax.make_array_from_single_device_arrays(entry.shape, sharding, shards)


def split(entry: Parameter, value: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """The stored tensors that a parameter consists of."""
    for pieces, layer in zip(entry.layers, value if entry.stacked else [value], strict=True):
        parts: dict[str, list[tuple[int, np.ndarray]]] = {}
        for piece, offset in _placed(pieces):
            parts.setdefault(piece.name, []).append(
                (piece.start, layer[offset : offset + piece.stop - piece.start])
            )
        for name, rows in parts.items():
            yield name, np.concatenate([part for _, part in sorted(rows, key=lambda pair: pair[0])])


def _placed(pieces: Sequence[Piece]) -> Iterator[tuple[Piece, int]]:
    """Each piece with its first row in the parameter."""
    return zip(
        pieces, itertools.accumulate((piece.stop - piece.start for piece in pieces), initial=0), strict=False
    )


def _read_layer(
    tensors: TensorFiles, pieces: Sequence[Piece], index: tuple[slice, ...], out: np.ndarray
) -> None:
    first, step = index[0].start or 0, max(_BLOCK_BYTES // out[:1].nbytes, 1)
    for start in range(0, len(out), step):
        low, high = first + start, first + min(start + step, len(out))
        wanted: dict[str, list[tuple[int, tuple[slice, ...]]]] = {}
        for piece, offset in _placed(pieces):
            begin, end = max(low, offset), min(high, offset + piece.stop - piece.start)
            if begin < end:
                rows = slice(piece.start + begin - offset, piece.start + end - offset)
                wanted.setdefault(piece.name, []).append((begin - first, (rows, *index[1:])))
        for name, reads in wanted.items():
            for (row, _), part in zip(reads, tensors.read(name, [part for _, part in reads]), strict=True):
                out[row : row + len(part)] = part


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """JAX takes over an aligned buffer on a CPU, and copies any other."""
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)
