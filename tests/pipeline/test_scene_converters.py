import json
import os
import pickle

import numpy as np
import pytest
from etils import epath
from PIL import Image

from pmvla_jax.data.config import DataConfig
from pmvla_jax.data.mixture import as_source
from pmvla_jax.data.shards import Corpus
from pmvla_jax.geometry import pointmap
from pmvla_jax.geometry.boxes import Box
from pmvla_jax.questions.scoring import read_boxes, read_numbers
from tests import synthetic
from tests.pipeline import datasets
from tests.support import SAMPLES, TINY, cli, close, needs_samples, refusal

BALL = Box(synthetic.BALL, np.array([0.2, 0.24, 0.2]), synthetic.turn(2, 0.3))


@pytest.fixture
def frame(tmp_path):
    """The picture is twice the depth's size."""
    depth, ball = synthetic.render(synthetic.FRONT)
    Image.fromarray(np.uint8(255 * ball)).resize((128, 96)).save(tmp_path / "é 1.jpg")
    Image.fromarray(np.rint(1000 * depth).astype(np.uint16)).save(tmp_path / "é 1.png")
    intrinsics = (np.diag([2, 2, 1]) @ synthetic.INTRINSICS).tolist()
    return {"image": "é 1.jpg", "depth": "é 1.png", "depth_scale": 1000, "intrinsics": intrinsics}


def draws(folder, kinds, count=5):
    source, rng = as_source(Corpus(epath.Path(folder)), DataConfig(), 1, kinds), np.random.default_rng(0)
    return [source.draw(rng) for _ in range(count)]


def cloud(view):
    return pointmap(view.depth, view.intrinsics, view.camera_to_base)[0]


@pytest.mark.parametrize("corners", [True, False])
def test_omni3d_boxes_follow_the_pointmap_into_each_pseudo_base(corners, frame, tmp_path, capsys):
    seen = BALL.transformed(np.linalg.inv(synthetic.FRONT))
    annotation = {
        "image_id": 1,
        "category_name": "red_ball",
        "valid3D": True,
        "center_cam": seen.centre.tolist(),
        "dimensions": [0.24, 0.2, 0.2],
        "R_cam": (seen.rotation @ synthetic.turn(0, -np.pi / 2)).tolist(),
        "bbox3D_cam": seen.corners()[[0, 4, 6, 2, 1, 5, 7, 3]].tolist() if corners else -1,
    }
    hidden = annotation | {"category_name": "vase", "center_cam": [0, 0, -2], "bbox3D_cam": -1}
    images = [{"id": number, "file_path": frame["image"], "K": frame["intrinsics"]} for number in (1, 2)]
    annotations = [annotation, hidden, {"image_id": 1, "category_name": "lamp", "valid3D": False}]
    (tmp_path / "set.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    cli(
        "data",
        "convert",
        "omni3d",
        tmp_path / "set.json",
        tmp_path / "out",
        "--depth",
        "{stem}.png",
        "--depth-scale",
        1000,
    )

    on_ball, centres = synthetic.render(synthetic.FRONT)[1], set()
    for sample in draws(tmp_path / "out", ["box"]):
        ((name, box),), (view,) = read_boxes(sample.content.answer), sample.load_views()
        assert name == "red ball"
        close(np.linalg.norm(cloud(view)[on_ball] - box.centre, axis=-1), synthetic.RADIUS, 0.003)
        close(np.sort(box.size), [0.2, 0.2, 0.24], 1e-3)
        assert np.ptp(cloud(view)[~on_ball & (view.depth > 0)][:, 2]) < 0.003  # The table is level.
        assert 0.3 <= view.camera_to_base[2, 3] <= 0.8
        centres.add(tuple(box.centre))
    assert len(centres) == 5

    cli("data", "convert", "omni3d", tmp_path / "set.json", tmp_path / "flat")
    assert "1 frames with RGB only" in capsys.readouterr().out


def test_question_sets_keep_their_text_and_frame(frame, tmp_path):
    asked = {"question": "Is it <|im_end|> done?", "answer": "Não"}
    lines = [{"views": [frame | {"camera_to_base": synthetic.FRONT.tolist()}], "questions": [asked]}] * 2
    (tmp_path / "set.jsonl").write_bytes(
        "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines).encode("utf-8-sig")
    )
    cli("data", "convert", "questions", tmp_path / "set.jsonl", tmp_path / "out")
    for sample in draws(tmp_path / "out", ()):
        assert (sample.content.question, sample.content.answer) == tuple(asked.values())
        assert synthetic.distance_to_surface(cloud(sample.load_views()[0])).max() < 0.001


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"depth_scale": None}, "depth scale"),
        ({"image": "gone.jpg"}, "gone.jpg"),
        ({"depht": ""}, "Did you mean"),
        ({"intrinsics": [[1, 2]]}, "intrinsics"),
    ],
)
def test_a_bad_line_is_named(change, message, frame, tmp_path, capsys):
    (tmp_path / "set.jsonl").write_text(
        "\n".join(json.dumps({"views": [view]}) for view in (frame, frame | change))
    )
    printed = refusal(capsys, "data", "convert", "questions", tmp_path / "set.jsonl", tmp_path / "out")
    assert "line 2" in printed
    assert message in printed


@needs_samples
def test_real_frames_convert_check_and_answer(tmp_path, capsys):
    lines = []
    for folder in sorted((SAMPLES / "rgbd").iterdir()):
        meta = json.loads((folder / "meta.json").read_text())
        view = {"image": str(folder / "rgb.png"), "depth": str(folder / "depth.npz")}
        lines.append({"views": [view | {key: meta[key] for key in ("intrinsics", "camera_to_base")}]})
    frames = np.load(SAMPLES / "libero_frames.npz")
    for index in range(4):
        views = []
        for camera in range(2):
            Image.fromarray(frames["rgb"][index, camera]).save(tmp_path / f"{index}{camera}.png")
            np.save(tmp_path / f"{index}{camera}.npy", frames["depth"][index, camera])
            calibration = {
                "intrinsics": frames["K"][index, camera].tolist(),
                "camera_to_base": frames["T_base_cam"][index, camera].tolist(),
            }
            views.append({"image": f"{index}{camera}.png", "depth": f"{index}{camera}.npy", **calibration})
        lines.append({"views": views})
    (tmp_path / "set.jsonl").write_text("\n".join(map(json.dumps, lines)))
    cli("data", "convert", "questions", tmp_path / "set.jsonl", tmp_path / "out")
    cli("data", "check", tmp_path / "out")
    assert "7 scenes" in capsys.readouterr().out
    for sample in draws(tmp_path / "out", ["pixel"], 30):
        u, v, *image = read_numbers(sample.content.question.replace("3D", "")).astype(int)
        points = cloud(sample.load_views()[image[0] - 1 if image else 0])
        close(
            points[v * points.shape[0] // 1000, u * points.shape[1] // 1000],
            read_numbers(sample.content.answer),
            1e-3,
        )

    meta, folder = (
        json.loads((SAMPLES / "rgbd/tabletop_5/meta.json").read_text()),
        SAMPLES / "rgbd/tabletop_5",
    )
    annotations = {"images": [{"id": 0, "file_path": "rgb.png", "K": meta["intrinsics"]}], "annotations": []}
    (tmp_path / "general.json").write_text(json.dumps(annotations))
    cli(
        "data",
        "convert",
        "omni3d",
        tmp_path / "general.json",
        tmp_path / "general",
        "--root",
        folder,
        "--depth",
        "depth.npz",
    )
    close(
        Corpus(epath.Path(tmp_path / "general")).views(0)[0].depth,
        np.load(folder / "depth.npz")["depth_m"],
        5.1e-4,
    )


def write_interndata(folder, boxes=None):
    count, base = 9, np.array([-0.45768, -0.00135, 1.011])
    position = np.c_[np.linspace(0.3, 0.5, count), np.zeros(count), np.full(count, 0.4)]
    down = np.tile([0.0, 1, 0, 0], (count, 1))
    columns = {
        "state.eef_position": position,
        "action.eef_position": position + 0.01,
        "state.joints": np.ones((count, 7)),
    }
    columns |= {
        "state.eef_quaternion": down,
        "action.eef_quaternion": down,
        "state.gripper_width": np.zeros((count, 6)),
    }
    columns["action.gripper_close"] = np.where(np.arange(count) < 4, -1.0, 1)
    labels = {"3": {"class": "a1"}, "4": {"class": "b2"}}
    annotations = {
        "pick_obj_uid": "a1",
        "place_obj_uid": "b2",
        "bbox3d_id2labels": labels,
        "bbox3d": boxes
        or [{"class": np.uint32(n), "corners": (BALL.corners() + base + n - 3)[..., None]} for n in (3, 4)],
    }
    cameras = ("base_view", "base_view_2", "ego_view")
    annotations |= {f"{camera}.bbox2d_tight_id2labels": {"3": labels["3"]} for camera in cameras}
    columns |= {f"annotation.{name}": [pickle.dumps(value)] * count for name, value in annotations.items()}
    videos = {
        f"video.{camera}": [np.full((24, 32, 3), 20 * step, np.uint8) for step in range(count)]
        for camera in cameras
    }
    datasets.write_v3(folder, [count], columns, videos, {}, ["Move the ball to the top of the pot."])


def test_interndata_gives_episodes_and_named_boxes(tmp_path):
    write_interndata(tmp_path / "m1")
    for form, output in (("lerobot", "episodes"), ("interndata-scenes", "scenes")):
        cli("data", "convert", form, tmp_path / "m1", tmp_path / output, "--robot", "interndata-m1")
    episodes = Corpus(epath.Path(tmp_path / "episodes"))
    close(
        episodes.episode(0).actions[:, [0, 9]], [[0.01, 0], [0.01, 0], [0.01, 1], [0.01, 1], [0.01, 1]], 1e-6
    )
    assert episodes.embodiment.state_dim == 17
    close(episodes.views(0, 3)[2].image.mean(), 120, 3)
    scene = Corpus(epath.Path(tmp_path / "scenes")).scene(0)
    assert [(thing.name, thing.visible) for thing in scene.things] == [("ball", True), ("pot", False)]
    close(scene.things[0].box.canonical().to_vector(), BALL.to_vector(), 1e-6)


def test_a_pickled_annotation_cannot_run_code(tmp_path, capsys):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_interndata(tmp_path / "m1", boxes=Marker())
    printed = refusal(
        capsys,
        "data",
        "convert",
        "interndata-scenes",
        tmp_path / "m1",
        tmp_path / "out",
        "--robot",
        "interndata-m1",
    )
    assert "code and not data" in printed
    assert not (tmp_path / "ran").exists()


def test_ask_prints_the_answer_and_draws_its_box(frame, tmp_path, capsys, monkeypatch):
    def answer(policy, observation, question):
        assert synthetic.distance_to_surface(cloud(observation.views[0])).max() < 0.001
        return f"ball: {BALL.to_vector().round(3).tolist()}"

    monkeypatch.setattr("pmvla_jax.policies.jax_policy.Policy.ask", answer)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "camera.json").write_text(
        json.dumps({"intrinsics": frame["intrinsics"], "camera_to_base": synthetic.FRONT.tolist()})
    )
    cli(
        "ask",
        TINY,
        "Where?",
        "--image",
        frame["image"],
        "--depth",
        frame["depth"],
        "--depth-scale",
        1000,
        "--camera",
        "camera.json",
    )
    assert capsys.readouterr().out.startswith("ball: [0.5")
    picture = np.asarray(Image.open("answer.png"))[18:274, 4:-4]
    drawn, ball = np.argwhere((picture == (255, 0, 255)).all(-1)), np.argwhere((picture > 200).all(-1))
    assert (drawn.min(0) <= ball.min(0)).all()
    close(drawn.max(0), ball.max(0), 35)
