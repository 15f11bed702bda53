import dataclasses
import json
import zlib

import numpy as np
import pytest
from etils import epath
from scipy import stats
from scipy.spatial.transform import Rotation

from pmvla_jax import InputError
from pmvla_jax.data.discovery import discover
from pmvla_jax.data.mixture import open_mixture
from pmvla_jax.formats.release import read_statistics, statistics_bytes
from pmvla_jax.geometry import pointmap
from pmvla_jax.inputs.images import resize
from pmvla_jax.inputs.processor import Processor
from pmvla_jax.training.recipe import load_recipe
from tests import synthetic
from tests.pipeline import datasets
from tests.support import DATA, PAIR, SUITE, close, copy_of, edit_json, within_a_float16_step


def libero(root=PAIR):
    return open_mixture(load_recipe("libero", {"data.root": str(root)}).data, horizon=8)


def test_samples_and_statistics_match_the_authors_loader(tiny):
    mixture, expected, rng = libero(), np.load(PAIR / "expected_samples.npz"), np.random.default_rng(0)
    statistics = mixture.statistics(by_weight=True, known={})
    ours, theirs = (
        json.loads(statistics_bytes(statistics)),
        json.loads((PAIR / "dataset_statistics.json").read_text()),
    )
    assert ours["franka"].keys() == theirs["franka"].keys()
    for part, entry in theirs["franka"].items():
        for name, values in entry.items() if isinstance(entry, dict) else [(None, entry)]:
            close(
                np.float64(ours["franka"][part][name] if name else ours["franka"][part]),
                np.float64(values),
                1e-5,
            )

    # The authors' own statistics, since they accumulate in float32.
    processor = Processor(
        dataclasses.replace(
            tiny.spec, statistics=read_statistics(epath.Path(PAIR / "dataset_statistics.json"))
        )
    )
    for index in rng.permutation(31):
        sample = mixture.sources[0].sample(
            int(expected["episode"][index]), int(expected["frame"][index]), rng
        )
        example, views = processor.example(sample), sample.load_views()
        assert sample.content.instruction == expected["lang"][index]
        assert example.control.mask.all()
        within_a_float16_step(example.control.state[None], expected["state"][index])
        within_a_float16_step(example.control.actions, expected["action"][index])
        points = np.array([canvas.points for canvas in example.canvases])
        within_a_float16_step(points[:, ::16, ::16], expected["pointmap_s16"][index])
        valid = np.array([view.depth > 0 for view in views])
        np.testing.assert_array_equal(valid[:, ::16, ::16], expected["valid_s16"][index])
        assert valid.sum(axis=(1, 2)).tolist() == expected["valid_count"][index].tolist()
        assert [zlib.crc32(np.rint(v.depth * 1e4).astype("<u2").tobytes()) for v in views] == expected[
            "depth_crc32"
        ][index].tolist()
        images = np.array([resize(view.image, (224, 224)) for view in views])
        close(images.reshape(2, 8, 28, 8, 28, 3).mean(axis=(2, 4)), expected["image_mean8"][index], 2)
        if index == expected["full_index"]:
            within_a_float16_step(points, expected["full_pointmap"])
            np.testing.assert_array_equal(valid, expected["full_valid"])
            close(images.astype(int), expected["full_image"], 2)


@pytest.mark.parametrize(("sampling", "shares"), [("episodes", [1, 1, 1]), ("frames", [12, 9, 10])])
def test_sampling_has_the_stated_distribution(sampling, shares):
    source, rng = libero().sources[0], np.random.default_rng(0)
    source = dataclasses.replace(source, config=dataclasses.replace(source.config, sampling=sampling))
    places = [source.draw(rng).load_views.args for _ in range(3000)]
    counts = [
        places.count((clip, frame)) for clip, length in enumerate((12, 9, 10)) for frame in range(length)
    ]
    expected = np.repeat(np.divide(shares, (12, 9, 10)), (12, 9, 10))
    assert stats.chisquare(counts, 3000 * expected / expected.sum()).pvalue > 0.01


def test_robocasa_takes_the_base_from_the_rgb_half(tmp_path):
    state, actions = datasets.write_robocasa(tmp_path)
    source = open_mixture(load_recipe("robocasa", {"data.root": str(tmp_path)}).data, horizon=16).sources[0]
    sample = source.sample(1, 4, np.random.default_rng(0))
    assert sample.content.instruction == "open the drawer"
    np.testing.assert_array_equal(sample.content.state, np.roll(state[9], 7))
    filler = actions[10] * ([1] * 10 + [0] * 4 + [1])
    np.testing.assert_array_equal(sample.content.actions, [*actions[9:], *[filler] * 14])
    for number, view in enumerate(sample.load_views()):
        close(view.image.mean(), 60 * number, 3)
        points, valid = pointmap(view.depth, view.intrinsics, view.camera_to_base)
        assert valid.mean() > 0.9
        assert synthetic.distance_to_surface(points).max() < 2e-4


@pytest.mark.parametrize(
    ("name", "accuracy"), [("lerobot_v30_video", 0.003), ("lerobot_v30_image", 0.001), ("lerobot_v21", None)]
)
def test_datasets_that_lerobot_wrote(name, accuracy, tmp_path):
    (store,) = discover(
        str(DATA / name), str(datasets.robot_path(tmp_path, synthetic.robot_file(depth=bool(accuracy))))
    )
    places = [store.find_frame(index) for index in np.random.default_rng(0).permutation(store.frames)]
    assert len(places) == (7 if "image" in name else 24)
    for clip, frame in places:
        episode, (state, action, truths) = store.episode(clip), synthetic.moment(clip, frame)
        assert episode.instructions[episode.tasks[frame]] == (synthetic.TASKS[clip],)
        turn = Rotation.from_euler("xyz", action[3:6]) * Rotation.from_quat(state[3:7]).inv()
        close(
            episode.actions[frame],
            np.r_[action[:3] - state[:3], turn.as_matrix()[:2].ravel(), action[6]],
            1e-5,
        )
        for view, (image, depth) in zip(store.views(clip, frame), truths.values(), strict=True):
            close(np.median(view.image), np.median(image), 3)
            if accuracy:
                points, valid = pointmap(view.depth, view.intrinsics, view.camera_to_base)
                np.testing.assert_array_equal(valid, depth > 0)
                assert synthetic.distance_to_surface(points).max() < accuracy
    assert episode.filler.tolist() == [0, 0, 0, 1, 0, 0, 0, 1, 0, 1]


def test_jitter_loads_the_right_frames(tmp_path):
    root = copy_of(PAIR, tmp_path)
    for table in root.glob("*/*/data/*/*.parquet"):
        datasets.edit_column(
            table, "timestamp", lambda times, _: np.add(times, 0.02 * np.cos(range(31)), out=times)
        )
    clean, jittered = libero().sources[0].store, libero(root).sources[0].store
    for place in map(clean.find_frame, range(31)):
        for ours, theirs in zip(jittered.views(*place), clean.views(*place), strict=True):
            np.testing.assert_array_equal(ours.image, theirs.image)
            np.testing.assert_array_equal(ours.depth, theirs.depth)


def test_halves_that_differ_are_refused(tmp_path):
    root = copy_of(PAIR, tmp_path)
    table = root / "libero_r6_pointmap" / SUITE / "meta/episodes/chunk-000/file-000.parquet"
    datasets.edit_column(table, "length", lambda lengths, _: lengths.put(1, 8))
    with pytest.raises(InputError, match=r"Episode 1 has 9 frames.* with 8"):
        libero(root)


def test_a_template_cannot_leave_the_dataset(tmp_path):
    root = copy_of(PAIR, tmp_path)
    edit_json(
        root / "libero_r6" / SUITE / "meta/info.json",
        lambda info: info.update(video_path="../../elsewhere.mp4"),
    )
    with pytest.raises(InputError, match="outside the dataset"):
        libero(root).sources[0].store.views(0, 0)


def test_a_mistyped_robot_file_is_named(tmp_path):
    robot = synthetic.robot_file()
    robot["cameras"]["front"]["intrinsic"] = robot["cameras"]["front"].pop("intrinsics")
    with pytest.raises(InputError, match=r"robot.yaml.*Did you mean 'cameras.front.intrinsics'"):
        discover(str(DATA / "lerobot_v30_video"), str(datasets.robot_path(tmp_path, robot)))
