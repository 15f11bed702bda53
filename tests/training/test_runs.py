"""Runs through the command, in this process."""

import dataclasses
import importlib.util
import json
import logging
import shutil

import jax
import numpy as np
import pytest
from etils import epath

import pmvla_jax
from pmvla_jax.checkpoints.run_folder import steps_in
from pmvla_jax.checkpoints.sources import open_checkpoint
from pmvla_jax.demo.recording import record
from pmvla_jax.formats.release import statistics_bytes
from pmvla_jax.formats.tensor_names import EMBEDDING
from pmvla_jax.inputs.action_tokens import MalformedActionTokens
from pmvla_jax.simulation.tabletop import Tabletop
from pmvla_jax.training import folder_lock
from pmvla_jax.training.recipe import load_recipe
from pmvla_jax.training.startup import open_run
from tests.support import (
    PAIR,
    TINY,
    case_observation,
    cli,
    copy_of,
    flags,
    metrics,
    micro,
    refusal,
    stored_tensors,
)

SETTINGS = {
    "steps": 6,
    "checkpoint_every": 2,
    "optimizer.ema_decay": 0.5,
    "data.examples_per_row": 2,
    "data.row_tokens": None,
}


def train(tabletop, folder, **changes):
    return ["train", "--config", "demo", "--workdir", folder, *flags(micro(tabletop, **SETTINGS | changes))]


@pytest.fixture(scope="module")
def finished(tabletop, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    cli(*train(tabletop, folder))
    return folder


def test_libero_fine_tunes_and_the_loss_falls(tmp_path, capsys):
    overrides = {
        "init_from": TINY,
        "data.root": PAIR,
        "steps": 12,
        "batch_size": 2,
        "log_every": 1,
        "optimizer.rates.expert": 2e-3,
    }
    cli("train", "--config", "libero", "--workdir", tmp_path, *flags(overrides))
    losses = metrics(tmp_path)
    assert metrics(tmp_path, "step") == list(range(1, 13))
    assert np.mean(losses[-4:]) < 0.75 * np.mean(losses[:2])
    assert 0 < metrics(tmp_path, "mfu")[-1] < 1
    assert metrics(tmp_path, "samples_per_second")[-1] > 0 <= metrics(tmp_path, "input_wait")[-1]
    assert b"flow_loss" in next(tmp_path.glob("tensorboard/events*")).read_bytes()

    cli("export", tmp_path, tmp_path / "export")
    tuned, start = stored_tensors(tmp_path / "export"), stored_tensors(TINY)
    assert {name: value.shape for name, value in tuned.items()} == {
        name: value.shape for name, value in start.items()
    }
    assert open_checkpoint(tmp_path / "export").spec.statistics["franka"].num_transitions == 31
    observation = case_observation(np.random.default_rng(0))
    assert ("PyTorch and JAX differ by" in capsys.readouterr().out) == bool(importlib.util.find_spec("torch"))
    from_run, from_export = (
        pmvla_jax.load_policy(source, "float32").act(observation)
        for source in (tmp_path, tmp_path / "export")
    )
    np.testing.assert_array_equal(from_run, from_export)


def test_a_truncated_checkpoint_is_named_and_the_run_resumes_before_it(finished, tabletop, tmp_path, capsys):
    folder = copy_of(finished, tmp_path)
    largest = max(
        (path for path in (folder / "checkpoints/6/params").rglob("*") if path.is_file()),
        key=lambda path: path.stat().st_size,
    )
    largest.write_bytes(largest.read_bytes()[:1000])
    assert "checkpoints/6 is damaged" in refusal(capsys, "export", folder, tmp_path / "export")
    with open(folder / "metrics.jsonl", "a") as lines:
        lines.write('{"step": 7, "lo')

    cli(*train(copy_of(tabletop, tmp_path), folder, keep_checkpoints=2))
    assert "checkpoints/6 is damaged" in capsys.readouterr().err
    assert metrics(folder) == metrics(finished)
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["4", "6", "damaged-6-0"]
    for source, name in ((folder, "resumed"), (finished, "whole")):
        cli("export", "--no-check", source, tmp_path / name, "--ema")
    jax.tree.map(
        np.testing.assert_array_equal,
        stored_tensors(tmp_path / "resumed"),
        stored_tensors(tmp_path / "whole"),
    )
    cli("export", "--no-check", finished, tmp_path / "last")
    assert (
        stored_tensors(tmp_path / "last")[EMBEDDING] != stored_tensors(tmp_path / "whole")[EMBEDDING]
    ).any()


def test_another_config_or_dataset_is_named(finished, tabletop, tmp_path, capsys):
    assert "batch_size was 8 and is now 4" in refusal(capsys, *train(tabletop, finished, batch_size=4))
    shutil.copytree(tabletop / "scenes", tmp_path / "scenes")
    record(epath.Path(tmp_path / "other"), 5)
    shutil.copytree(tmp_path / "other/episodes", tmp_path / "episodes")
    assert "the data has changed: episodes." in refusal(capsys, *train(tmp_path, finished))
    cli(*train(tabletop, finished, log_every=5))
    assert "complete" in capsys.readouterr().err
    assert steps_in(epath.Path(finished)) == [2, 4, 6]


def test_steps_that_stay_non_finite_stop_the_run(tabletop, tmp_path, capsys, monkeypatch):
    def broken(spec, wanted, *_):
        return {path: np.full(like.shape, np.nan, np.float32) for path, like in wanted.items()}

    monkeypatch.setattr("pmvla_jax.training.startup.initial_parameters", broken)
    assert "5 steps in a row were not finite" in refusal(capsys, *train(tabletop, tmp_path))
    assert metrics(tmp_path, "skipped_steps") == [1, 2, 3, 4]


def test_two_jobs_cannot_share_a_folder(finished, tabletop, capsys):
    with folder_lock.locked(epath.Path(finished)):
        assert "Another job" in refusal(capsys, *train(tabletop, finished))


def test_a_buckets_lease_is_refused_while_it_beats_and_taken_after(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_lock, "HEARTBEAT_SECONDS", 0.2)
    lease, busy = epath.Path(tmp_path / "lease"), pmvla_jax.InputError("busy")
    lease.write_bytes(b"left by a killed job")
    with (
        folder_lock._leased(lease, busy),
        pytest.raises(pmvla_jax.InputError),
        folder_lock._leased(lease, busy),
    ):
        pass
    assert not lease.exists()


def test_stage_2_inherits_and_a_fresh_expert_is_asked_for_by_name(finished, tabletop, tmp_path, capsys):
    overrides = {"data.root": str(tabletop), "init_from": str(finished)}
    before, after = (
        open_checkpoint(finished).spec,
        open_run(load_recipe("demo:stage2", overrides), None).rows.processor.spec,
    )
    assert before.architecture.expert is None
    assert after.architecture.text.depth == 2  # The checkpoint's, not the recipe's.
    assert (after.fast_files, after.statistics, after.qwen_files) == (
        before.fast_files,
        before.statistics,
        before.qwen_files,
    )
    arguments = flags(overrides | {"model.fresh": "[]"})
    assert "has no expert" in refusal(
        capsys, "train", "--config", "demo:stage2", "--workdir", tmp_path, *arguments
    )


def test_a_stage_1_model_reports_malformed_actions(finished):
    policy, world = pmvla_jax.load_policy(finished, "float32"), Tabletop()
    world.reset(0)
    with pytest.raises(MalformedActionTokens):
        policy.act_from_tokens(world.observe())
    assert policy.malformed_chunks == 1
    with pytest.raises(pmvla_jax.InputError, match="no action expert"):
        policy.act(world.observe())


def test_questions_are_scored_with_views_blocked(finished, tabletop, tmp_path, monkeypatch):
    seen, answer = [], pmvla_jax.Policy.answer
    monkeypatch.setattr(
        pmvla_jax.Policy,
        "answer",
        lambda self, examples, **options: seen.extend(examples) or answer(self, examples, **options),
    )
    cli(
        "eval",
        finished,
        "--benchmark",
        "questions",
        "--data",
        tabletop,
        "--workdir",
        tmp_path,
        "--count",
        6,
        "--kinds",
        "box",
        "--block",
        1,
    )
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["kinds"] == {"box": {"count": 6, "accuracy": 0, "readable": 0, "iou": 0}}
    assert all(example.canvases[0].points is not None for example in seen)
    assert not any(
        example.canvases[1].image.any() or example.canvases[1].points is not None for example in seen
    )


def test_statistics_from_elsewhere_are_checked(finished, tabletop, tiny, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pmvla_jax"), "propagate", True)
    own = open_checkpoint(finished).spec.statistics["tabletop"]
    recipe = load_recipe("demo", micro(tabletop, **{"data.statistics": str(tmp_path / "statistics.json")}))
    (tmp_path / "statistics.json").write_bytes(statistics_bytes({"tabletop": tiny.spec.statistics["franka"]}))
    with pytest.raises(pmvla_jax.InputError, match="11 dimensions"):
        open_run(recipe, None)
    narrow = dataclasses.replace(own, action=dataclasses.replace(own.action, max=(0.5, *own.action.max[1:])))
    (tmp_path / "statistics.json").write_bytes(statistics_bytes({"tabletop": narrow}))
    open_run(recipe, None)
    assert "% of position[0] is outside the statistics' range" in caplog.text
    assert "position[1] is outside" not in caplog.text
