"""General scenes with 3D boxes, in the schema of Omni3D and WildDet3D, to shards."""

import collections
import dataclasses
import os
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from pmvla_jax.data.shard_writing import Encoded, Skipped, encode_clip
from pmvla_jax.data.view_files import ViewFiles
from pmvla_jax.errors import blaming
from pmvla_jax.formats.documents import file_digest, parse, read_json
from pmvla_jax.geometry.boxes import Box
from pmvla_jax.geometry.cameras import level_pose
from pmvla_jax.questions.scene import annotate

Entry = tuple[dict[str, Any], list[dict[str, Any]]]  # An image, and its annotations.
_KEPT_KEYS = ("category_name", "valid3D", "behind_camera", "bbox3D_cam", "center_cam", "dimensions", "R_cam")
_MILLIMETRES = 1000


@dataclasses.dataclass(frozen=True)
class Omni3dConverter:
    annotations: epath.Path
    root: epath.Path  # What `file_path` and `depth` are relative to.
    depth: str | None = None  # A template, with {path} and {stem} of the image's file and any of its keys.
    depth_scale: float | None = None
    embodiment = None

    def identity(self) -> dict[str, Any]:
        return {
            "format": "omni3d",
            "annotations": file_digest(self.annotations),
            "depth": [self.depth, self.depth_scale],
        }

    def items(self) -> list[Entry]:
        document, by_image = read_json(self.annotations), collections.defaultdict(list)
        with blaming(self.annotations, KeyError, TypeError):
            for annotation in document["annotations"]:
                by_image[annotation["image_id"]].append(
                    {key: annotation[key] for key in _KEPT_KEYS if key in annotation}
                )
            return [(image, by_image[image["id"]]) for image in document["images"]]

    def entries(self, item: Entry) -> list[Entry]:
        return [item]

    def clips(self, entry: Entry) -> Iterator[Encoded | Skipped]:
        image, annotations = entry
        with blaming(f"{self.annotations}, image {image['id']}", KeyError, ValueError, IndexError):
            boxes = [
                (annotation["category_name"].replace("_", " "), _box(annotation))
                for annotation in annotations
            ]
            pose = level_pose(
                _up([annotation for annotation, (_, box) in zip(annotations, boxes, strict=True) if box])
            )
            path = os.path.splitext(image["file_path"])[0]
            depth = self.depth and self.depth.format(**image | {"path": path, "stem": os.path.basename(path)})
            files = {
                "image": image["file_path"],
                "depth": depth if depth and (self.root / depth).exists() else None,
                "depth_scale": self.depth_scale,
                "intrinsics": image["K"],
                "camera_to_base": pose.tolist(),
            }
            stored = parse(ViewFiles, files).load(self.root)
        scale = self.depth_scale or 1
        stored = dataclasses.replace(stored, depth_scale=scale if scale > 1 else _MILLIMETRES)
        rng = np.random.default_rng(zlib.crc32(image["file_path"].encode()))
        scene = annotate(
            [stored.view], [(name, box and box.transformed(pose)) for name, box in boxes], rng, frame="level"
        )
        yield (
            encode_clip(image["file_path"], scene, [[stored]])
            if scene.is_askable
            else Skipped("nothing to ask")
        )


def _box(annotation: dict[str, Any]) -> Box | None:
    if not annotation.get("valid3D", True) or annotation.get("behind_camera"):
        return None
    if np.shape(corners := annotation.get("bbox3D_cam", -1)) == (8, 3) and np.ptp(corners) > 0:
        return Box.from_corners(np.array(corners, float))
    width, height, length = annotation["dimensions"]
    if min(width, height, length) <= 0:
        return None
    return Box(
        np.array(annotation["center_cam"], float),
        np.array([length, height, width]),
        np.array(annotation["R_cam"], float),
    )


def _up(annotations: list[dict[str, Any]]) -> np.ndarray | None:
    """The schema has no gravity, but most things stand upright, with their own y axis pointing down."""
    rotations = [np.array(annotation["R_cam"], float) for annotation in annotations if "R_cam" in annotation]
    axes = [-rotation[:, 1] for rotation in rotations if rotation.shape == (3, 3) and rotation[1, 1] > 0]
    return np.median(axes, axis=0) if axes else None
