import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest

from pmvla_jax.bench import suite
from pmvla_jax.bench.jobs import Job, JobFailure, run_jobs
from pmvla_jax.bench.machine import Machine
from pmvla_jax.bench.measurement import Check, Measurement
from pmvla_jax.bench.recipe_batches import make_recipe_batch
from pmvla_jax.bench.report import format_result
from pmvla_jax.bench.workload import Settings, make_model_spec, make_training_batch
from pmvla_jax.formats.architecture import SIZES
from pmvla_jax.inputs.processor import Processor
from pmvla_jax.training import objectives
from pmvla_jax.training.planning.workload import workload
from pmvla_jax.training.recipe import load_recipe
from tests.support import ROOT, refusal


@pytest.mark.parametrize(("views", "tokens"), [(2, 172), (3, 301)])
def test_the_workload_has_the_requested_sizes(views, tokens):
    settings = Settings("4B", "bfloat16", views, tokens)
    spec = make_model_spec(settings)
    batch = make_training_batch(Processor(spec), settings, rows=2)
    assert spec.architecture.text == SIZES["4B"].text
    assert ((batch.segments > 0).sum(), batch.has_pointmap.sum()) == (2 * tokens, 2 * views)


@pytest.mark.parametrize("name", ["libero", "robocasa", "stage1", "stage2"])
def test_a_recipes_batch_has_the_shapes_and_counts_of_its_plan(name):
    recipe = load_recipe(name, {"batch_size": 8})
    typical = workload(recipe)
    batch = make_recipe_batch(recipe, typical)
    assert [x.shape[1:] for x in batch] == [x.shape[1:] for x in typical.row]
    counts = objectives.count(batch).numbers()
    for key in ("examples", "tokens", "images", "chunks"):
        assert counts[key] == pytest.approx(typical.counts[key], rel=0.02)


def test_a_measurement_is_the_median_and_the_99th_percentile():
    measurement = Measurement.from_durations(np.arange(101.0) ** 2, "")
    assert (measurement.seconds, measurement.p99_seconds) == (50**2, 99**2)


def test_the_speedup_is_over_the_fastest_baseline_that_ran(monkeypatch):
    seconds = {
        "predict": 2,
        "predict:views=3;xla_gpu_enable_pdl=false": 1,
        "gradient": 4,
        "pytorch_eager_predict": 6,
        "pytorch_compiled_predict": 5,
        "pytorch_eager_gradient": 6,
    }
    settings_by_job = {}

    def run_fake_jobs(jobs, *limits):
        for job in jobs:
            settings_by_job[job.name] = job.arguments[0]
            if job.name == "machine":
                yield job, Machine("gpu", "NVIDIA H100", 8e10, 6e14, 3e12)
            elif job.name in seconds:
                measurement = Measurement(seconds[job.name], "", flops=6e14)
                yield job, {job.name.partition(":")[0]: measurement, "repeatable": Check(False, "it differs")}
            else:
                yield job, JobFailure("out of memory")

    monkeypatch.setattr(suite, "run_jobs", run_fake_jobs)
    sizes = []
    benchmarks = suite.Suite(Settings("tiny", "float32"), list(seconds)[:3], ["eager", "compiled"])
    result = suite.run_suite(benchmarks, 60, lambda result: sizes.append(len(result["figures"])))
    assert result["speedup"] == {"predict": 2.5, "gradient": 1.5}
    assert sizes == [1, 2, 3, 4, 5, 5, 6]
    assert result["figures"]["gradient"]["share_of_ceiling"] == 0.25
    variant = settings_by_job[list(seconds)[1]]
    assert (variant.views, variant.overrides) == (3, {"xla_options": {"xla_gpu_enable_pdl": False}})
    assert "Not run: pytorch_compiled_gradient: out of memory" in format_result(result)
    assert "FAILED: repeatable: it differs" in format_result(result)


def test_jobs_prepare_together_and_are_timed_in_turn_despite_failures(tmp_path, monkeypatch):
    (tmp_path / "fake_jobs.py").write_text(
        """
import os, time
from pathlib import Path

def prepare(directory, name):
    Path(directory, f"{name}.started").touch()
    while len(list(Path(directory).glob("*.started"))) < 4:  # Returns only if all four run at once.
        time.sleep(0.01)
    if name == "raises":
        raise MemoryError("out of memory")
    if name == "exits":
        os._exit(3)
    def run_timing():
        start = time.monotonic()
        time.sleep(0.1)
        return start, time.monotonic()
    return run_timing
"""
    )
    monkeypatch.syspath_prepend(tmp_path)
    jobs = [Job(name, "fake_jobs:prepare", (tmp_path, name)) for name in ("first", "raises", "exits", "last")]
    outcomes = {job.name: outcome for job, outcome in run_jobs(jobs, 4, time.monotonic() + 120)}
    assert outcomes["first"][1] < outcomes["last"][0]
    assert outcomes["raises"] == JobFailure("MemoryError: out of memory")
    assert outcomes["exits"] == JobFailure("the process exited with status 3")
    ((_, outcome),) = run_jobs([Job("slow", "time:sleep", (600,))], 1, time.monotonic() + 0.1)
    assert outcome == JobFailure("out of time")


def test_too_short_a_prompt_is_rejected(capsys):
    assert "at least" in refusal(capsys, "bench", "--tokens", 100)


def test_training_from_shards_needs_no_video_library_or_simulator():
    code = """
import sys
sys.modules.update(dict.fromkeys(["av", "mujoco"]))
from pmvla_jax.bench import end_to_end, inference, training
from pmvla_jax.training import loop
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_the_accelerator_script_passes_on_a_cpu(tmp_path):
    names = ["resume", "predict", "request", "stage2", "server", "loader", "checkpoint"]
    options = ["--size", "tiny", "--peers", "eager", "--minutes", "30", "--only", *names]
    subprocess.run(
        [sys.executable, "-m", "benchmarks.accelerator", *options, "--output", tmp_path / "result.json"],
        check=True,
        cwd=ROOT,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    )
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["not_run"], result["speedup"].keys()) == ({}, {"predict"})
    assert "bit for bit" in result["checks"]["resume"]["description"]
    assert {"serve", "start", "request", "server_start", "loader", "save"} <= result["figures"].keys()
    assert {"towers", "backbone", "expert"} <= result["figures"]["stage2"]["profile"].keys()
