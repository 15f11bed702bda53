"""A LeRobot dataset as a robot's episodes, alone or paired with one of the authors' depth datasets."""

import functools
import hashlib
import warnings
from collections.abc import Sequence

import numpy as np
from etils import epath

from pmvla_jax.data import modality
from pmvla_jax.data.lerobot_files import LeRobotFiles
from pmvla_jax.data.stores import Episode, find, starts_of
from pmvla_jax.errors import InputError, blaming
from pmvla_jax.formats.embodiment import Embodiment
from pmvla_jax.formats.robots import CameraStreams, Robot
from pmvla_jax.geometry.cameras import Pose
from pmvla_jax.inputs import trajectories
from pmvla_jax.inputs.observation import View
from pmvla_jax.inputs.robot_frames import calibrated_view, world_to_base

_TOP_CODE = 4095  # Of LeRobot's 12-bit depth video.
_UNITS_A_METRE = {"m": 1.0, "mm": 1000.0}


class LeRobotEpisodes:
    statistics = None

    def __init__(self, folder: epath.Path, robot: Robot | Embodiment, depth_folder: epath.Path | None = None):
        self.name, self.files = folder.name, LeRobotFiles(folder)
        self._depth = LeRobotFiles(depth_folder) if depth_folder else self.files
        self._require_same_episodes()
        self.embodiment = robot if isinstance(robot, Embodiment) else robot.embodiment
        self.robot = (
            modality.resolve(robot, self.files, self._depth) if isinstance(robot, Embodiment) else robot
        )
        self._starts = starts_of(-(-self.files.lengths // self.robot.stride))
        self.clips, self.frames = len(self.files.lengths), int(self._starts[-1])

    @functools.cached_property
    def fingerprint(self) -> str:
        parts = [half.fingerprint() for half in dict.fromkeys((self.files, self._depth))]
        return hashlib.sha256(repr((parts, self.robot)).encode()).hexdigest()[:16]

    def clip_name(self, clip: int) -> str:
        return f"episode {self.files.ids[clip]}"

    def cameras_without_geometry(self) -> list[str]:
        return [
            name
            for name, streams in self.robot.cameras.items()
            if not (streams.depth and streams.is_calibrated)
        ]

    def long_instructions(self) -> Sequence[str]:
        return sorted(self.files.tasks.values(), key=len)[-4096:]

    def find_frame(self, index: int) -> tuple[int, int]:
        return find(self._starts, index)

    def episode(self, clip: int) -> Episode:
        rows = slice(None, None, self.robot.stride)
        with blaming(f"{self.name}, {self.clip_name(clip)}"):
            state, actions, filler = trajectories.trajectory(self.robot, self._reader(clip, rows))
            ids, tasks = np.unique(
                self.files.column(clip, self.robot.task_column)[rows, 0], return_inverse=True
            )
            with blaming("task", KeyError):
                instructions = [(self.files.tasks[index],) for index in ids.tolist()]
        return Episode(state, actions, np.arange(len(state)), instructions, tasks, filler)

    def views(self, clip: int, frame: int) -> list[View]:
        return [self.view(clip, frame, camera) for camera in self.robot.cameras]

    def view(self, clip: int, frame: int, camera: str) -> View:
        streams, row = self.robot.cameras[camera], frame * self.robot.stride
        with blaming(f"{self.name}, {self.clip_name(clip)}, camera {camera}, frame {row}"):
            image = self.files.picture(clip, row, streams.video)
            if not streams.is_calibrated:
                return View(image)
            stored = self._depth.picture(clip, row, streams.depth, depth=True) if streams.depth else None
            depth = None if stored is None else self._metres(stored, streams)
            view = calibrated_view(self.robot, streams, image, depth, self._frame_reader(clip, frame))
        if view is None:
            warnings.warn(
                f"{self.name}: camera {camera} trains as RGB only where its calibration is missing.",
                stacklevel=1,
            )
        return view or View(image)

    def world_to_base(self, clip: int, frame: int) -> Pose:
        return world_to_base(self.robot, self._frame_reader(clip, frame))

    def depth_scale(self, streams: CameraStreams) -> float | None:
        """Stored units a metre."""
        return streams.depth_scale or _UNITS_A_METRE.get(self._depth_info(streams).get("depth_unit", ""))

    def _depth_info(self, streams: CameraStreams) -> dict:
        return self._depth.features.get(streams.depth, {}).get("info") or {}

    def _metres(self, stored: np.ndarray, streams: CameraStreams) -> np.ndarray:
        info = self._depth_info(streams)
        if "video.depth_max" in info:
            return _code_table(
                *(info[f"video.{key}"] for key in ("depth_min", "depth_max", "shift", "use_log"))
            )[stored]
        if (scale := self.depth_scale(streams)) is None:
            raise InputError(
                f"the unit of {streams.depth} is not recorded. Give the camera a depth_scale: 1000 for mm."
            )
        return stored / scale

    def _frame_reader(self, clip: int, frame: int) -> trajectories.Read:
        return self._reader(clip, slice(frame * self.robot.stride, frame * self.robot.stride + 1))

    def _reader(self, clip: int, rows: slice) -> trajectories.Read:
        column = functools.cache(
            lambda paired, name: (self._depth if paired else self.files).column(clip, name)[rows]
        )
        return lambda field: column(field.paired, field.column)

    def _require_same_episodes(self) -> None:
        rgb, depth = self.files, self._depth
        if len(rgb.ids) != len(depth.ids):
            raise InputError(
                f"{rgb.folder} has {len(rgb.ids)} episodes, but {depth.folder} has {len(depth.ids)}."
            )
        if len(differing := np.flatnonzero((rgb.ids != depth.ids) | (rgb.lengths != depth.lengths))):
            first = differing[0]
            raise InputError(
                f"Episode {rgb.ids[first]} has {rgb.lengths[first]} frames in {rgb.folder}, but in its place "
                f"{depth.folder} has episode {depth.ids[first]} with {depth.lengths[first]}."
            )


@functools.cache
def _code_table(nearest: float, farthest: float, shift: float, logarithmic: bool) -> np.ndarray:
    """Metres by code. LeRobot clamps holes to the first code and far depth to the last: both are invalid."""
    table = (np.geomspace if logarithmic else np.linspace)(
        nearest + shift, farthest + shift, _TOP_CODE + 1
    ) - shift
    table[[0, -1]] = 0
    return table
