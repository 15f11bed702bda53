import json

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pmvla_jax.geometry import boxes, cameras, pointmap, rotations
from tests.support import SAMPLES, close, needs_samples, within_a_float16_step


@pytest.mark.parametrize("case", range(5))
def test_pointmaps_match_the_authors(case, golden):
    depth, intrinsics = (
        golden["pm_depth"][case] / 10_000,
        cameras.intrinsics_matrix(*golden["pm_intrinsics"][case]),
    )
    position, wxyz = np.split(golden["pm_extrinsics"][case], [3])
    to_world = cameras.pose_matrix(rotations.quaternion_to_matrix(np.roll(wxyz, -1)), position)
    base = cameras.pose_matrix(
        rotations.quaternion_to_matrix(golden["pm_base_quat_xyzw"][case]), golden["pm_base_position"][case]
    )
    to_base = cameras.invert_pose(base) @ to_world
    for frame, pose in (("camera", np.eye(4)), ("world", to_world), ("base", to_base)):
        points, valid = pointmap(depth, intrinsics, pose)
        close(points, golden[f"pm_{frame}"][case], 1e-5)
        np.testing.assert_array_equal(valid, golden["pm_valid"][case])
    for height, width in ((24, 32), (12, 16), (8, 8)):
        points, valid = pointmap(depth, intrinsics, to_base, size=(height, width))
        within_a_float16_step(points, golden[f"pm_packed_{height}x{width}"][case])
        np.testing.assert_array_equal(valid, golden[f"pm_packed_valid_{height}x{width}"][case])


def test_holes_stay_invalid():
    depth = np.array([[1.0, 0, -1], [np.nan, np.inf, 2]])
    points, valid = pointmap(depth, np.eye(3), cameras.pose_matrix(np.eye(3), np.ones(3)))
    assert valid.tolist() == [[True, False, False], [False, False, True]]
    assert not points[~valid].any()
    assert points.flags.c_contiguous  # Some writers take an array's buffer as it lies.
    assert np.isnan(depth[1, 0])


@pytest.mark.parametrize("seed", range(5))
def test_points_project_back_to_their_pixel_centres(seed):
    rng = np.random.default_rng(seed)
    pose = cameras.pose_matrix(Rotation.random(rng=rng).as_matrix(), rng.normal(size=3))
    intrinsics, depth = (
        cameras.intrinsics_matrix(rng.choice([-40, 40]), 45, 9, 7),
        rng.uniform(0.5, 3, (12, 20)),
    )
    pixels, distance = cameras.project(pointmap(depth, intrinsics, pose)[0], intrinsics, pose)
    close(pixels, np.indices(depth.shape)[::-1].transpose(1, 2, 0) + 0.5, 1e-4)
    close(distance, depth, 1e-5)


@needs_samples
def test_real_libero_objects_lie_at_their_true_positions():
    frames, distances = np.load(SAMPLES / "libero_frames.npz"), []
    for index in range(4):
        points, _ = pointmap(frames["depth"][index, 0], frames["K"][index, 0], frames["T_base_cam"][index, 0])
        for number, origin in enumerate(frames["object_pos_base"][index]):
            if (mask := frames["object_mask"][index, 0] == number).sum() > 30:
                distances.append(np.linalg.norm(points[mask].mean(axis=0) - origin))
    assert len(distances) > 15
    assert np.median(distances) < 0.03


@needs_samples
@pytest.mark.parametrize("name", ["droid_0", "droid_3"])
def test_real_droid_probes(name):
    meta = json.loads((SAMPLES / "rgbd" / name / "meta.json").read_text())
    depth = np.load(SAMPLES / "rgbd" / name / "depth.npz")["depth_m"]
    points, _ = pointmap(depth, meta["intrinsics"], meta["camera_to_base"])
    for probe in meta["probes"]:
        close(points[probe["v"], probe["u"]], probe["base_xyz"], 1e-4)


def test_rotations_match_the_authors(golden):
    close(
        rotations.quaternion_to_r6(golden["rot_quat_xyzw"]),
        golden["rot_quat_r6"],
        tolerance(golden["rot_quat_r6"]),
    )
    matrices = rotations.r6_to_matrix(golden["rot_r6"])
    close(matrices, golden["rot_matrix"], tolerance(golden["rot_matrix"]))
    vectors = rotations.matrix_to_rotation_vector(matrices)
    close(vectors, golden["rot_axis_angle"], tolerance(golden["rot_axis_angle"]))
    close(np.clip(vectors / 0.5, -1, 1), golden["rot_action"], tolerance(golden["rot_action"]))


def tolerance(array):
    return 1e-9 if array.dtype == np.float64 else 1e-5


def test_the_published_box():
    vector = [0.363, -0.011, 0.281, 0.045, 0.103, 0.065, -0.941, -0.054, 0.041]
    box = boxes.Box.from_vector(vector)
    close(box.corners()[[7, 0]], [[0.3977, -0.0515, 0.2440], [0.3283, 0.0295, 0.3180]], 1e-4)
    close(box.to_vector(), vector, 1e-12)


@pytest.mark.parametrize("pitch", [0.5, -0.5])
def test_an_upright_box_keeps_its_corners(pitch):
    box = boxes.Box.from_vector([0, 0, 0, 1, 2, 3, 0.3, pitch, -0.15])
    close(boxes.Box.from_vector(box.to_vector()).corners(), box.corners(), 1e-9)


@pytest.mark.parametrize("seed", range(6))
def test_iou_matches_counting_points(seed):
    rng = np.random.default_rng(seed)
    a, b = (
        boxes.Box(rng.normal(0, 0.2, 3), rng.uniform(0.5, 1.2, 3), Rotation.random(rng=rng).as_matrix())
        for _ in "ab"
    )
    points = rng.uniform(-1.5, 1.5, (400_000, 3))
    close(
        boxes.iou(a, b),
        (a.contains(points) & b.contains(points)).sum() / (a.contains(points) | b.contains(points)).sum(),
        0.015,
    )
    close(boxes.iou(a, a), 1, 1e-9)


def test_boxes_apart():
    a, b = (boxes.Box.from_vector([x, 0, 0, 1, 1, 1, 0, 0, yaw]) for x, yaw in ((0, 0), (2, 0.25)))
    assert boxes.iou(a, b) == 0
    close(boxes.gap(a, b), 1.5 - np.sqrt(0.5), 1e-9)
    close(boxes.gap(a, a), 0, 1e-9)
