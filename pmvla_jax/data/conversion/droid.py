"""DROID's RLDS release, joined with its calibration files and a depth source, to shards."""

import contextlib
import dataclasses
import io
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Float, Int
from PIL import Image

from pmvla_jax.data.conversion.droid_geometry import DroidGeometry, EpisodeCamera
from pmvla_jax.data.shard_records import StoredView
from pmvla_jax.data.shard_writing import Encoded, Skipped, encode_clip
from pmvla_jax.data.stores import Episode
from pmvla_jax.errors import InputError, blaming, require_extra
from pmvla_jax.formats.robots import CameraStreams, Field, PoseFields, franka
from pmvla_jax.inputs import trajectories
from pmvla_jax.inputs.observation import View


def _pose(column: str) -> tuple[Field, Field]:
    return Field(column, (0, 3)), Field(column, (3, 6), "euler_xyz")


_FLANGE = _pose("observation/cartesian_position")
DROID = franka(
    "droid",
    {
        "exterior_1": CameraStreams("observation/exterior_image_1_left"),
        "exterior_2": CameraStreams("observation/exterior_image_2_left"),
        "wrist": CameraStreams("observation/wrist_image_left"),
    },
    (*_FLANGE, Field("observation/gripper_position", (0, 1)), Field("observation/joint_position", (0, 7))),
    (*_pose("action_dict/cartesian_position"), Field("action_dict/gripper_position", (0, 1))),
)
_INSTRUCTIONS = ("language_instruction", "language_instruction_2", "language_instruction_3")
_MILLIMETRES = 1000


def active_steps(joint_velocity: Float[np.ndarray, "N 7"]) -> Int[np.ndarray, "M"]:
    """openpi's idle filter. Pauses of 7 steps cut an episode; runs of 16 stay, less their last 10."""

    def runs(flags: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)

    active = np.ones(len(joint_velocity), bool)
    for start, stop in runs(np.r_[False, (np.abs(np.diff(joint_velocity, axis=0)) < 1e-3).all(axis=1)]):
        active[start:stop] = stop - start < 7
    return np.array(
        [step for start, stop in runs(active) if stop - start >= 16 for step in range(start, stop - 10)], int
    )


@dataclasses.dataclass(frozen=True)
class DroidConverter:
    folder: epath.Path  # Of the TFRecord files.
    geometry: DroidGeometry
    keep_failures: bool = False
    keep_unlabelled: bool = False
    keep_idle: bool = False
    calibrated_only: bool = False
    embodiment = DROID.embodiment

    def identity(self) -> dict[str, Any]:
        filters = [self.keep_failures, self.keep_unlabelled, self.keep_idle, self.calibrated_only]
        files = [(path.name, path.stat().length) for path in self.items()]
        return {"format": "droid", "files": files, "filters": filters, "geometry": self.geometry.identity()}

    def items(self) -> Sequence[epath.Path]:
        files = sorted(self.folder.glob("*.tfrecord*"), key=str)
        if not files:
            raise InputError(
                f"{self.folder} holds no TFRecord files. Name the version's folder, such as droid/1.0.1."
            )
        return files

    def entries(self, item: epath.Path) -> Iterator[Any]:
        tensorflow = require_extra("tensorflow", "rlds")
        tensorflow.config.set_visible_devices([], "GPU")
        with blaming(item, tensorflow.errors.OpError):
            for record in tensorflow.data.TFRecordDataset(os.fspath(item)).as_numpy_iterator():
                yield tensorflow.train.Example.FromString(record).features.feature

    def clips(self, entry: Any) -> Iterator[Encoded | Skipped]:
        def strings(key: str) -> Sequence[bytes]:
            return entry[key].bytes_list.value

        path = b"".join(strings("episode_metadata/file_path")).decode()
        length = len(entry["steps/is_first"].int64_list.value)

        def read(field: Field) -> np.ndarray:
            values = np.array(entry[f"steps/{field.column}"].float_list.value, np.float32)
            if not values.size or values.size % max(length, 1):
                raise InputError(f"it lacks DROID's {field.column}.")
            return values.reshape(length, -1)

        with blaming(path or self.folder, UnicodeError), contextlib.ExitStack() as files:
            texts = (text.decode().strip() for key in _INSTRUCTIONS for text in strings(f"steps/{key}")[:1])
            wordings = list(dict.fromkeys(filter(None, texts)))
            velocity = read(Field("action_dict/joint_velocity", (0, 7)))
            steps = np.arange(length) if self.keep_idle else active_steps(velocity)
            reasons = {
                "failed": not self.keep_failures and "success" not in path.split("/"),
                "no instruction": not self.keep_unlabelled and not wordings,
                "idle throughout": not len(steps),
                "not calibrated": self.calibrated_only and not self.geometry.is_calibrated(path),
            }
            if reason := next((reason for reason, applies in reasons.items() if applies), None):
                yield Skipped(reason)
                return
            state, actions, filler = trajectories.trajectory(DROID, read)
            cameras = self.geometry.cameras(path, trajectories.poses(PoseFields(*_FLANGE), read), files)
            videos = [strings(f"steps/{streams.video}") for streams in DROID.cameras.values()]
            if any(len(video) != length for video in videos):
                raise InputError(f"a camera has not {length} frames, but {[len(video) for video in videos]}.")
            frames = (
                [_view(*pair, step) for pair in zip(videos, cameras, strict=True)] for step in steps.tolist()
            )
            episode = Episode(state, actions, steps, [wordings or [""]], np.zeros_like(steps), filler)
            clip = encode_clip("/".join(path.split("/")[-5:-1]), episode, frames)
        yield clip


def _view(video: Sequence[bytes], camera: EpisodeCamera | None, step: int) -> StoredView:
    with blaming(f"frame {step}", OSError):
        image = np.asarray(Image.open(io.BytesIO(video[step]), formats=["JPEG"]).convert("RGB"))
    if camera is None or step >= len(camera.depth):
        return StoredView(View(image), encoded=video[step])
    view = View(image, camera.depth[step] / _MILLIMETRES, camera.intrinsics, camera.poses[step])
    return StoredView(view.within(DROID.depth_range), _MILLIMETRES, video[step])
