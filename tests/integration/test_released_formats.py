"""Files written by commit f6d7263 still load, compute the same values and resume.

`tests/fixtures/format_v1/README.md` describes the fixtures.
"""

import importlib.metadata
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from numpy.testing import assert_allclose

from tests.fixtures.format_v1 import support

FLOAT32_TOLERANCE = 1e-4
NORM_RELATIVE_TOLERANCE = 1e-3
VERSIONED_PACKAGES = ("pmvla_jax", "numpy", "mujoco", "robosuite", "hf-libero", "libero", "robocasa", "jax")


@pytest.fixture(autouse=True)
def use_fixture_copy(tmp_path, monkeypatch):
    """Makes the working directory a copy of the fixtures, with new paths and modification times."""
    copy_directory = tmp_path / "format_v1"
    shutil.copytree(support.FIXTURE_DIRECTORY, copy_directory, copy_function=shutil.copyfile)
    monkeypatch.chdir(copy_directory)


def read_expected(fixture_name):
    return support.read_json(f"expected/{fixture_name}.json")


def assert_contains(actual, expected, location):
    """Asserts equality, except that mappings in `actual` may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{location} has no key {key!r}"
            assert_contains(actual[key], value, f"{location}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{location}[{index}]")
    else:
        assert actual == expected, location


def record_installed_versions(evaluation_directory):
    """Replaces the stored package versions, since an evaluation does not resume under other versions."""
    settings_path = evaluation_directory / "settings.json"
    settings = support.read_json(settings_path)
    settings["versions"] = {
        name: distribution.version
        for name in VERSIONED_PACKAGES
        for distribution in importlib.metadata.distributions(name=name)
    }
    settings_path.write_text(json.dumps(settings))


@pytest.mark.parametrize(
    ("source", "ema"), [("adamw_run", False), ("adamw_run", True), ("lora_run", False), ("export", False)]
)
def test_policy_returns_released_actions(source, ema):
    expected_actions = read_expected(source)["ema_actions" if ema else "actions"]
    assert_allclose(support.compute_actions(source, ema), expected_actions, rtol=0, atol=FLOAT32_TOLERANCE)


@pytest.mark.parametrize("run_name", ["adamw_run", "lora_run"])
def test_installed_orbax_reads_every_stored_array(run_name):
    expected = read_expected(run_name)
    for item, expected_checksums in expected["checksums"].items():
        arrays = support.read_checkpoint_item(run_name, expected["stored_step"], item)
        assert support.compute_checksums(arrays) == expected_checksums, item


@pytest.mark.parametrize("source", ["adamw_run", "export"])
def test_export_preserves_every_tensor_and_setting(source):
    support.run_cli("export", source, "new_export", "--no-check")

    tensors = support.read_exported_tensors("new_export")
    assert support.compute_checksums(tensors) == read_expected("export")["checksums"]
    for name in ("pmvla.json", "dataset_statistics.json"):
        assert_contains(support.read_json(f"new_export/{name}"), support.read_json(f"export/{name}"), name)
    actual_config = yaml.safe_load(Path("new_export/config.yaml").read_text())
    expected_config = yaml.safe_load(Path("export/config.yaml").read_text())
    assert_contains(actual_config, expected_config, "config.yaml")
    for subdirectory in ("base_vlm", "action_tokenizer"):
        for path in Path("export", subdirectory).iterdir():
            assert Path("new_export", subdirectory, path.name).read_bytes() == path.read_bytes(), path


def test_ema_export_preserves_every_tensor():
    support.run_cli("export", "adamw_run", "new_export", "--ema", "--no-check")

    tensors = support.read_exported_tensors("new_export")
    assert support.compute_checksums(tensors) == read_expected("adamw_run")["ema_export_checksums"]


def test_lora_export_merges_every_adapter():
    support.run_cli("export", "lora_run", "new_export", "--no-check")

    norms = support.compute_norms(support.read_exported_tensors("new_export"))
    assert norms == pytest.approx(read_expected("lora_run")["merged_export_norms"], rel=2e-6)


@pytest.mark.parametrize("run_name", ["adamw_run", "lora_run"])
def test_training_restores_stored_step(run_name):
    """With `steps` set to the stored step, the run validates and restores its state but compiles no step."""
    stored_step = read_expected(run_name)["stored_step"]
    metrics_path = Path(run_name, "metrics.jsonl")
    stored_metrics = support.read_json_lines(metrics_path)

    support.run_training(run_name, f"--config.steps={stored_step}")

    assert support.read_json_lines(metrics_path) == stored_metrics
    assert [path.name for path in Path(run_name, "checkpoints").iterdir()] == [str(stored_step)]


@pytest.mark.slow
@pytest.mark.parametrize("run_name", ["adamw_run", "lora_run"])
def test_training_resumes_with_released_losses(run_name):
    expected = read_expected(run_name)
    metrics_path = Path(run_name, "metrics.jsonl")
    stored_metrics = support.read_json_lines(metrics_path)

    support.run_training(run_name)

    metrics = support.read_json_lines(metrics_path)
    # A restart from step 0 would reproduce the losses, but not the stored throughput values.
    assert metrics[: len(stored_metrics)] == stored_metrics
    resumed_metrics = metrics[len(stored_metrics) :]
    for actual, released in zip(resumed_metrics, expected["resumed_metrics"], strict=True):
        assert actual["step"] == released["step"]
        assert actual["loss"] == pytest.approx(released["loss"], rel=FLOAT32_TOLERANCE)
        assert actual["rate_share"] == pytest.approx(released["rate_share"], rel=1e-5)
        assert actual["grad_norm"] == pytest.approx(released["grad_norm"], rel=NORM_RELATIVE_TOLERANCE)

    for item, expected_norms in expected["final_norms"].items():
        norms = support.compute_norms(support.read_checkpoint_item(run_name, expected["final_step"], item))
        if item == "optimizer":
            # Sorted, because new checkpoints may nest the optimizer state under other paths.
            actual_values = sorted(norms.values())
            expected_values = sorted(expected_norms.values())
            assert_allclose(actual_values, expected_values, rtol=NORM_RELATIVE_TOLERANCE, atol=1e-12)
        else:
            assert norms == pytest.approx(expected_norms, rel=NORM_RELATIVE_TOLERANCE), item


@pytest.mark.parametrize("dataset_name", ["episodes", "scenes"])
def test_data_check_decodes_every_frame(dataset_name, capsys):
    support.run_cli("data", "check", f"corpus/{dataset_name}")

    frame_count = read_expected("corpus")["frame_counts"][dataset_name]
    assert re.search(rf"\b{frame_count} frames", capsys.readouterr().out)


def test_corpus_has_released_statistics():
    support.run_cli("data", "stats", "corpus/episodes", "--output", "statistics.json")

    assert_contains(support.read_json("statistics.json"), read_expected("corpus")["statistics"], "statistics")


def test_corpus_episodes_have_released_open_loop_errors():
    support.run_open_loop_evaluation()

    errors = support.read_json("open_loop/summary.json")["dimensions"]
    expected_errors = read_expected("corpus")["open_loop_errors"]
    assert errors.keys() == expected_errors.keys()
    for dimension_name, expected in expected_errors.items():
        assert errors[dimension_name] == pytest.approx(expected, abs=FLOAT32_TOLERANCE), dimension_name


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_evaluation_runs_only_missing_episodes(dtype):
    evaluation_directory = Path(f"evaluation_{dtype}")
    episodes_path = evaluation_directory / "episodes.jsonl"
    record_installed_versions(evaluation_directory)
    # No episode succeeds in 1 step, so a rerun of a stored episode cannot reproduce this outcome.
    stored_episodes = [
        episode | {"succeeded": True, "steps": 1} for episode in support.read_json_lines(episodes_path)
    ]
    episodes_path.write_text("".join(json.dumps(episode) + "\n" for episode in stored_episodes))

    support.run_evaluation(dtype)

    episodes = support.read_json_lines(episodes_path)
    stored_count = len(stored_episodes)
    assert episodes[:stored_count] == stored_episodes
    new_episodes = sorted(episodes[stored_count:], key=lambda episode: episode["key"])
    expected_episodes = read_expected("evaluation")["episodes"][stored_count:]
    assert [episode["key"] for episode in new_episodes] == [episode["key"] for episode in expected_episodes]
    if dtype == "float32":  # Outcomes in bfloat16 depend on the CPU's rounding.
        assert_contains(new_episodes, expected_episodes, "episodes")
    summary = support.read_json(evaluation_directory / "summary.json")
    assert summary["episodes"] == len(episodes)
    assert summary["success_rate"] == np.mean([episode["succeeded"] for episode in episodes])
