"""Rotations in the authors' conventions. An `r6` is the first two rows of a rotation matrix."""

from typing import Literal

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

RotationForm = Literal[
    "euler_xyz", "euler_xyz_degrees", "rotation_vector", "quaternion_xyzw", "quaternion_wxyz", "r6", "matrix"
]
FORM_SIZES = dict(zip(RotationForm.__args__, (3, 3, 3, 4, 4, 6, 9), strict=True))  # type: ignore[attr-defined]

_TINY = 1e-8


def quaternion_to_matrix(xyzw: Float[np.ndarray, "*b 4"]) -> Float[np.ndarray, "*b 3 3"]:
    """Does not normalise, because the authors' pointmaps use stored quaternions as they are."""
    x, y, z, w = np.moveaxis(np.asarray(xyzw, np.float64), -1, 0)
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
    ]
    return np.moveaxis(np.array(rows), (0, 1), (-2, -1))


def matrix_to_r6(matrix: Float[np.ndarray, "*b 3 3"]) -> Float[np.ndarray, "*b 6"]:
    return matrix[..., :2, :].reshape(*matrix.shape[:-2], 6)


def quaternion_to_r6(xyzw: Float[np.ndarray, "*b 4"]) -> Float[np.ndarray, "*b 6"]:
    xyzw = np.asarray(xyzw, np.float64)
    return matrix_to_r6(quaternion_to_matrix(xyzw / np.maximum(_length(xyzw), _TINY)))


def r6_to_matrix(r6: Float[np.ndarray, "*b 6"]) -> Float[np.ndarray, "*b 3 3"]:
    """Gram-Schmidt. An axis stands in for a zero or parallel row, so any input gives a rotation."""
    first, second = np.split(np.asarray(r6, np.float64), 2, axis=-1)
    x_axis, y_axis, z_axis = np.eye(3)
    first = np.where(_length(first) < _TINY, x_axis, first)
    first = first / _length(first)

    def across(vector: np.ndarray) -> np.ndarray:
        return vector - np.sum(first * vector, axis=-1, keepdims=True) * first

    spare = np.where(np.abs(first[..., 1:2]) < 0.9, y_axis, z_axis)
    second = np.where(_length(across(second)) < _TINY, across(spare), across(second))
    second = second / _length(second)
    return np.stack([first, second, np.cross(first, second)], axis=-2)


def matrix_to_rotation_vector(matrix: Float[np.ndarray, "*b 3 3"]) -> Float[np.ndarray, "*b 3"]:
    """At a half turn, where two vectors are right, the largest component is positive."""
    transposed = np.swapaxes(matrix, -1, -2)
    sine_axis = (matrix - transposed)[..., [2, 0, 1], [1, 2, 0]] / 2
    diagonal = np.diagonal(matrix, axis1=-2, axis2=-1)
    sine = _length(sine_axis)
    angle = np.arctan2(sine, np.clip((diagonal.sum(-1, keepdims=True) - 1) / 2, -1, 1))

    magnitudes = np.sqrt(np.maximum(diagonal + 1, 0) / 2)
    largest = np.argmax(magnitudes, axis=-1)[..., None, None]
    signs = np.where(
        np.take_along_axis(matrix + transposed + 2 * np.eye(3), largest, -2)[..., 0, :] < 0, -1, 1
    )
    half_turn_axis = signs * magnitudes / np.maximum(_length(magnitudes), _TINY)
    axis = np.where(sine < 1e-6, half_turn_axis, sine_axis / np.maximum(sine, _TINY))
    return np.where(angle < 1e-6, sine_axis, angle * axis)


def to_matrix(values: Float[np.ndarray, "N size"], form: RotationForm) -> Float[np.ndarray, "N 3 3"]:
    """Euler angles turn about the fixed x, y and z in that order, and a matrix is stored by rows."""
    match form:
        case "euler_xyz" | "euler_xyz_degrees":
            return Rotation.from_euler("xyz", np.array(values), degrees=form.endswith("degrees")).as_matrix()
        case "rotation_vector":
            return Rotation.from_rotvec(np.array(values)).as_matrix()
        case "quaternion_xyzw" | "quaternion_wxyz":
            return quaternion_to_matrix(np.roll(values, -1, axis=-1) if form.endswith("wxyz") else values)
        case "r6":
            return r6_to_matrix(values)
        case "matrix":
            return values.reshape(-1, 3, 3)


def from_matrix(matrix: Float[np.ndarray, "N 3 3"], form: RotationForm) -> Float[np.ndarray, "N size"]:
    match form:
        case "euler_xyz" | "euler_xyz_degrees":
            return Rotation.from_matrix(matrix).as_euler("xyz", degrees=form.endswith("degrees"))
        case "rotation_vector":
            return matrix_to_rotation_vector(matrix)
        case "quaternion_xyzw" | "quaternion_wxyz":
            return np.roll(Rotation.from_matrix(matrix).as_quat(), int(form.endswith("wxyz")), axis=-1)
        case "r6":
            return matrix_to_r6(matrix)
        case "matrix":
            return matrix.reshape(-1, 9)


def _length(vector: np.ndarray) -> np.ndarray:
    return np.linalg.norm(vector, axis=-1, keepdims=True)
