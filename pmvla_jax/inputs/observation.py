"""What a robot sees and knows at one moment."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Float, UInt8

from pmvla_jax.errors import InputError
from pmvla_jax.geometry.cameras import Intrinsics, Pose, coordinate_planes, project
from pmvla_jax.geometry.lenses import FISHEYE_COUNTS, STANDARD_COUNTS, Distortion

MAX_SIDE = 8192
MAX_VIEWS = 32


@dataclasses.dataclass(frozen=True)
class View:
    """One camera: with `depth`, `intrinsics` and `camera_to_base`, or with `points`, or RGB only."""

    image: UInt8[np.ndarray, "H W 3"]
    depth: Float[np.ndarray, "h w"] | None = None  # Metres along the optical axis; 0 or NaN where unknown.
    intrinsics: Intrinsics | None = None  # In pixels of the depth image.
    camera_to_base: Pose | None = None  # OpenCV axes: x right, y down, z forward.
    points: Float[np.ndarray, "h w 3"] | None = None  # Metres, in the base frame.
    valid: Bool[np.ndarray, "h w"] | None = None  # Which of `points` count; by default the finite ones.
    distortion: Float[np.ndarray, "k"] | None = None  # OpenCV's coefficients, if the depth is not rectified.
    fisheye: bool = False  # Whether those are of OpenCV's fisheye model.

    @property
    def has_geometry(self) -> bool:
        return self.depth is not None or self.points is not None

    def validate(self) -> None:
        image = _array("image", self.image, (None, None, 3))
        if image.dtype != np.uint8:
            raise InputError(f"image has to be uint8 RGB, not {image.dtype}.")
        if self.points is not None:
            points = _array("points", self.points, (None, None, 3))
            if self.valid is not None:
                _array("valid", self.valid, points.shape[:2])
        elif self.depth is not None:
            if (dtype := _array("depth", self.depth, (None, None)).dtype).kind != "f":
                raise InputError(f"depth has to be floating-point metres, not {dtype}. Divide by its scale.")
            validate_camera(self.intrinsics, self.camera_to_base)
            if self.distortion is not None:
                counts = FISHEYE_COUNTS if _array("fisheye", self.fisheye, ()) else STANDARD_COUNTS
                if (count := len(finite_array("distortion", self.distortion, (None,)))) not in counts:
                    raise InputError(
                        f"distortion has {count} coefficients, not {' or '.join(map(str, counts))}."
                    )

    def pointmap(
        self, size: tuple[int, int] | None = None
    ) -> tuple[Float[np.ndarray, "h w 3"], Bool[np.ndarray, "h w"]]:
        planes, valid = self.coordinate_planes(size)
        return np.dstack(list(planes)), valid

    def coordinate_planes(
        self, size: tuple[int, int] | None = None, pose: Pose | None = None
    ) -> tuple[Float[np.ndarray, "3 h w"], Bool[np.ndarray, "h w"]]:
        """From the depth. `pose` stands in for `camera_to_base`."""
        assert self.depth is not None and self.intrinsics is not None and self.camera_to_base is not None
        pose = self.camera_to_base if pose is None else pose
        return coordinate_planes(self.depth, self.intrinsics, pose, size, self._lens)

    def project(
        self, points: Float[np.ndarray, "*b 3"]
    ) -> tuple[Float[np.ndarray, "*b 2"], Float[np.ndarray, "*b"]]:
        assert self.intrinsics is not None and self.camera_to_base is not None
        return project(points, self.intrinsics, self.camera_to_base, self._lens)

    @property
    def _lens(self) -> Distortion | None:
        if self.distortion is None:
            return None
        return Distortion(tuple(np.ravel(self.distortion).tolist()), bool(self.fisheye))

    def covered(self) -> "View":
        """Black, and without a valid point."""
        return View(np.zeros_like(self.image), points=np.zeros((1, 1, 3)), valid=np.zeros((1, 1), bool))

    def within(self, depth_range: tuple[float, float] | None) -> "View":
        if depth_range is None or self.depth is None:
            return self
        depth = np.asarray(self.depth)
        return dataclasses.replace(
            self, depth=np.where((depth > depth_range[0]) & (depth < depth_range[1]), depth, 0)
        )


@dataclasses.dataclass(frozen=True)
class Observation:
    views: Sequence[View] | Mapping[str, View]  # In the embodiment's order, or by camera name.
    state: Float[np.ndarray, "state_dim"] | None = None  # In the robot's own units.
    instruction: str = ""
    # For real-time chunking: the actions that are planned from this moment on, and how many of them will have
    # run before the answer comes. The new chunk repeats those, and then departs from the plan gradually.
    plan: Float[np.ndarray, "steps dims"] | None = None
    committed: int = 0

    @property
    def ordered_views(self) -> list[View]:
        return list(self.views.values() if isinstance(self.views, Mapping) else self.views)


def validate_camera(intrinsics: Intrinsics | None, camera_to_base: Pose | None) -> None:
    if intrinsics is None or camera_to_base is None:
        raise InputError("depth needs both intrinsics and camera_to_base.")
    matrix, pose = (
        finite_array("intrinsics", intrinsics, (3, 3)),
        finite_array("camera_to_base", camera_to_base, (4, 4)),
    )
    if matrix[0, 0] * matrix[1, 1] == 0 or np.abs(matrix[2] - (0, 0, 1)).max() > 1e-6 or matrix[1, 0] != 0:
        raise InputError(
            "intrinsics has to be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], with fx and fy not zero."
        )
    rotation = pose[:3, :3]
    skewed = np.abs(rotation @ rotation.T - np.eye(3)).max() > 1e-2 or np.linalg.det(rotation) < 0
    if skewed or np.abs(pose[3] - (0, 0, 0, 1)).max() > 1e-6:
        raise InputError(
            "camera_to_base is not a rotation and a translation with (0, 0, 0, 1) as its last row."
        )


def finite_array(name: str, value: object, shape: tuple[int | None, ...]) -> np.ndarray:
    array = _array(name, value, shape)
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN or infinity.")
    return array


def _array(name: str, value: object, shape: tuple[int | None, ...]) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} has to be an array of numbers.")
    if array.ndim != len(shape) or any(
        want not in (None, got) for want, got in zip(shape, array.shape, strict=True)
    ):
        wanted = ", ".join("any" if length is None else str(length) for length in shape)
        raise InputError(f"{name} has shape {array.shape}, not ({wanted}).")
    if not all(0 < length <= MAX_SIDE for length in array.shape):
        raise InputError(f"{name} has shape {array.shape}; each side has to be from 1 to {MAX_SIDE}.")
    return array
