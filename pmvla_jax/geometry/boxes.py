"""Oriented 3D boxes."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Bool, Float
from scipy import optimize, spatial
from scipy.spatial.transform import Rotation

from pmvla_jax.geometry.cameras import Pose, transform_points

_SIGNS = np.array(list(itertools.product((-1, 1), repeat=3)))
_SYMMETRIES = Rotation.create_group("O").as_matrix().round()
EDGES = [(a, b) for a, b in itertools.combinations(range(8), 2) if np.sum(_SIGNS[a] != _SIGNS[b]) == 1]


@dataclasses.dataclass(frozen=True)
class Box:
    centre: Float[np.ndarray, "3"]
    size: Float[np.ndarray, "3"]  # Full side lengths.
    rotation: Float[np.ndarray, "3 3"]  # From the box to the scene.

    @classmethod
    def from_vector(cls, vector: Sequence[float] | np.ndarray) -> Self:
        """From the authors' nine numbers: centre, size, then roll, pitch and yaw divided by pi."""
        centre, size, angles = np.asarray(vector, np.float64).reshape(3, 3)
        return cls(centre, size, Rotation.from_euler("xyz", angles * np.pi).as_matrix())

    @classmethod
    def from_corners(cls, corners: Float[np.ndarray, "8 3"]) -> Self:
        """In any order: a corner's three edges are the ones at right angles that add up to the diagonal."""
        centre = corners.mean(axis=0)
        triples = (corners[1:] - corners[0])[list(itertools.combinations(range(7), 3))]
        skew = np.abs(np.triu(triples @ triples.swapaxes(1, 2), 1)).sum(axis=(1, 2))
        miss = np.square(triples.sum(axis=1) - 2 * (centre - corners[0])).sum(axis=-1)
        edges = triples[np.argmin(skew + miss)]
        left, _, right = np.linalg.svd(edges.T)
        rotation = left @ right
        return cls(centre, np.linalg.norm(edges, axis=-1), rotation * np.sign(np.linalg.det(rotation)))

    def canonical(self) -> "Box":
        """The same box, in the one of its 24 descriptions that turns least."""
        turn = _SYMMETRIES[np.argmax(np.trace(self.rotation @ _SYMMETRIES, axis1=1, axis2=2))]
        return Box(self.centre, self.size @ np.abs(turn), self.rotation @ turn)

    def to_vector(self) -> Float[np.ndarray, "9"]:
        matrix = self.rotation
        level = np.hypot(matrix[0, 0], matrix[1, 0])
        pitch = np.arctan2(-matrix[2, 0], level)
        if level > 1e-7:
            roll, yaw = np.arctan2(matrix[2, 1], matrix[2, 2]), np.arctan2(matrix[1, 0], matrix[0, 0])
        else:  # Pitched upright, roll and yaw turn about one axis.
            roll, yaw = np.arctan2(-matrix[1, 2], matrix[1, 1]), 0.0
        return np.concatenate([self.centre, self.size, np.array([roll, pitch, yaw]) / np.pi])

    def corners(self) -> Float[np.ndarray, "8 3"]:
        """From (-, -, -) to (+, +, +), the last axis changing fastest."""
        return self.centre + (_SIGNS * self.size / 2) @ self.rotation.T

    def transformed(self, pose: Pose) -> "Box":
        return Box(transform_points(pose, self.centre), self.size, pose[:3, :3] @ self.rotation)

    def contains(self, points: Float[np.ndarray, "*b 3"], margin: float = 0.0) -> Bool[np.ndarray, "*b"]:
        return np.all(np.abs((points - self.centre) @ self.rotation) <= self.size / 2 + margin, axis=-1)

    def height(self) -> float:
        """Its extent along the scene's z."""
        return float(np.abs(self.rotation[2]) @ self.size)


def iou(a: Box, b: Box) -> float:
    """Exact intersection over union."""
    normals = np.concatenate([sign * box.rotation.T for box in (a, b) for sign in (1, -1)])
    reach = np.concatenate(
        [sign * box.centre @ box.rotation + box.size / 2 for box in (a, b) for sign in (1, -1)]
    )
    # Qhull needs an interior point: take the centre of the largest ball inside both boxes.
    ball = optimize.linprog([0, 0, 0, -1], np.c_[normals, np.ones(12)], reach, bounds=(None, None))
    if not ball.success or ball.x[3] < 1e-6:
        return 0.0
    vertices = spatial.HalfspaceIntersection(np.c_[normals, -reach], ball.x[:3]).intersections
    shared = spatial.ConvexHull(vertices).volume
    return float(shared / (a.size.prod() + b.size.prod() - shared))


def gap(a: Box, b: Box) -> float:
    """The smallest distance between two boxes; zero if they touch."""
    half = np.concatenate([a.size, b.size]) / 2 + 1e-12
    axes = np.concatenate([a.rotation, -b.rotation], axis=1)
    nearest = optimize.lsq_linear(axes, b.centre - a.centre, (-half, half), method="bvls", tol=1e-14)
    return float(np.linalg.norm(nearest.fun))
