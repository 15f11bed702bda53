"""Pickles of plain data and NumPy arrays, as some datasets have. Nothing else in them can be called."""

import codecs
import io
import pickle
from typing import Any

import numpy as np

from pmvla_jax.errors import InputError, blaming

_ARRAY_MODULES = ("numpy.core.multiarray", "numpy._core.multiarray")
_ALLOWED = {
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("_codecs", "encode"): lambda text, _: codecs.encode(text, "latin1"),  # How protocol 2 writes bytes.
    **{(module, "_reconstruct"): np.empty(0).__reduce__()[0] for module in _ARRAY_MODULES},
    **{(module, "scalar"): np.float32().__reduce__()[0] for module in _ARRAY_MODULES},
}


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise InputError(f"it asks for {module}.{name}, which is code and not data.")
        return _ALLOWED[module, name]


def unpickle(content: bytes) -> Any:
    with blaming("a pickle", pickle.UnpicklingError, EOFError, TypeError, ValueError):
        return _DataUnpickler(io.BytesIO(content)).load()
