import json
import unicodedata

import numpy as np
import pytest
import yaml
from scipy.spatial.transform import Rotation

from pmvla_jax import InputError, View
from pmvla_jax.data.shard_records import StoredView, decode_frame, encode_frame
from pmvla_jax.formats.robots import find_robot
from pmvla_jax.geometry.lenses import Distortion
from pmvla_jax.inputs.robot_frames import RobotInterface
from tests import synthetic
from tests.support import close

K, D = [600.0, 0, 319.5, 0, 610, 239.5, 0, 0, 1], [-0.25, 0.08, 0.001, -0.002, -0.01]
POSE = synthetic.FRONT
TURN, POSITION = Rotation.from_matrix(POSE[:3, :3]), POSE[:3, 3].tolist()
XYZW, INVERSE = TURN.as_quat().tolist(), np.linalg.inv(POSE)
LABELLED = {
    "translation": dict(zip("xyz", POSITION, strict=True)),
    "rotation": dict(zip("xyzw", XYZW, strict=True)),
}
BODY = Rotation.from_matrix(np.stack([POSE[:3, 2], -POSE[:3, 0], -POSE[:3, 1]], axis=1)).as_quat().tolist()

ROS_LENS = f"""image_width: 640
image_height: 480
camera_name: caméra
camera_matrix: {{rows: 3, cols: 3, data: {K}}}
distortion_model: plumb_bob
distortion_coefficients:
  rows: 1
  cols: 5
  data: {D}
projection_matrix: {{rows: 3, cols: 4, data: [500, 0, 319.5, 0, 0, 505, 239.5, 0, 0, 0, 1, 0]}}
"""
ROBOT = """name: bras_à_six_axes
cameras:
  front:
    video: image
    depth: depth
    depth_scale: 1000
    calibration: {SETTINGS}
state:
  joints: {column: état, entries: [0, 10], scale: 0.001}
action:
  joints: {column: action, entries: [0, 10]}
"""


def robot(folder, lens=ROS_LENS, pose=None, save=str.encode, **settings):
    files = {"lens": lens, "pose": pose or {"camera_to_base": POSE.tolist()}}
    for name, content in files.items():
        if isinstance(content, dict | str):
            content = content if isinstance(content, str) else yaml.safe_dump(content)
            files[name] = folder / f"{name}.{'xml' if content.startswith('<') else 'yaml'}"
            files[name].write_bytes(save(content))
        settings[name] = files[name].name
    (folder / "robot.yaml").write_bytes(save(ROBOT.replace("{SETTINGS}", json.dumps(settings))))
    return find_robot(str(folder / "robot.yaml"))


def handeye(frame, kind="eye_on_base"):
    return {"parameters": {"calibration_type": kind, "tracking_base_frame": frame}, "transform": LABELLED}


@pytest.mark.parametrize(
    "lens",
    [
        ROS_LENS,
        yaml.safe_dump({"height": 480, "width": 640, "distortion_model": "plumb_bob", "d": D, "k": K})
        + "---\n",
        json.dumps({"width": 640, "height": 480, "mtx": np.reshape(K, (3, 3)).tolist(), "dist": [D]}),
        "%YAML:1.0\n---\nimage_width: 640\nimage_height: 480\n"
        "cameraMatrix: !!opencv-matrix\n   rows: 3\n   cols: 3\n   dt: d\n"
        "   data: [ 6.e+02, 0., 3.195e+02, 0., 610.,\n       239.5, 0., 0., 1. ]\n"
        f"distCoeffs: !!opencv-matrix\n   data: {D}\n",
    ],
)
def test_lenses_read_alike_and_move_to_our_pixel_centres(lens, tmp_path):
    camera = robot(tmp_path, lens).cameras["front"]
    assert (camera.intrinsics, camera.image_size) == ((600, 610, 320, 240), (640, 480))
    assert (camera.distortion, camera.fisheye) == (tuple(D), False)


def test_rectified_pictures_take_the_projection_matrix(tmp_path):
    camera = robot(tmp_path, model="rectified").cameras["front"]
    assert (camera.intrinsics, camera.distortion) == ((500, 505, 320, 240), None)


@pytest.mark.parametrize(
    ("pose", "settings"),
    [
        ({"camera_to_base": POSE.tolist()}, {}),
        ({"base_to_camera": INVERSE.tolist()}, {}),
        ({"T_base_cam": POSE.tolist()}, {"direction": "from_camera"}),
        (
            {"R_cam2base": POSE[:3, :3].tolist(), "t_cam2base": (1000 * POSE[:3, 3:]).tolist()},
            {"units_a_metre": 1000},
        ),
        (
            {"rvec": TURN.inv().as_rotvec().tolist(), "tvec": INVERSE[:3, 3].tolist()},
            {"direction": "to_camera"},
        ),
        (
            {"position": POSITION, "quaternion": np.roll(XYZW, 1).tolist()},
            {"direction": "from_camera", "rotation": "quaternion_wxyz"},
        ),
        (handeye("camera_color_optical_frame"), {}),
        (
            {
                "parameters": {"eye_on_hand": False, "tracking_base_frame": "camera_link"},
                "transformation": dict(
                    zip(["x", "y", "z", "qx", "qy", "qz", "qw"], POSITION + BODY, strict=True)
                ),
            },
            {"axes": "body"},
        ),
        ({"header": {"frame_id": "base_link"}, "child_frame_id": "rgb_optical", "transform": LABELLED}, {}),
        (
            f'<launch><node pkg="tf2_ros" type="static_transform_publisher" name="camera"\n'
            f' args="{" ".join(map(str, POSITION + XYZW))} base camera_optical_frame"/></launch>',
            {},
        ),
    ],
)
def test_poses_read_alike(pose, settings, tmp_path):
    close(robot(tmp_path, pose=pose, **settings).cameras["front"].pose, POSE, 1e-9)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"pose": {"T_base_cam": POSE.tolist()}}, "which way T_base_cam goes. Set direction"),
        ({"pose": {"rvec": [0, 0, 1], "tvec": [0, 0, 1]}}, "which way rvec goes"),
        ({"pose": {"translation": POSITION, "rotation": XYZW}}, "order the quaternion rotation is"),
        ({"pose": {"translation": POSITION, "rotation": [0, 0, 1]}}, "angles or an axis"),
        ({"pose": handeye("camera_link")}, "'camera_link' may have either kind of axes"),
        ({"pose": handeye("optical", "eye_in_hand")}, "on the hand"),
        ({"pose": {"camera_to_base": POSE.T.tolist()}}, "last row"),
        ({"pose": {"camera_to_base": (POSE * [1, 1, -1, 1]).tolist()}}, "does not hold a rotation"),
        ({"pose": {"R_cam2base": np.eye(3).tolist(), "t_cam2base": [900, 0, 500]}}, "units_a_metre"),
        ({"lens": {"width": 640, "height": 480, "K": K, "D": D[:4]}}, "standard or fisheye"),
        ({"lens": {"K": K, "D": D}}, "image_size"),
        ({"lens": {"width": 640, "height": 480, "K": K}}, "no distortion_coefficients"),
        ({"lens": ROS_LENS.replace("-0.25", "-0,25")}, "6 numbers"),
        ({"lens": ROS_LENS.replace("-0.25", ".nan")}, "distortion_coefficients.*nan"),
        ({"lens": ROS_LENS + "image_width: 320"}, "line 11 gives 'image_width' a second time"),
        ({"lens": "K: !!python/object/apply:os.getcwd []"}, "constructor"),
        ({"lens": "#" * (2 << 20)}, "larger than the limit"),
        ({"save": lambda text: text.encode("cp1252")}, "Save the file as UTF-8"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused_by_name(arguments, cause, tmp_path):
    with pytest.raises(InputError, match=f"(?s)robot.yaml.*{cause}"):
        robot(tmp_path, **arguments)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace(": ", ":\N{NO-BREAK SPACE}").encode(),
        lambda text: unicodedata.normalize("NFD", text).encode(),
        lambda text: text.replace("1000", "1e3").replace("0.001", "1E-3").replace("10]", "010]").encode(),
        lambda text: text.replace("1000", "'1000.'").replace("0.08", "+.08").replace("640", "640.0").encode(),
    ],
)
def test_files_read_the_same_however_they_were_saved(save, tmp_path):
    assert robot(tmp_path, save=save) == robot(tmp_path)


@pytest.mark.parametrize("lens", [Distortion(tuple(D)), Distortion((0.05, -0.01, 0.002, 0.0), fisheye=True)])
def test_a_distorted_view_lifts_onto_the_true_surface_also_from_a_shard(lens):
    depth, _ = synthetic.render(POSE, distortion=lens)
    image = np.zeros((*depth.shape, 3), np.uint8)
    view = View(
        image, depth, synthetic.INTRINSICS, POSE, distortion=np.array(lens.coefficients), fisheye=lens.fisheye
    )
    points, valid = decode_frame(encode_frame([StoredView(view)]))[0].pointmap()
    assert synthetic.distance_to_surface(points[valid]).max() < 1e-4
    close(view.project(points)[0][valid], np.indices(depth.shape)[::-1].transpose(1, 2, 0)[valid] + 0.5, 1e-3)
    assert (
        synthetic.distance_to_surface(View(image, depth, synthetic.INTRINSICS, POSE).pointmap()[0]).max()
        > 0.01
    )


def test_pixels_beyond_what_a_lens_describes_have_no_point():
    lens = np.array([[20.0, 0, 32], [0, 20, 24], [0, 0, 1]])
    view = View(
        np.zeros((48, 64, 3), np.uint8), np.ones((48, 64)), lens, POSE, distortion=np.array([-0.3, 0, 0, 0])
    )
    points, valid = view.pointmap()
    # r (1 - 0.3 r^2) is at most 0.70.
    radius = np.hypot(*(np.indices(valid.shape) + 0.5 - np.reshape([24, 32], (2, 1, 1)))) / 20
    assert valid[radius < 0.69].all()
    assert not valid[radius > 0.71].any()
    assert not points[~valid].any()


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["yml", "xml", "json", "npz"])
@pytest.mark.parametrize("count", [4, 5, 8, 14])
def test_opencvs_own_files_and_projections(suffix, count, tmp_path):
    import cv2

    matrix, path = np.reshape(K, (3, 3)), tmp_path / f"opencv.{suffix}"
    coefficients = np.array([[*D, 0.02, 0.01, -0.005, 0.001, -0.002, 0.003, 0.001, 0, 0][:count]])
    rvec, tvec = cv2.Rodrigues(INVERSE[:3, :3])[0], INVERSE[:3, 3:].copy()
    entries = {"image_width": 640, "image_height": 480, "fisheye_model": int(count == 4)}
    entries |= {"camera_matrix": matrix, "distortion_coefficients": coefficients, "rvec": rvec, "tvec": tvec}
    if suffix == "npz":
        np.savez(path, **entries)
    else:
        storage = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
        for name, value in entries.items():
            storage.write(name, value)
        storage.release()

    robot(tmp_path, path, path, direction="to_camera")
    frame = {
        "image": np.zeros((48, 64, 3), np.uint8),
        "depth": np.full((120, 160), 900),
        "état": np.zeros(10),
    }
    points, valid = RobotInterface(tmp_path / "robot.yaml").observation(frame, "").views["front"].pointmap()
    project = cv2.fisheye.projectPoints if count == 4 else cv2.projectPoints
    pixels = project(points[valid].astype(float)[:, None], rvec, tvec, matrix, coefficients)[0][:, 0]
    assert valid.mean() > 0.9
    close(pixels, 4 * np.indices(valid.shape)[::-1].transpose(1, 2, 0)[valid] + 1.5, 1e-3)
