"""Pictures of views, pointmaps and boxes."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, UInt8
from PIL import Image, ImageDraw

from pmvla_jax.geometry.boxes import EDGES, Box
from pmvla_jax.inputs.observation import View

_GAP, _CAPTION = 4, 18
_NEAREST = 0.01  # Metres in front of the camera, where edges are cut.


def colour_points(
    points: Float[np.ndarray, "*b 3"],
    valid: Bool[np.ndarray, "*b"],
    bounds: Float[np.ndarray, "2 3"] | None = None,
) -> UInt8[np.ndarray, "*b 3"]:
    """Red, green and blue show x, y and z. Invalid points are black."""
    if bounds is None:
        bounds = np.percentile(points[valid], [2, 98], axis=0) if valid.any() else np.zeros((2, 3))
    shares = np.clip((points - bounds[0]) / np.maximum(bounds[1] - bounds[0], 1e-3), 0, 1)
    return ((40 + 215 * shares) * valid[..., None]).astype(np.uint8)


def contact_sheet(rows: Sequence[tuple[str, Sequence[np.ndarray]]], height: int) -> Image.Image:
    """Each row is a caption over its pictures."""
    scaled = [
        [
            Image.fromarray(cell).resize(
                (height * cell.shape[1] // cell.shape[0], height), Image.Resampling.NEAREST
            )
            for cell in cells
        ]
        for _, cells in rows
    ]
    width, pitch = (
        max(sum(cell.width + _GAP for cell in cells) for cells in scaled) + _GAP,
        height + _CAPTION + _GAP,
    )
    sheet = Image.new("RGB", (width, pitch * len(rows)), "white")
    for index, ((caption, _), cells) in enumerate(zip(rows, scaled, strict=True)):
        ImageDraw.Draw(sheet).text(
            (_GAP, index * pitch + 2), " ".join(caption.split()), fill="black", font_size=13
        )
        left = _GAP
        for cell in cells:
            sheet.paste(cell, (left, index * pitch + _CAPTION))
            left += cell.width + _GAP
    return sheet


def draw_boxes(view: View, boxes: Sequence[tuple[str, Box]]) -> Image.Image:
    picture = Image.fromarray(view.image)
    if view.intrinsics is None or view.camera_to_base is None:
        return picture
    calibrated = (view.image if view.depth is None else view.depth).shape
    scale, pen = (
        np.array([picture.width / calibrated[1], picture.height / calibrated[0]]),
        ImageDraw.Draw(picture),
    )
    for label, box in boxes:
        corners = box.corners()
        pixels, depth = view.project(corners)
        for edge in EDGES:
            near, far = sorted(edge, key=depth.__getitem__)
            if depth[far] > _NEAREST:
                hidden = max(_NEAREST - depth[near], 0) / max(depth[far] - depth[near], 1e-9)
                ends = np.array([corners[near] + hidden * (corners[far] - corners[near]), corners[far]])
                line = scale * view.project(ends)[0]
                pen.line(line.ravel().tolist(), fill="magenta", width=max(picture.height // 180, 1))
        if (depth > _NEAREST).all():
            pen.text((scale * pixels).min(axis=0).tolist(), label, fill="magenta", anchor="ld")
    return picture
