"""Examples as the model sees them, with all cameras fused in the robot's frame."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from pmvla_jax.errors import require_extra
from pmvla_jax.evaluation.pictures import colour_points, contact_sheet
from pmvla_jax.inputs.images import Canvas

Shown = tuple[str, Sequence[Canvas]]  # A caption, and what the model sees.
_SIDE = 256
_AXES = np.eye(3) * 0.2


def fused(canvases: Sequence[Canvas]) -> tuple[Float[np.ndarray, "N 3"], UInt8[np.ndarray, "N 3"]]:
    points, colours = [np.zeros((0, 3), np.float32)], [np.zeros((0, 3), np.uint8)]
    for canvas in canvases:
        if canvas.points is not None:
            valid = canvas.points.any(axis=-1)
            points.append(canvas.points[valid])
            colours.append(canvas.image[valid])
    return np.concatenate(points), np.concatenate(colours)


def sheet(samples: Sequence[Shown]) -> Image.Image:
    """For each: its pictures, its pointmaps, and the fused cloud from above and from the right."""
    rows = []
    for caption, canvases in samples:
        points, colours = fused(canvases)
        cells = [canvas.image for canvas in canvases]
        if len(points):
            bounds = np.percentile(points, [2, 98], axis=0)
            maps = [canvas.points for canvas in canvases if canvas.points is not None]
            cells += [colour_points(grid, np.asarray(grid.any(axis=-1)), bounds) for grid in maps]
            cells += [_orthographic(points, colours, axes) for axes in ((0, 1, 2), (0, 2, 1))]
        rows.append((caption, cells))
    return contact_sheet(rows, _SIDE)


def show_in_rerun(samples: Sequence[Shown], recording: Path | None) -> None:
    """Opens the viewer, or writes a recording for it."""
    rerun, most_views = require_extra("rerun", "viz"), max(len(canvases) for _, canvases in samples)
    with rerun.RecordingStream("pmvla") as stream:
        if recording:
            stream.save(recording)
        else:
            stream.spawn()
        stream.log("base", rerun.ViewCoordinates.RIGHT_HAND_Z_UP, static=True)
        stream.log(
            "base/axes", rerun.Arrows3D(vectors=_AXES, colors=255 * np.eye(3, dtype=np.uint8)), static=True
        )
        for index, (caption, canvases) in enumerate(samples):
            stream.set_time("sample", sequence=index)
            stream.log("text", rerun.TextDocument(caption))
            points, colours = fused(canvases)
            stream.log("base/points", rerun.Points3D(points, colors=colours))
            for number, canvas in enumerate(canvases):
                stream.log(f"views/{number}", rerun.Image(canvas.image))
            for number in range(len(canvases), most_views):
                stream.log(f"views/{number}", rerun.Image.cleared())


def _orthographic(
    points: np.ndarray, colours: np.ndarray, axes: tuple[int, int, int]
) -> UInt8[np.ndarray, "S S 3"]:
    """`axes` are to the right, up, and in depth. The base's x, y and z are drawn red, green and blue."""
    marks = (np.linspace(0, 1, 100)[:, None, None] * _AXES).reshape(-1, 3)
    order = np.argsort(points[:, axes[2]] * (1 if axes[2] == 2 else -1))
    flat = np.concatenate([points[order], marks])[:, axes[:2]]
    colours = np.concatenate([colours[order], np.tile(255 * np.eye(3, dtype=np.uint8), (100, 1))])
    low, high = np.percentile(points[:, axes[:2]], [3, 97], axis=0)
    low, high = np.minimum(low, -0.05), np.maximum(high, 0.25)
    pixels = ((flat - (low + high) / 2) / (high - low).max() * _SIDE + _SIDE / 2).astype(int)
    inside = ((pixels >= 0) & (pixels < _SIDE)).all(axis=1)
    picture = np.full((_SIDE, _SIDE, 3), 235, np.uint8)
    picture[_SIDE - 1 - pixels[inside, 1], pixels[inside, 0]] = colours[inside]
    return picture
