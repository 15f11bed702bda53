"""RLDS that TFDS wrote, from synthetic episodes and from real DROID ones."""

import io
import json

import numpy as np
import pytest
from etils import epath
from PIL import Image
from scipy.spatial.transform import Rotation

from pmvla_jax.data.conversion.droid import active_steps
from pmvla_jax.data.shards import Corpus
from pmvla_jax.geometry import pointmap
from tests import synthetic
from tests.support import SAMPLES, cli, close, needs_samples, refusal

CAMERAS = {
    "exterior_1": "exterior_image_1_left",
    "exterior_2": "exterior_image_2_left",
    "wrist": "wrist_image_left",
}
WIDTHS = {"cartesian_position": 6, "joint_position": 7, "gripper_position": 1}
LENGTH = 30


def test_the_idle_filter():
    moving = np.repeat([1, 0, 1, 0, 1, 0, 1], [20, 7, 15, 9, 10, 6, 8])
    velocity = np.cumsum(moving)[:, None] * np.ones(7)
    assert active_steps(velocity).tolist() == [*range(10), *range(51, 65)]
    assert active_steps(np.zeros((40, 7))).tolist() == []


def write_rlds(folder, episodes):
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # Or it looks the dataset up in Google's bucket.
    vectors = {name: tfds.features.Tensor(shape=(width,), dtype=np.float64) for name, width in WIDTHS.items()}
    steps = {
        "is_first": np.bool_,
        **{f"language_instruction{suffix}": tfds.features.Text() for suffix in ("", "_2", "_3")},
        "observation": vectors
        | {key: tfds.features.Image(encoding_format="jpeg") for key in CAMERAS.values()},
        "action_dict": vectors | {"joint_velocity": vectors["joint_position"]},
    }
    features = {
        "steps": tfds.features.Dataset(steps),
        "episode_metadata": {"file_path": tfds.features.Text()},
    }
    builder = tfds.dataset_builders.store_as_tfds_dataset(
        "droid",
        "1.0.1",
        tfds.features.FeaturesDict(features),
        {"train": enumerate(episodes)},
        data_dir=folder,
        disable_shuffling=True,
    )
    return builder.data_dir


def episode(name, instruction, columns, picture):
    def step(index):
        texts = {
            "language_instruction": instruction,
            "language_instruction_2": instruction.upper(),
            "language_instruction_3": "",
        }
        observation = {key: columns[f"state_{key}"][index] for key in WIDTHS}
        observation |= {key: picture(camera, index) for camera, key in CAMERAS.items()}
        actions = {key: columns[f"action_{key}"][index] for key in (*WIDTHS, "joint_velocity")}
        return {"is_first": index == 0, "observation": observation, "action_dict": actions, **texts}

    steps = [step(index) for index in range(len(columns["action_joint_velocity"]))]
    return {"steps": steps, "episode_metadata": {"file_path": f"/nfs/r2d2-data-full/{name}/trajectory.h5"}}


def vector(pose):
    return [*pose[:3, 3], *Rotation.from_matrix(pose[:3, :3]).as_euler("xyz")]


@pytest.mark.slow
def test_episodes_join_their_calibration_and_depth(tmp_path, capsys):
    import h5py

    rng, flange = np.random.default_rng(0), [synthetic.hand(0, step)[1] for step in range(LENGTH + 1)]
    columns = {
        f"{part}_{key}": rng.random((LENGTH, width))
        for part in ("state", "action")
        for key, width in WIDTHS.items()
    }
    columns |= {
        "state_cartesian_position": np.array([*map(vector, flange[:-1])]),
        "action_joint_velocity": rng.random((LENGTH, 7)),
    }
    columns["action_cartesian_position"] = np.array([*map(vector, flange[1:])])
    names = ["lab/success/day/one", "lab/success/day/two", "lab/failure/day/three"]
    rlds = write_rlds(
        tmp_path,
        [
            episode(n, "push it", columns, lambda _, step: np.full((48, 64, 3), 8 * step, np.uint8))
            for n in names
        ],
    )

    side = synthetic.pose(synthetic.turn(2, 0.4), [0.1, -0.1, 0]) @ synthetic.FRONT
    fx, fy, cx, cy = 10 * np.array(synthetic.LENS)
    lens = {"cameraMatrix": [fx, cx - 0.5, fy, cy - 0.5], "width": 640, "height": 480}
    documents = {
        "episode_id_to_path": {"id": names[0]},
        "camera_serials": {
            "id": {"ext1_cam_serial": "11", "ext2_cam_serial": "22", "wrist_cam_serial": "33"}
        },
        "intrinsics": {"id": dict.fromkeys(("11", "22", "33"), lens)},
        "cam2base_extrinsics": {"id": {"11": vector(synthetic.FRONT), "source": "GT"}},
        "id_cameras": {"22": {"optimized_extrinsics": np.linalg.inv(side).tolist()}},
        "metadata_id": {"wrist_cam_extrinsics": vector(flange[0] @ synthetic.MOUNT)},
    }
    for name, document in documents.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(document))
    poses = {
        "11+ext": [synthetic.FRONT] * LENGTH,
        "22+ext": [side] * LENGTH,
        "33+wrist": [pose @ synthetic.MOUNT for pose in flange],
    }
    with h5py.File(tmp_path / "id_depth.h5", "w") as file:
        for group, cameras in poses.items():
            file[f"{group}/depth"] = np.rint(
                [1000 * synthetic.render(camera)[0] for camera in cameras]
            ).astype(np.uint16)

    folders = [
        part for flag in ("calibration", "depth", "optimised", "metadata") for part in (f"--{flag}", tmp_path)
    ]
    cli("data", "convert", "droid", rlds, tmp_path / "out", *folders)
    assert capsys.readouterr().out.endswith(
        "2 episodes, 40 frames, 1 shards\n  20 frames with RGB only\n  1 skipped: failed\n"
    )
    corpus = Corpus(epath.Path(tmp_path / "out"))
    assert corpus.episode(0).instructions == [["push it", "PUSH IT"]]
    close(
        corpus.episode(0).actions[:, :9],
        [[0.01, -0.01, -0.01, *synthetic.turn(2, 0.06)[:2].ravel()]] * LENGTH,
        1e-5,
    )
    for view in corpus.views(0, 13):
        close(view.image.mean(), 8 * 13, 1)
        assert (
            synthetic.distance_to_surface(pointmap(view.depth, view.intrinsics, view.camera_to_base)[0]).max()
            < 0.001
        )

    (record,) = epath.Path(rlds).glob("*.tfrecord*")
    record.write_bytes(record.read_bytes()[:-50])
    assert record.name in refusal(capsys, "data", "convert", "droid", rlds, tmp_path / "cut")


@pytest.mark.slow
@needs_samples
def test_real_episodes(tmp_path, capsys):
    episodes, folders = [], sorted((SAMPLES / "droid_episodes").iterdir())
    for folder in folders:
        meta, columns = json.loads((folder / "meta.json").read_text()), dict(np.load(folder / "steps.npz"))

        def picture(camera, step, folder=folder):
            return io.BytesIO((folder / "frames" / f"{step // 15 * 15:04d}_{camera}.jpg").read_bytes())

        name = f"lab/{'success' if meta['success'] else 'failure'}/day/{folder.name}"
        episodes.append(
            episode(name, meta["instruction"] or "", {k: np.float64(v) for k, v in columns.items()}, picture)
        )
    cli("data", "convert", "droid", write_rlds(tmp_path, episodes), tmp_path / "out")
    assert "1 skipped: failed\n  1 skipped: no instruction" in capsys.readouterr().out
    cli("data", "check", tmp_path / "out")

    corpus, columns = Corpus(epath.Path(tmp_path / "out")), np.load(folders[1] / "steps.npz")
    kept = corpus.episode(0)
    assert 100 < len(kept.steps) < len(kept.actions) == len(columns["action_gripper_position"])
    assert kept.actions[:, [3, 7]].min() > 0.95  # The Euler angles wrap, and the relative turns stay small.
    close(kept.state[:, :3] + kept.actions[:, :3], columns["action_cartesian_position"][:, :3], 1e-6)
    original = Image.open(folders[1] / "frames" / f"{kept.steps[40] // 15 * 15:04d}_wrist.jpg")
    np.testing.assert_array_equal(corpus.views(0, 40)[2].image, original)
