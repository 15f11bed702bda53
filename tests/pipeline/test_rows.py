import dataclasses
import types

import numpy as np
import pytest

from pmvla_jax import InputError
from pmvla_jax.data.config import DataConfig
from pmvla_jax.data.loader import load_batches
from pmvla_jax.data.mixture import Mixture, open_mixture
from pmvla_jax.data.packing import pack
from pmvla_jax.data.rows import WINDOW, Rows, measure_budgets
from pmvla_jax.inputs.batch import Target
from pmvla_jax.inputs.processor import Demonstration
from pmvla_jax.training.recipe import load_recipe
from pmvla_jax.training.startup import open_run
from tests.pipeline import datasets
from tests.support import DATA, PAIR, close, copy_of, micro


@pytest.fixture(scope="module")
def packed(tabletop):
    overrides = micro(tabletop, **{"data.examples_per_row": 4, "data.row_tokens": None})
    return open_run(load_recipe("demo:stage2", overrides), None).rows


@pytest.mark.parametrize("seed", range(20))
def test_packing_keeps_a_prefix_within_every_budget(seed):
    rng = np.random.default_rng(seed)
    limits, count = (
        np.array([rng.integers(60, 400), rng.integers(3, 12), rng.integers(0, 5)]),
        int(rng.integers(1, 9)),
    )
    needs = np.c_[
        rng.integers(5, 61, 100), rng.integers(1, 4, 100), rng.integers(0, 1 + min(limits[2], 1), 100)
    ]
    rows = pack(needs, limits, count)
    placed = sorted(index for row in rows for index in row)
    assert len(rows) == count <= len(placed)
    assert placed == list(range(len(placed)))
    assert all((needs[row].sum(axis=0) <= limits).all() for row in rows)


def test_a_row_depends_on_seed_step_and_lane_alone(packed):
    steps, fresh = range(WINDOW - 2, WINDOW + 2), dataclasses.replace(packed, _windows={})
    whole = list(load_batches(packed, [0, 1, 2], range(steps.stop), workers=0))[steps.start :]
    for batch, part in zip(whole, load_batches(fresh, [2, None], steps, workers=2), strict=True):
        for ours, theirs in zip(part, batch, strict=True):
            np.testing.assert_array_equal(ours[0], theirs[2])
        assert not part.segments[1].any()
    assert len({batch.images[lane].tobytes() for batch in whole for lane in range(3)}) == 12
    assert (
        dataclasses.replace(fresh, seed=9, _windows={}).row(0, 0).images.tobytes()
        != packed.row(0, 0).images.tobytes()
    )


def test_rows_hold_the_mixture_and_label_only_answers(packed):
    contents = [sample.content for step in range(10 * WINDOW) for sample in packed.samples(step, 0)]
    close(np.mean([isinstance(content, Demonstration) for content in contents]), 0.65, 0.06)
    close(len(contents) / (10 * WINDOW), 4, 0.2)
    row, prompter = packed.row(0, 0), packed.processor.prompter
    labels = np.roll(row.tokens, -1)
    answers = [sample.content.answer for sample in packed.samples(0, 0) if hasattr(sample.content, "answer")]
    assert labels[row.targets == Target.ANSWER].tolist() == [
        token for answer in answers for token in prompter.answer(answer)
    ]
    assert set(labels[row.targets == Target.ACTION]) <= {*prompter.action_ids, prompter.turn_end}


def test_held_out_clips_never_train(tabletop):
    mixture, rng = open_mixture(DataConfig(str(tabletop), held_out_every=6), 3), np.random.default_rng(0)
    trained, held = (
        {mixture.draw(rng, held_out).load_views.args[0] for _ in range(600)} for held_out in (False, True)
    )
    assert held == {5, 11, 17, 23} == set(range(24)) - trained


def test_a_mixture_like_the_papers_fills_its_rows():
    """Three-view robot frames with FAST's lengths, and questions of one or three views."""

    def source(views, answers, robot):
        def draw(rng, held_out=False):
            content = Demonstration("", "", None, None, None) if robot else None
            length = 82 * views + int(rng.integers(30, 60) + np.clip(rng.lognormal(*answers), 2, 400))
            return types.SimpleNamespace(content=content, view_count=views, length=length)

        return types.SimpleNamespace(draw=draw)

    mixture = Mixture(
        [source(3, (3.45, 0.35), True), source(3, (3.6, 1), False), source(1, (3.4, 1), False)],
        [0.75, 0.1, 0.15],
    )
    spec = types.SimpleNamespace(token_horizon=16, architecture=types.SimpleNamespace(expert=True))
    processor, config = (
        types.SimpleNamespace(spec=spec, length=lambda sample: sample.length),
        load_recipe("stage2").data,
    )
    budgets = measure_budgets(mixture, processor, config)
    rows = Rows(mixture, processor, budgets, packed=True, seed=0)
    samples = [sample for step in range(20 * WINDOW) for sample in rows.samples(step, 0)]
    assert sum(sample.length for sample in samples) / (20 * WINDOW * budgets.tokens) >= 0.95
    assert sum(sample.view_count for sample in samples) / (20 * WINDOW * budgets.images) >= 0.90
    close(len(samples) / (20 * WINDOW), config.examples_per_row, 0.2)
    close(np.mean([sample.content is not None for sample in samples]), 0.75, 0.02)


def test_robots_with_other_cameras_and_widths_share_a_run(tabletop, tmp_path):
    datasets.write_robocasa(tmp_path)
    sources = {
        "scenes": {"path": str(tabletop / "scenes")},
        "tabletop": {"path": str(tabletop / "episodes")},
        "robocasa": {
            "path": datasets.ROBOCASA_RGB,
            "depth_path": datasets.ROBOCASA_DEPTH,
            "robot": "robocasa",
        },
        "pusher": {"path": str(DATA / "lerobot_v30_video"), "robot": str(datasets.robot_path(tmp_path))},
    }
    overrides = {
        "data.sources": sources,
        "data.examples_per_row": 8,
        "data.row_tokens": None,
        "model.images.fit": "pad",
    }
    overrides |= {"model.expert.action_dim": 32, "model.expert.state_dim": 17}
    rows = open_run(load_recipe("demo:stage2", micro(tmp_path, **overrides)), None).rows
    batch = next(iter(load_batches(rows, range(6), range(1), workers=0)))
    used = batch.action_segments > 0
    widths = batch.action_mask[used][:, 0].sum(axis=-1)
    assert set(widths) == {4, 15, 10}
    assert not batch.actions[used][widths == 4][..., 4:].any()
    assert not batch.state[used][widths == 4][..., 4:].any()
    assert not batch.action_mask[used][:, -1, 0].all()  # Some chunks pass their episode's end.


def test_a_workers_error_arrives_as_one_message(tmp_path):
    root = copy_of(PAIR, tmp_path)
    next(root.rglob("*.mp4")).write_bytes(b"not a video")
    overrides = {"data.root": str(root), "init_from": str(DATA / "tiny_libero")}
    rows = open_run(load_recipe("libero", overrides), None).rows
    with pytest.raises(InputError, match=r"episode \d, camera \w+_image") as caught:
        next(iter(load_batches(rows, [0], range(1), workers=1)))
    assert "Traceback" not in str(caught.value)
