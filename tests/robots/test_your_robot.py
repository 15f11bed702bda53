"""Follows `docs/your-robot.md`, with the tiny model under the pretrained one's name, and a few steps."""

import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
import yaml
from PIL import Image
from scipy.spatial.transform import Rotation

from pmvla_jax.geometry.lenses import Distortion
from tests import synthetic
from tests.pipeline.datasets import write_v3
from tests.support import PMVLA, ROOT, TINY, metrics, pmvla

LENS = Distortion((-0.2, 0.05, 0.001, -0.001, 0.0))
LENGTH = 6
SHORT = [
    "--config.steps=2",
    "--config.batch_size=2",
    "--config.data.workers=0",
    "--config.held_out_batches=1",
]
DRIVER = """
import json, numpy as np

class Arm:
    sent = []
    def read(self): return dict(np.load("frame.npz"))
    def send(self, command): self.sent.append({name: values.tolist() for name, values in command.items()})
    def done(self):
        json.dump(self.sent, open("sent.json", "w"))
        return len(self.sent) == 30
"""
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/your-robot.md").read_text(), re.DOTALL)
(ROBOT_FILE,), SHELL, (PROGRAM,) = ([t for k, t in BLOCKS if k == kind] for kind in ("yaml", "sh", "python"))


def frame(episode, step):
    _, hand = synthetic.hand(episode % 3, step)
    joints = 2 + 0.02 * np.sin(np.arange(6)[:, None] + episode + [step, step + 1]).T
    state = [*joints[0], *hand[:3, 3], *Rotation.from_matrix(hand[:3, :3]).as_quat(), step / LENGTH]
    entries = {"observation.state": np.float32(state), "action": np.float32([*joints[1], step > 3])}
    for name, pose in (("front", synthetic.FRONT), ("wrist", hand @ synthetic.MOUNT)):
        depth, ball = synthetic.render(pose, distortion=LENS)
        entries[f"observation.images.{name}"] = np.uint8(np.where(ball[..., None], (220, 30, 30), 120))
        entries[f"observation.depth.{name}"] = np.uint16(np.rint(1000 * depth))
    return entries | {"observation.images.side": np.full((32, 32, 3), 10 * step, np.uint8)}


def write_raw_files(folder, episodes=20):
    import cv2

    frames = [frame(episode, step) for episode in range(episodes) for step in range(LENGTH)]
    columns, videos = (
        {
            key: [entries[key] for entries in frames]
            for key, value in frames[0].items()
            if (value.ndim > 1) == kind
        }
        for kind in (False, True)
    )
    write_v3(folder / "recordings", [LENGTH] * episodes, columns, videos, {}, ("push the ball",))
    np.savez(folder / "frame.npz", **frames[0])
    (folder / "robot.yaml").write_text(ROBOT_FILE)
    (folder / "my_driver.py").write_text(DRIVER)

    # Calibrated at ten times the recorded size.
    matrix = np.diag([10, 10, 1]) @ synthetic.INTRINSICS - [[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]]
    size, calibration = {"image_width": 640, "image_height": 480}, folder / "calibration"
    calibration.mkdir()
    ros = {"camera_matrix": {"data": matrix.ravel().tolist()}, "distortion_model": "plumb_bob"}
    ros["distortion_coefficients"] = {"data": list(LENS.coefficients)}
    (calibration / "front.yaml").write_text(yaml.safe_dump(size | ros))
    transform = {
        "translation": dict(zip("xyz", synthetic.FRONT[:3, 3].tolist(), strict=True)),
        "rotation": dict(
            zip("xyzw", Rotation.from_matrix(synthetic.FRONT[:3, :3]).as_quat().tolist(), strict=True)
        ),
    }
    parameters = {"calibration_type": "eye_on_base", "tracking_base_frame": "camera_color_optical_frame"}
    (calibration / "front.calib").write_text(
        yaml.safe_dump({"parameters": parameters, "transform": transform})
    )
    storage = cv2.FileStorage(str(calibration / "wrist.yml"), cv2.FILE_STORAGE_WRITE)
    mount = {"R_cam2gripper": synthetic.MOUNT[:3, :3].copy(), "t_cam2gripper": synthetic.MOUNT[:3, 3:].copy()}
    for name, value in (size | mount | {"K": matrix, "D": np.array([LENS.coefficients])}).items():
        storage.write(name, value)
    storage.release()


@pytest.mark.slow
def test_the_page_leads_from_raw_files_to_a_moving_robot(tmp_path):
    write_raw_files(tmp_path)
    (tmp_path / "DAVIAN-Robotics").mkdir()
    (tmp_path / "DAVIAN-Robotics/PointmapVLA-Pretrained").symlink_to(TINY)

    *commands, serve = (shlex.split(line)[1:] for line in "".join(SHELL).splitlines())
    for command in commands:
        pmvla(*command, *SHORT * (command[0] == "train"), cwd=tmp_path)
    assert np.isfinite(metrics(tmp_path / "runs/mine", "held_out/flow_loss")).sum() == 1
    assert len(json.loads((tmp_path / "runs/open-loop/summary.json").read_text())["dimensions"]) == 7
    assert Image.open(tmp_path / "runs/open-loop/episode-0.png").width > 1000

    with subprocess.Popen([*PMVLA, *serve], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stderr if "listening on" in line)
            without_jax = "import sys; sys.modules['jax'] = None\n"
            subprocess.run([sys.executable, "-c", without_jax + PROGRAM], cwd=tmp_path, check=True)
        finally:
            server.terminate()
    joints = np.array([command["joints"] for command in json.loads((tmp_path / "sent.json").read_text())])
    assert joints.shape == (30, 6)
    assert 0 < np.abs(joints - frame(0, 0)["observation.state"][:6]).max() < 0.2
