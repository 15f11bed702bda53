"""Finding an embodiment's groups and cameras through `meta/modality.json`, as the authors' loader does."""

import dataclasses
from typing import Any

from pmvla_jax.data.lerobot_files import LeRobotFiles
from pmvla_jax.errors import InputError, blaming, unknown
from pmvla_jax.formats.embodiment import Camera, Embodiment
from pmvla_jax.formats.robots import CameraStreams, Field, PoseFields, Robot

_DEPTH_SCALE = 10_000  # The authors' loader takes this, whatever `info.json` says.


def resolve(embodiment: Embodiment, rgb: LeRobotFiles, depth: LeRobotFiles) -> Robot:
    """`depth` is the paired dataset, or `rgb` itself."""

    def field(files: LeRobotFiles, block: str, name: str, size: int) -> Field:
        entry = _entry(files, block, name)
        with blaming(f"{files.folder}/meta/modality.json, {block} {name!r}", KeyError):
            if entry["end"] - entry["start"] != size:
                raise InputError(f"it has {entry['end'] - entry['start']} entries, but the robot has {size}.")
        return Field(
            column=entry.get("original_key") or {"state": "observation.state", "action": "action"}[block],
            entries=(entry["start"], entry["end"]),
            past_end="hold" if entry.get("absolute", True) else "zero",
            paired=files is not rgb,
        )

    def streams(camera: Camera) -> CameraStreams:
        video, name = (
            _entry(rgb, "video", camera.name).get("original_key") or camera.name,
            camera.depth or camera.name,
        )
        if depth is rgb and name not in depth.modality.get("depth", {}):
            return CameraStreams(video)
        extrinsics = field(depth, "state", f"{name}_camera_extrinsics", 7)
        start = extrinsics.entries[0]
        return CameraStreams(
            video,
            depth=_entry(depth, "depth", name).get("original_key") or f"depth.{name}",
            depth_scale=_DEPTH_SCALE,
            intrinsics_from=field(depth, "state", f"{name}_camera_intrinsics", 4),
            moves_with=PoseFields(
                dataclasses.replace(extrinsics, entries=(start, start + 3)),
                dataclasses.replace(extrinsics, entries=(start + 3, start + 7), rotation="quaternion_wxyz"),
            ),
        )

    cameras, base = {camera.name: streams(camera) for camera in embodiment.cameras}, None
    if any(camera.depth for camera in cameras.values()):
        # LIBERO keeps the base pose beside the depth, and RoboCasa in the RGB half's state.
        half = depth if "base_position" in depth.modality.get("state", {}) else rgb
        rotation = dataclasses.replace(field(half, "state", "base_rotation", 4), rotation="quaternion_xyzw")
        base = PoseFields(field(half, "state", "base_position", 3), rotation)
    annotations = rgb.modality.get("annotation", {})
    task = next((name for name in annotations if name.endswith("task_description")), None)
    return Robot(
        name=embodiment.name,
        cameras=cameras,
        state={group.name: field(rgb, "state", group.name, group.size) for group in embodiment.state},
        action={group.name: field(rgb, "action", group.name, group.size) for group in embodiment.action},
        base=base,
        task_column=(annotations[task].get("original_key") or f"annotation.{task}") if task else "task_index",
        depth_range=None,  # Every stored value but 0 is valid.
    )


def _entry(files: LeRobotFiles, block: str, name: str) -> dict[str, Any]:
    if not files.modality:
        raise InputError(f"{files.folder} has no meta/modality.json to say where {block} {name!r} is.")
    entries = files.modality.get(block, {})
    if name not in entries:
        raise InputError(f"{files.folder}/meta/modality.json: {unknown(block, name, entries)}")
    return entries[name]
