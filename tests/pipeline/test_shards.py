import json
import os
import signal
import subprocess
import time

import numpy as np
import pytest
from etils import epath

from pmvla_jax import InputError, View
from pmvla_jax.data.discovery import discover
from pmvla_jax.data.shard_records import StoredView, decode_frame, encode_frame
from pmvla_jax.data.shards import Corpus
from pmvla_jax.formats.model_spec import ImageFormat
from pmvla_jax.inputs.images import to_canvas
from tests import synthetic
from tests.pipeline import datasets
from tests.support import DATA, PAIR, PMVLA, cli, copy_of, edit_json, refusal


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("scale", "top"), [(10_000, 2**16), (1000, 2**16), (256, 2**16), (1000, 300_000)])
def test_depth_is_lossless(scale, top):
    units = np.random.default_rng(0).integers(0, top, (9, 13))
    units[0, :2] = 0, top - 1
    view = View(np.zeros((4, 4, 3), np.uint8), units / scale, synthetic.INTRINSICS, synthetic.FRONT)
    (stored,) = decode_frame(encode_frame([StoredView(view, scale)]))
    np.testing.assert_array_equal(stored.depth, view.depth)
    np.testing.assert_array_equal(stored.camera_to_base, synthetic.FRONT)


@pytest.mark.parametrize("name", ["libero_pair", "lerobot_v30_image", "lerobot_v21"])
def test_a_corpus_holds_what_its_source_does(name, tmp_path, capsys):
    robot = (
        None
        if name == "libero_pair"
        else str(datasets.robot_path(tmp_path, synthetic.robot_file("v30" in name)))
    )
    cli(
        "data",
        "convert",
        "lerobot",
        DATA / name,
        tmp_path / "out",
        "--per-shard",
        2,
        *(["--robot", robot] if robot else []),
    )
    assert ("24 frames with RGB only" in capsys.readouterr().out) == (name == "lerobot_v21")
    (source,), corpus = discover(str(DATA / name), robot), Corpus(epath.Path(tmp_path / "out"))
    assert (corpus.embodiment, corpus.frames) == (source.embodiment, source.frames)
    for index in range(source.frames):
        clip, frame = corpus.find_frame(index)
        assert (clip, frame) == source.find_frame(index)
        np.testing.assert_array_equal(
            corpus.episode(clip).chunk(frame, 8)[0], source.episode(clip).chunk(frame, 8)[0]
        )
        for ours, theirs in zip(corpus.views(clip, frame), source.views(clip, frame), strict=True):
            assert np.abs(ours.image.astype(int) - theirs.image).mean() < 1.5
            np.testing.assert_array_equal(ours.depth, theirs.depth)


def test_pictures_resized_by_the_conversion_give_the_same_canvases(tmp_path, capsys):
    arguments = ["data", "convert", "lerobot", PAIR, tmp_path / "out"]
    assert "at most 8192" in refusal(capsys, *arguments, "--image-size", 224, 10_000)
    cli(*arguments, "--image-size", 192, 224)
    (source,), corpus = discover(str(PAIR)), Corpus(epath.Path(tmp_path / "out"))
    layout = ImageFormat((256, 256), via=(192, 224))
    for stored, original in zip(corpus.views(1, 3), source.views(1, 3), strict=True):
        assert stored.image.shape == (192, 224, 3)
        ours, theirs = to_canvas(stored, layout), to_canvas(original, layout)
        assert np.abs(ours.image.astype(int) - theirs.image).mean() < 1.5
        np.testing.assert_array_equal(ours.points, theirs.points)
    assert "image_size" in refusal(capsys, *arguments)


def test_a_conversion_that_recorded_no_image_size_resumes(tmp_path):
    cli("data", "convert", "lerobot", PAIR, tmp_path / "out")
    edit_json(tmp_path / "out" / "conversion.json", lambda identity: identity.pop("image_size"))
    (tmp_path / "out" / "corpus.json").unlink()
    cli("data", "convert", "lerobot", PAIR, tmp_path / "out")
    assert Corpus(epath.Path(tmp_path / "out")).frames == 31


def test_a_killed_job_of_two_resumes_to_the_same_shards(tmp_path):
    datasets.write_robocasa(tmp_path / "source", lengths=(25,) * 12)
    arguments = ["data", "convert", "lerobot", str(tmp_path / "source"), "--per-shard", "1"]
    cli(*arguments, tmp_path / "single", "--workers", 2)

    split = tmp_path / "split"
    array = {
        f"SLURM_ARRAY_TASK_{name}": value
        for name, value in (("ID", "1"), ("MIN", "1"), ("MAX", "2"), ("COUNT", "2"))
    }
    with subprocess.Popen([*PMVLA, *arguments, split], env=os.environ | array) as job:
        while job.poll() is None and not list(split.glob(".shard-000002*.partial")):
            time.sleep(0.001)
        job.send_signal(signal.SIGKILL)
    assert job.returncode == -signal.SIGKILL
    cli(*arguments, split, "--job", "1/2")
    with pytest.raises(InputError, match="not finished"):
        discover(str(split))
    cli(*arguments, split, "--job", "0/2")
    assert files(split) == files(tmp_path / "single")


def test_a_folder_is_never_mixed_or_overwritten(tmp_path, capsys):
    cli("data", "convert", "lerobot", PAIR, tmp_path / "out")
    assert "per_shard" in refusal(
        capsys, "data", "convert", "lerobot", PAIR, tmp_path / "out", "--per-shard", 1
    )
    assert "not empty" in refusal(capsys, "data", "convert", "lerobot", PAIR, tmp_path)


def test_a_damaged_episode_stops_the_conversion_unless_skipped(tmp_path, capsys):
    root = copy_of(PAIR, tmp_path)
    next(root.rglob("file-001.mkv")).write_bytes(b"")
    assert "camera wrist_image" in refusal(capsys, "data", "convert", "lerobot", root, tmp_path / "out")
    cli("data", "convert", "lerobot", root, tmp_path / "out", "--skip-damaged")
    assert "skipped: damaged" in capsys.readouterr().out


def test_opening_reads_no_shard_and_damage_is_named(tabletop, tmp_path):
    folder = copy_of(tabletop / "episodes", tmp_path)
    shard = folder / "shard-000000.array_record"
    content = bytearray(shard.read_bytes())
    shard.unlink()
    corpus = Corpus(epath.Path(folder))
    assert corpus.statistics.num_trajectories == corpus.clips == 24
    with pytest.raises(InputError, match="shard 0: it is missing"):
        corpus.views(0, 0)
    content[500] ^= 1
    shard.write_bytes(content)
    with pytest.raises(InputError, match="shard 0"):
        corpus.views(0, 0)
    edit_json(folder / "corpus.json", lambda manifest: manifest.update(format_version=2))
    with pytest.raises(InputError, match="newer"):
        Corpus(epath.Path(folder))


def test_view_writes_a_picture(tabletop, tmp_path):
    from PIL import Image

    cli("data", "view", tabletop, "--samples", 2, "--output", tmp_path / "samples.png")
    picture = np.asarray(Image.open(tmp_path / "samples.png"))
    assert picture.shape[1] > 4 * 320 + 2 * 256
    assert len(np.unique(picture[:, -256:].reshape(-1, 3), axis=0)) > 5
    assert json.loads((tabletop / "scenes/corpus.json").read_text())["kind"] == "scenes"


@pytest.mark.slow
def test_view_writes_a_rerun_recording(tabletop, tmp_path):
    cli("data", "view", tabletop, "--output", tmp_path / "samples.rrd")
    viewer = os.path.join(os.path.dirname(PMVLA[0]), "rerun")
    printed = subprocess.run(
        [viewer, "rrd", "print", tmp_path / "samples.rrd"], capture_output=True, text=True, check=True
    )
    assert "base/points" in printed.stdout
