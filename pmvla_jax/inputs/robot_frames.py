"""Between a robot's own readings, named as in its dataset, and what a policy takes and gives."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from pmvla_jax.errors import InputError, blaming, unknown
from pmvla_jax.formats.robots import CameraStreams, Robot, find_robot
from pmvla_jax.geometry.cameras import Pose, intrinsics_matrix, invert_pose, scale_intrinsics
from pmvla_jax.inputs import trajectories
from pmvla_jax.inputs.observation import Observation, View, finite_array, validate_camera

Frame = Mapping[str, Any]


class RobotInterface:
    """A live robot goes through the robot file exactly as its recordings did."""

    def __init__(self, robot_file: str | os.PathLike):
        robot = find_robot(os.fspath(robot_file))
        if not isinstance(robot, Robot):
            raise InputError(f"{robot_file} names no columns. Give a robot file.")
        self.robot = robot

    def observation(self, frame: Frame, instruction: str) -> Observation:
        """Depth is divided by the camera's `depth_scale`, and without one has to be floating-point metres."""
        views = {}
        for name, streams in self.robot.cameras.items():
            with blaming(f"Camera {name}"):
                views[name] = self._view(frame, streams)
        return Observation(views, trajectories.states(self.robot, _reader(frame))[0], instruction)

    def command(self, action: Float[np.ndarray, "dims"], frame: Frame) -> dict[str, np.ndarray]:
        """Each action group as the dataset stores it. `frame` is of the moment when the action runs."""
        action = finite_array("action", action, (self.robot.embodiment.action_dim,))
        groups = trajectories.commands(self.robot, action[None], _reader(frame))
        return {name: values[0] for name, values in groups.items()}

    def _view(self, frame: Frame, streams: CameraStreams) -> View:
        image = _entry(frame, streams.video)
        if not (streams.depth and streams.is_calibrated):
            return View(image)
        depth = _entry(frame, streams.depth).squeeze()
        if depth.dtype.kind != "f" and not streams.depth_scale:
            raise InputError(
                f"{streams.depth} holds whole numbers. Give the camera a depth_scale: 1000 for mm."
            )
        depth, limits = depth / (streams.depth_scale or 1), self.robot.depth_range
        if limits and (depth > 0).any() and depth[depth > 0].min() > limits[1]:
            raise InputError(
                f"all of {streams.depth} is beyond {limits[1]} m. Check the camera's depth_scale."
            )
        if not (view := calibrated_view(self.robot, streams, image, depth, _reader(frame))):
            raise InputError("its pose or its intrinsics are zeros or NaN.")
        return view


def calibrated_view(
    robot: Robot,
    streams: CameraStreams,
    image: UInt8[np.ndarray, "H W 3"],
    depth: Float[np.ndarray, "h w"] | None,
    read: trajectories.Read,
) -> View | None:
    """`read` gives one frame's columns. None if the calibration is missing there."""
    lens = (
        trajectories.values(streams.intrinsics_from, read)[0]
        if streams.intrinsics_from
        else streams.intrinsics
    )
    assert lens is not None
    intrinsics, pose = intrinsics_matrix(*lens), np.array(streams.pose) if streams.pose else np.eye(4)
    if streams.moves_with:
        pose = trajectories.poses(streams.moves_with, read)[0] @ pose
    pose = world_to_base(robot, read) @ pose
    if np.isnan(pose).any() or not np.isfinite(intrinsics).all() or not intrinsics[0, 0]:
        return None
    if streams.image_size:
        (width, height), size = streams.image_size, (image if depth is None else depth).shape[:2]
        if abs(width / height * size[0] / size[-1] - 1) > 0.02:
            raise InputError(
                f"its lens is for {width} x {height}, and a frame of {size[-1]} x {size[0]} is another crop."
            )
        intrinsics = scale_intrinsics(intrinsics, (height, width), size)
    validate_camera(intrinsics, pose)
    distortion = np.array(streams.distortion) if streams.distortion else None
    return View(image, depth, intrinsics, pose, distortion=distortion, fisheye=streams.fisheye).within(
        robot.depth_range
    )


def world_to_base(robot: Robot, read: trajectories.Read) -> Pose:
    return invert_pose(trajectories.poses(robot.base, read)[0]) if robot.base else np.eye(4)


def _reader(frame: Frame) -> trajectories.Read:
    return lambda field: _entry(frame, field.column).reshape(1, -1)


def _entry(frame: Frame, name: str) -> np.ndarray:
    if name not in frame:
        raise unknown("entry of the frame", name, frame)
    return np.asarray(frame[name])
