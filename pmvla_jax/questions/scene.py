"""What is known about an RGB-D scene: enough to ask about it without decoding a pixel."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import numpy as np

from pmvla_jax.geometry.boxes import Box
from pmvla_jax.geometry.cameras import Pose, pose_matrix
from pmvla_jax.inputs.observation import View
from pmvla_jax.inputs.processor import QuestionAnswer

Point = tuple[float, float, float]

PIXEL_SCALE = 1000  # Questions give pixels on this scale, whatever the image's size.
_LEAST_VISIBLE_PIXELS = 6
_PROBES = 8


@dataclasses.dataclass(frozen=True)
class Thing:
    name: str
    vector: tuple[
        float, ...
    ]  # See `Box.from_vector`. Empty for a thing without a box, whose name still counts.
    visible: bool

    @property
    def box(self) -> Box:
        return Box.from_vector(self.vector)

    @property
    def centre(self) -> np.ndarray:
        return np.array(self.vector[:3])


@dataclasses.dataclass(frozen=True)
class Probe:
    view: int
    pixel: tuple[int, int]
    point: Point


@dataclasses.dataclass(frozen=True)
class Scene:
    # "robot" is the base frame. "level" has the camera at its origin and z up, and moves to a pseudo-base.
    frame: Literal["robot", "level"]
    view_count: int
    things: tuple[Thing, ...] = ()
    complete: bool = False  # Whether every object is among `things`.
    probes: tuple[Probe, ...] = ()
    gripper: Point | None = None
    path: tuple[Point, ...] = ()  # Where the gripper goes next, to carry out `instruction`.
    instruction: str = ""
    given: tuple[QuestionAnswer, ...] = ()  # Ready-made questions, whose frame cannot be changed.

    @property
    def is_askable(self) -> bool:
        return bool(self.given or self.probes or any(thing.visible for thing in self.things))


def annotate(
    views: Sequence[View],
    boxes: Sequence[tuple[str, Box | None]],
    rng: np.random.Generator,
    *,
    frame: Literal["robot", "level"] = "robot",
    complete: bool = False,
    gripper: np.ndarray | None = None,
    path: np.ndarray | None = None,
    instruction: str = "",
) -> Scene:
    """Finds what the cameras see. Boxes and points are in the frame that the views' poses lead to."""
    clouds = {
        index: view.pointmap()
        for index, view in enumerate(views)
        if view.depth is not None and view.intrinsics is not None and view.camera_to_base is not None
    }
    seen = np.concatenate([np.zeros((0, 3)), *(points[valid] for points, valid in clouds.values())])

    def thing(name: str, box: Box | None) -> Thing:
        if box is None:
            return Thing(name, (), visible=False)
        return Thing(
            name,
            tuple(box.to_vector().tolist()),
            _shows(box, seen) if clouds else _in_frame(box.centre, views),
        )

    gripper_seen = gripper is not None and _in_frame(gripper, views)
    path_seen = gripper_seen and path is not None and all(_in_frame(point, views) for point in path)
    return Scene(
        frame=frame,
        view_count=len(views),
        things=tuple(thing(*pair) for pair in boxes),
        complete=complete,
        probes=tuple(probe for index, cloud in clouds.items() for probe in _probes(index, *cloud, rng)),
        gripper=_point(gripper) if gripper is not None and gripper_seen else None,
        path=tuple(map(_point, path)) if path is not None and path_seen else (),
        instruction=instruction,
    )


def pseudo_base(rng: np.random.Generator) -> Pose:
    """From a level camera frame to that of an imaginary robot nearby, below the camera and facing any way."""
    yaw, bearing = rng.uniform(-np.pi, np.pi, 2)
    reach, height = rng.uniform(0.5, 1.0), rng.uniform(0.3, 0.8)
    rotation = np.array([[np.cos(yaw), -np.sin(yaw), 0], [np.sin(yaw), np.cos(yaw), 0], [0, 0, 1]])
    return pose_matrix(rotation, np.array([reach * np.cos(bearing), reach * np.sin(bearing), height]))


def _point(values: np.ndarray) -> Point:
    return float(values[0]), float(values[1]), float(values[2])


def _shows(box: Box, points: np.ndarray) -> bool:
    """Whether enough points lie on the box, leaving out its foot, where its support shows through."""
    near = points[np.abs(points - box.centre).max(axis=-1) <= np.linalg.norm(box.size)]
    near = near[near[:, 2] > box.centre[2] - 0.4 * box.height()]
    return int(box.contains(near, margin=0.05 * box.size.min() + 1e-3).sum()) >= _LEAST_VISIBLE_PIXELS


def _in_frame(point: np.ndarray, views: Sequence[View]) -> bool:
    for view in views:
        if view.intrinsics is not None and view.camera_to_base is not None:
            (u, v), depth = view.project(point)
            height, width = (view.image if view.depth is None else view.depth).shape[:2]
            if depth > 0 and 0 <= u < width and 0 <= v < height:
                return True
    return False


def _probes(view: int, points: np.ndarray, valid: np.ndarray, rng: np.random.Generator) -> list[Probe]:
    """Pixels on smooth surfaces: at an edge, resizing would change the answer."""
    probes = []
    for u, v in rng.integers(PIXEL_SCALE, size=(4 * _PROBES, 2)).tolist():
        row, column = v * valid.shape[0] // PIXEL_SCALE, u * valid.shape[1] // PIXEL_SCALE
        around = np.s_[max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2]
        point = points[row, column]
        if valid[around].all() and np.abs(points[around] - point).max() < 0.03 + 0.01 * np.linalg.norm(point):
            probes.append(Probe(view, (u, v), _point(point)))
    return probes[:_PROBES]
