"""msgpack with NumPy arrays, in the encoding that openpi and the authors use. Nothing is unpickled."""

from typing import Any

import msgpack
import numpy as np

from pmvla_jax.errors import InputError

_PLAIN_KINDS = "biufSU"
_MOST_ITEMS = 1 << 16  # Of a list or map. Large data travels as arrays.


def pack(value: Any) -> bytes:
    return msgpack.packb(value, default=_encode)


def unpack(data: bytes) -> Any:
    try:
        return msgpack.unpackb(data, object_hook=_decode, max_array_len=_MOST_ITEMS, max_map_len=_MOST_ITEMS)
    except (ValueError, TypeError, KeyError, OverflowError, msgpack.UnpackException) as error:
        raise InputError(f"not a valid msgpack message ({error or type(error).__name__})") from error


def _encode(value: Any) -> dict[bytes, Any]:
    if isinstance(value, np.ndarray):
        dtype = _plain(value.dtype.str).str
        return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": dtype, b"shape": value.shape}
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": _plain(value.dtype.str).str}
    raise TypeError(f"Cannot pack a {type(value).__name__}.")


def _decode(value: dict) -> Any:
    if b"__ndarray__" in value:
        return np.frombuffer(value[b"data"], _plain(value[b"dtype"])).reshape(value[b"shape"])
    if b"__npgeneric__" in value:
        return value[b"data"]
    return value


def _plain(name: str) -> np.dtype:
    dtype = np.dtype(str(name))
    if dtype.kind not in _PLAIN_KINDS:
        raise ValueError(f"arrays of dtype {dtype} are not allowed")
    return dtype
