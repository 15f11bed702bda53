"""DROID's cameras: the published calibration files, and depth in PointWorld-DROID's layout."""

import contextlib
import dataclasses
import functools
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Float

from pmvla_jax.errors import InputError, blaming, require_extra
from pmvla_jax.formats.documents import read_json
from pmvla_jax.geometry.cameras import (
    Intrinsics,
    Pose,
    intrinsics_matrix,
    invert_pose,
    pose_matrix,
    scale_intrinsics,
)
from pmvla_jax.geometry.rotations import to_matrix

_ROLES = ("ext1", "ext2", "wrist")
_REQUIRED = ("episode_id_to_path", "camera_serials", "intrinsics")
_EXTRINSICS = ("cam2base_extrinsic_superset", "cam2base_extrinsics")  # The first that has a camera counts.


@dataclasses.dataclass(frozen=True)
class EpisodeCamera:
    depth: Any  # (frames, height, width) millimetres, read a frame at a time.
    intrinsics: Intrinsics
    poses: Float[np.ndarray, "N 4 4"]


@dataclasses.dataclass(frozen=True)
class DroidGeometry:
    calibration: epath.Path | None = None  # The JSON files of KarlP/droid.
    depth: epath.Path | None = None  # `<id>_depth.h5`.
    optimised: epath.Path | None = None  # `<id>_cameras.json`, for exterior cameras.
    metadata: epath.Path | None = None  # The raw release's `metadata_<id>.json`, for the wrist camera.

    def __post_init__(self) -> None:
        for folder in filter(None, vars(self).values()):
            if not folder.is_dir():
                raise InputError(f"{folder} is not a folder.")
        if self.depth and not self.calibration:
            raise InputError("Depth is of no use without --calibration.")

    def identity(self) -> list[str]:
        return [name for name, folder in vars(self).items() if folder]

    def is_calibrated(self, file_path: str) -> bool:
        episode = self._episode_id(file_path)
        return bool(episode) and any(
            self._exterior(episode, self._serial(episode, role)) is not None for role in _ROLES[:2]
        )

    def cameras(
        self, file_path: str, flange: Float[np.ndarray, "N 4 4"], files: contextlib.ExitStack
    ) -> list[EpisodeCamera | None]:
        """None for a camera that lacks depth, intrinsics or a pose."""
        episode = self._episode_id(file_path)
        if not episode or not self.depth or not (path := self.depth / f"{episode}_depth.h5").exists():
            return [None] * len(_ROLES)
        with blaming(path, OSError, KeyError):
            groups = files.enter_context(
                require_extra("h5py", "rlds").File(files.enter_context(path.open("rb")))
            )
            return [self._camera(episode, role, groups, flange) for role in _ROLES]

    def _camera(self, episode: str, role: str, groups: Any, flange: np.ndarray) -> EpisodeCamera | None:
        serial = self._serial(episode, role)
        lens = self._table("intrinsics").get(episode, {}).get(serial)
        group = groups.get(f"{serial}+{role.rstrip('12')}")
        poses = self._wrist(episode, flange) if role == "wrist" else self._exterior(episode, serial)
        if not lens or group is None or poses is None or not lens["cameraMatrix"][0]:
            return None
        fx, cx, fy, cy = lens["cameraMatrix"]
        # The calibration puts pixel centres on whole numbers.
        intrinsics = intrinsics_matrix(fx, fy, cx + 0.5, cy + 0.5)
        size = lens.get("height") or 720, lens.get("width") or 1280
        depth = group["depth"]
        return EpisodeCamera(
            depth, scale_intrinsics(intrinsics, size, depth.shape[1:]), np.broadcast_to(poses, flange.shape)
        )

    def _exterior(self, episode: str, serial: str) -> Pose | None:
        if self.optimised and (path := self.optimised / f"{episode}_cameras.json").exists():
            cameras = read_json(path)
            if cameras.get("optimization_success", True) and "optimized_extrinsics" in cameras.get(
                serial, {}
            ):
                return invert_pose(np.array(cameras[serial]["optimized_extrinsics"]))
        found = (self._table(name).get(episode, {}).get(serial) for name in _EXTRINSICS)
        return next((_pose(vector) for vector in found if vector), None)

    def _wrist(self, episode: str, flange: np.ndarray) -> np.ndarray | None:
        """The metadata has the pose at the first step. From there the camera moves with the flange."""
        if not self.metadata or not (path := self.metadata / f"metadata_{episode}.json").exists():
            return None
        first = read_json(path).get("wrist_cam_extrinsics")
        return flange @ invert_pose(flange[0]) @ _pose(first) if first and any(first) else None

    def _serial(self, episode: str, role: str) -> str:
        return str(self._table("camera_serials").get(episode, {}).get(f"{role}_cam_serial"))

    def _episode_id(self, file_path: str) -> str:
        """Paths have different roots, and end alike: lab, outcome, date and time."""
        return (
            _ids(self.calibration).get(_tail(file_path.removesuffix("/trajectory.h5")), "")
            if self.calibration
            else ""
        )

    def _table(self, name: str) -> dict[str, Any]:
        return _read_table(self.calibration, name)


@functools.cache
def _read_table(folder: epath.Path, name: str) -> dict[str, Any]:
    path = folder / f"{name}.json"
    return read_json(path) if name in _REQUIRED or path.exists() else {}


@functools.cache
def _ids(folder: epath.Path) -> dict[str, str]:
    return {_tail(path): episode for episode, path in _read_table(folder, "episode_id_to_path").items()}


def _tail(path: str) -> str:
    return "/".join(path.strip("/").split("/")[-4:])


def _pose(vector: list[float]) -> Pose:
    return pose_matrix(to_matrix(np.array([vector[3:]]), "euler_xyz")[0], np.array(vector[:3]))
