"""Placing a view's picture and pointmap on the canvas."""

import dataclasses

import numpy as np
from jaxtyping import Float, Float16, UInt8
from PIL import Image

from pmvla_jax.errors import InputError
from pmvla_jax.formats.model_spec import ImageFormat
from pmvla_jax.geometry.cameras import resize_nearest
from pmvla_jax.inputs.observation import View

_FLOAT16_LIMIT = float(np.finfo(np.float16).max)
_SMALLEST_NORMAL, _OVERFLOW = np.array([2**-14, 2**16], np.float32).view(np.int32)  # Of float16, as bits.


@dataclasses.dataclass(frozen=True)
class Canvas:
    image: UInt8[np.ndarray, "H W 3"]
    points: Float16[np.ndarray, "H W 3"] | None  # Zero where invalid; None if no pixel is valid.


def to_canvas(view: View, layout: ImageFormat) -> Canvas:
    image = np.asarray(view.image)
    size = _fitted_size(image.shape[:2], layout)
    image = resize(image, *([layout.via] if layout.via else []), size)
    points = (
        (image / 127.5 - 1).astype(np.float16)
        if layout.geometry == "rgb"
        else _points(view, size, layout.geometry)
    )
    return Canvas(_centred(image, layout.canvas), None if points is None else _centred(points, layout.canvas))


def resize(
    image: UInt8[np.ndarray, "H W 3"],
    *sizes: tuple[int, int],
    method: Image.Resampling = Image.Resampling.BICUBIC,
) -> UInt8[np.ndarray, "h w 3"]:
    """Resizes to each (height, width) in turn."""
    if all(size == image.shape[:2] for size in sizes):
        return image
    picture = Image.fromarray(image)
    for height, width in sizes:
        picture = picture.resize((width, height), method)
    return np.asarray(picture)


def _fitted_size(size: tuple[int, ...], layout: ImageFormat) -> tuple[int, int]:
    if layout.fit == "stretch":
        return layout.canvas
    scale = min(layout.canvas[0] / size[0], layout.canvas[1] / size[1])
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def _centred(grid: np.ndarray, canvas: tuple[int, int]) -> np.ndarray:
    if grid.shape[:2] == canvas:
        return grid
    height, width = grid.shape[:2]
    top, left = (canvas[0] - height) // 2, (canvas[1] - width) // 2
    padded = np.zeros((*canvas, 3), grid.dtype)
    padded[top : top + height, left : left + width] = grid
    return padded


def _points(view: View, size: tuple[int, int], geometry: str) -> Float16[np.ndarray, "h w 3"] | None:
    if geometry == "none":
        return None
    if view.points is not None:
        points = resize_nearest(np.asarray(view.points), size)
        given = view.valid
        valid = (
            np.isfinite(points).all(-1) if given is None else resize_nearest(np.asarray(given, bool), size)
        )
        if geometry != "base" and valid.any():
            raise InputError(
                "this model sees geometry from the camera, so it needs depth and cameras, not points."
            )
        points = points if valid.all() else np.where(valid[..., None], points, 0)
    elif view.depth is not None:
        planes, valid = view.coordinate_planes(size, None if geometry == "base" else np.eye(4))
        points = planes.transpose(1, 2, 0)
        if geometry == "depth_ray":
            points[valid, :2] /= points[valid, 2:]
        elif geometry == "depth":
            points[..., :2] = points[..., 2:]
    else:
        return None
    if not valid.any():
        return None
    points = points if points.dtype == np.float16 else _to_float16(points)
    # NumPy has no fast float16 arithmetic. Infinity and NaN are the bit patterns with a full exponent.
    if (points.view(np.uint16) & 0x7FFF).max() >= 0x7C00:
        raise InputError(f"A valid point is NaN, infinite or beyond {_FLOAT16_LIMIT:.0f} m.")
    return points


def _to_float16(points: Float[np.ndarray, "h w 3"]) -> Float16[np.ndarray, "h w 3"]:
    """`astype`, but with NaN as infinity. NumPy converts one value at a time, and this is vectorised."""
    rounded = np.empty(points.shape, np.uint16)
    for axis in range(3):
        plane = np.ascontiguousarray(points[..., axis], np.float32)
        size = np.abs(plane)
        bits = size.view(np.int32)
        bits.clip(np.int32(0), _OVERFLOW, out=bits)
        # Beside a number 2**13 times as large, float32 rounds to float16's steps, and its low bits count
        # them. That number brings float16's exponent along in its own low bits.
        larger = bits.clip(_SMALLEST_NORMAL, _OVERFLOW)
        larger >>= 23
        larger *= (1 << 23) + (1 << 10)
        larger += (13 << 23) - (_SMALLEST_NORMAL >> 13)
        size += larger.view(np.float32)
        rounded[..., axis] = bits.astype(np.uint16) | np.signbit(plane) * np.uint16(0x8000)
    return rounded.view(np.float16)
