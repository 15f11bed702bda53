"""Cameras: x right, y down, z forward, and pixel (u, v) centred at (u + 0.5, v + 0.5)."""

import functools

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from pmvla_jax.geometry.lenses import Distortion

Intrinsics = Float[np.ndarray, "3 3"]
Pose = Float[np.ndarray, "4 4"]


def intrinsics_matrix(fx: float, fy: float, cx: float, cy: float) -> Intrinsics:
    """A negative `fx` describes a mirrored image, as LIBERO's stored frames are."""
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], np.float64)


def intrinsics_from_fov(vertical_degrees: float, height: int, width: int) -> Intrinsics:
    focal = height / 2 / np.tan(np.radians(vertical_degrees) / 2)
    return intrinsics_matrix(focal, focal, width / 2, height / 2)


def scale_intrinsics(intrinsics: Intrinsics, size: tuple[int, ...], new_size: tuple[int, ...]) -> Intrinsics:
    """For the same view at another (height, width)."""
    return np.diag([new_size[1] / size[1], new_size[0] / size[0], 1]) @ intrinsics


def level_pose(up: Float[np.ndarray, "3"] | None = None) -> Pose:
    """From a camera to a frame at its place: x forward, y left, and z along `up` (in camera axes)."""
    z = np.array([0.0, -1, 0]) if up is None else up / np.linalg.norm(up)
    # The image's left stays level, also when the camera looks straight down.
    y = np.array([-1.0, 0, 0]) + z[0] * z
    y /= np.linalg.norm(y)
    return pose_matrix(np.stack([np.cross(y, z), y, z]), np.zeros(3))


def pose_matrix(rotation: Float[np.ndarray, "*b 3 3"], position: Float[np.ndarray, "*b 3"]) -> Pose:
    pose = np.zeros((*np.shape(rotation)[:-2], 4, 4))
    pose[..., :3, :3], pose[..., :3, 3], pose[..., 3, 3] = rotation, position, 1
    return pose


def invert_pose(pose: Float[np.ndarray, "*b 4 4"]) -> Float[np.ndarray, "*b 4 4"]:
    rotation = np.swapaxes(pose[..., :3, :3], -1, -2)
    return pose_matrix(rotation, -(rotation @ pose[..., :3, 3:])[..., 0])


def transform_points(pose: Pose, points: Float[np.ndarray, "*b 3"]) -> Float[np.ndarray, "*b 3"]:
    return points @ pose[:3, :3].T + pose[:3, 3]


def look_at(position: Float[np.ndarray, "3"], target: Float[np.ndarray, "3"]) -> Pose:
    """The pose of an upright camera in a frame whose z is up."""
    forward = (target - position) / np.linalg.norm(target - position)
    right = np.array([forward[1], -forward[0], 0]) / np.hypot(*forward[:2])
    return pose_matrix(np.stack([right, np.cross(forward, right), forward], axis=1), position)


def kept_pixels(source: int, target: int) -> Int[np.ndarray, "target"]:
    """Nearest-neighbour resizing along one axis. At a whole ratio n it keeps every n-th pixel from 0."""
    return np.arange(target) * source // target


def resize_nearest(
    grid: Shaped[np.ndarray, "H W ..."], size: tuple[int, int]
) -> Shaped[np.ndarray, "h w ..."]:
    if grid.shape[:2] == size:
        return grid
    return grid.take(kept_pixels(grid.shape[0], size[0]), 0).take(kept_pixels(grid.shape[1], size[1]), 1)


def pointmap(
    depth: Float[np.ndarray, "H W"],
    intrinsics: Intrinsics,
    camera_to_base: Pose,
    *,
    size: tuple[int, int] | None = None,
    distortion: Distortion | None = None,
) -> tuple[Float[np.ndarray, "h w 3"], Bool[np.ndarray, "h w"]]:
    """Each pixel's position in the base frame, and whether it has one.

    `depth` is in metres along the optical axis. Pixels whose depth is not a positive, finite number are
    invalid and get (0, 0, 0). With `size` (height, width), only the pixels of that grid are lifted.
    """
    planes, valid = coordinate_planes(depth, intrinsics, camera_to_base, size, distortion)
    return np.dstack(list(planes)), valid


def coordinate_planes(
    depth: Float[np.ndarray, "H W"],
    intrinsics: Intrinsics,
    camera_to_base: Pose,
    size: tuple[int, int] | None,
    distortion: Distortion | None,
) -> tuple[Float[np.ndarray, "3 h w"], Bool[np.ndarray, "h w"]]:
    """`pointmap` with x, y and z apart, so that the work on each stays in the cache."""
    depth, camera_to_base = np.asarray(depth), np.asarray(camera_to_base, np.float64)
    size = size or (depth.shape[0], depth.shape[1])
    (rows, columns), shape = _pixel_centres(depth.shape, size), depth.shape
    depth = resize_nearest(depth, size).astype(np.float32, order="C")
    valid = (depth > 0) & (depth < np.inf)
    if distortion:
        rows, columns = _undistorted_pixels(tuple(np.ravel(intrinsics).tolist()), distortion, shape, size)
        valid &= np.isfinite(rows)
    holes = np.flatnonzero(~valid)
    depth.ravel()[holes] = 0

    # A ray is linear in (u, v), so a coordinate takes three passes over the image and no matrix product.
    pixel_to_ray = camera_to_base[:3, :3] @ np.linalg.inv(np.asarray(intrinsics, np.float64))
    planes, origin = np.empty((3, *size), np.float32), camera_to_base[:3, 3].astype(np.float32)
    for plane, (per_column, per_row, constant), start in zip(planes, pixel_to_ray, origin, strict=True):
        np.add(np.float32(per_row * rows + constant), np.float32(per_column * columns), out=plane)
        plane *= depth
        plane += start
        plane.ravel()[holes] = 0
    return planes, valid


def _pixel_centres(
    shape: tuple[int, ...], size: tuple[int, int]
) -> tuple[Float[np.ndarray, "h 1"], Float[np.ndarray, "w"]]:
    return kept_pixels(shape[0], size[0])[:, None] + 0.5, kept_pixels(shape[1], size[1]) + 0.5


@functools.lru_cache(32)
def _undistorted_pixels(
    intrinsics: tuple[float, ...], distortion: Distortion, shape: tuple[int, ...], size: tuple[int, int]
) -> Float[np.ndarray, "2 h w"]:
    """The row and column at which a pinhole camera would see what each pixel shows."""
    matrix, (rows, columns) = np.reshape(intrinsics, (3, 3)), _pixel_centres(shape, size)
    pixels = np.stack(np.broadcast_arrays(columns, rows), axis=-1)
    rays = distortion.undo((pixels - matrix[:2, 2]) @ np.linalg.inv(matrix[:2, :2]).T)
    return np.moveaxis(rays @ matrix[:2, :2].T + matrix[:2, 2], -1, 0)[::-1].copy()


def project(
    points: Float[np.ndarray, "*b 3"],
    intrinsics: Intrinsics,
    camera_to_base: Pose,
    distortion: Distortion | None = None,
) -> tuple[Float[np.ndarray, "*b 2"], Float[np.ndarray, "*b"]]:
    """Image coordinates (u, v) of base-frame points, and their depth, which is negative behind the camera."""
    local = transform_points(invert_pose(camera_to_base), points)
    rays = local[..., :2] / np.where(local[..., 2:] == 0, 1e-12, local[..., 2:])
    rays = distortion.apply(rays) if distortion else rays
    return rays @ intrinsics[:2, :2].T + intrinsics[:2, 2], local[..., 2]
