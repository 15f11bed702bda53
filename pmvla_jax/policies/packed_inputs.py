"""Several host arrays in one buffer, because each transfer to a device has a fixed cost."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import UInt32

_WORD_BYTES = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedInputs:
    """A tree of arrays. Under `jit`, `words` is its only array."""

    words: UInt32[Any, "n"]
    structure: Any = dataclasses.field(metadata={"static": True})
    shapes_and_dtypes: tuple[tuple[tuple[int, ...], np.dtype], ...] = dataclasses.field(
        metadata={"static": True}
    )

    @classmethod
    def from_tree(cls, tree: Any) -> "PackedInputs":
        """Copies the arrays of `tree` into one buffer, each from a word boundary."""
        leaves, structure = jax.tree.flatten(tree)
        arrays = [np.asarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype)) for leaf in leaves]
        segments = []
        for array in arrays:
            segments += [array.ravel().view(np.uint8), np.zeros(-array.nbytes % _WORD_BYTES, np.uint8)]
        words = np.concatenate(segments).view(np.uint32)
        return cls(words, structure, tuple((array.shape, array.dtype) for array in arrays))

    def unpack(self) -> Any:
        """Returns the original tree."""
        arrays = []
        start = 0
        for shape, dtype in self.shapes_and_dtypes:
            size = math.prod(shape)
            stop = start + math.ceil(size * dtype.itemsize / _WORD_BYTES)
            values = self.words[start:stop].view(np.uint8 if dtype.kind == "b" else dtype)
            arrays.append(values[:size].reshape(shape).astype(dtype))
            start = stop
        return self.structure.unflatten(arrays)
