import re

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests import synthetic
from tests.pipeline import datasets
from tests.support import DATA, PAIR, SUITE, cli, copy_of, refusal

RGB, DEPTH, TABLE = f"libero_r6/{SUITE}", f"libero_r6_pointmap/{SUITE}", "data/chunk-000/file-000.parquet"


def short_video(root):
    path = root / RGB / "videos/observation.images.wrist_image/chunk-000/file-000.mp4"
    datasets.write_video(path, datasets.read_video(path, "rgb24")[:-2], 20)


def cut_file(root):
    path = root / DEPTH / "videos/depth.agentview/chunk-000/file-000.mkv"
    path.write_bytes(path.read_bytes()[:-4000])


def scrambled_video(root):
    path = root / RGB / "videos/observation.images.image/chunk-000/file-000.mp4"
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 5000] = bytes(5000)
    path.write_bytes(content)


def depth_in_millimetres(root):
    path = root / DEPTH / "videos/depth.agentview/chunk-000/file-000.mkv"
    datasets.write_video(path, [frame // 10 for frame in datasets.read_video(path, "gray16le")], 20)


def editing(half, column, change):
    def edit(values, episodes):
        values[episodes == 1] = change(values[episodes == 1])

    return lambda root: datasets.edit_column(root / half / TABLE, column, edit)


def inverted(poses):
    turn = Rotation.from_quat(poses[:, 3:], scalar_first=True).inv()
    return np.c_[-turn.apply(poses[:, :3]), turn.as_quat(scalar_first=True)]


FAULTS = [
    (short_video, "episode 2, camera wrist_image, frame 8.*short or damaged"),
    (cut_file, "episode 2, camera primary_image.*depth.agentview"),
    (scrambled_video, "episode 1, camera primary_image"),
    (depth_in_millimetres, "episode 0, camera primary_image: .*depth unit"),
    (editing(DEPTH, "camera.agentview.extrinsics", inverted), "episode 1, camera primary_image: .*inverted"),
    (editing(DEPTH, "camera.wrist.extrinsics", inverted), "episode 1, camera wrist_image: .*inverted"),
    (editing(DEPTH, "camera.wrist.extrinsics", np.zeros_like), "episode 1, camera wrist_image.*missing"),
    (
        editing(DEPTH, "camera.wrist.extrinsics", lambda poses: poses * np.nan),
        "episode 1, camera wrist_image.*missing",
    ),
    (
        editing(DEPTH, "camera.wrist.extrinsics", lambda poses: poses + 0.12 * np.eye(7)[2]),
        "episode 1, camera primary_image and wrist_image: .*disagree",
    ),
    (
        editing(RGB, "action", lambda rows: rows + 900 * (np.arange(9)[:, None] == 4) * np.eye(10)[1]),
        r"episode 1: action end_effector_position\[1\] is out of range",
    ),
    (editing(RGB, "action", lambda rows: rows * np.nan), "episode 1: column 'action' holds NaN"),
    (
        lambda root: datasets.edit_column(
            root / RGB / TABLE, "action", lambda rows, _: rows[:, 2].fill(0.25)
        ),
        r"action end_effector_position\[2\] is nearly constant",
    ),
]


@pytest.mark.parametrize(("plant", "message"), FAULTS, ids=range(len(FAULTS)))
def test_each_planted_fault_is_named(plant, message, tmp_path, capsys):
    root = copy_of(PAIR, tmp_path)
    plant(root)
    printed = refusal(capsys, "data", "check", root)
    assert re.search(message, printed), printed
    if message.startswith("episode 1"):
        assert "episode 0" not in printed


def test_clean_sets_have_no_faults(tabletop, tmp_path, capsys):
    datasets.write_robocasa(tmp_path / "robocasa")
    robot = ["--robot", datasets.robot_path(tmp_path)]
    for arguments in (
        [PAIR],
        [PAIR / RGB],
        [tabletop, "--workers", 2],
        [tmp_path / "robocasa"],
        [DATA / "lerobot_v30_video", *robot],
        [DATA / "lerobot_v21"],
    ):
        cli("data", "check", *arguments)
        assert capsys.readouterr().out.endswith("No faults.\n")


def test_a_lone_cameras_unit_and_direction_are_checked(tmp_path, capsys):
    for change, message in (
        ({"depth_scale": 1}, "depth unit"),
        ({"pose": np.linalg.inv(synthetic.FRONT).tolist()}, "inverted"),
    ):
        robot = synthetic.robot_file()
        robot["cameras"] = {"front": robot["cameras"]["front"] | change}
        printed = refusal(
            capsys,
            "data",
            "check",
            DATA / "lerobot_v30_image",
            "--robot",
            datasets.robot_path(tmp_path, robot),
        )
        assert re.search(f"episode 0, camera front: .*{message}", printed), printed
