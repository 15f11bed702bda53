"""Benchmarks of `pmvla train` and `pmvla serve`, as users run them."""

import dataclasses
import shutil
import signal
import socket
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath

from pmvla_jax import runtime
from pmvla_jax.bench.commands import (
    format_overrides,
    get_cache_directory,
    read_metrics,
    start_command,
    wait_until,
)
from pmvla_jax.bench.devices import get_device_memory
from pmvla_jax.bench.measurement import Check, Measurement, Results, TimingFunction, measure, time_call
from pmvla_jax.bench.synthetic_files import ensure_files
from pmvla_jax.bench.workload import Settings, make_model_spec, make_observation
from pmvla_jax.checkpoints.run_folder import steps_in
from pmvla_jax.inputs.processor import Processor
from pmvla_jax.serving.client import RemotePolicy
from pmvla_jax.training.flops import peak_flops
from pmvla_jax.training.mesh import make_mesh
from pmvla_jax.training.recipe import load_recipe
from pmvla_jax.training.startup import open_run
from pmvla_jax.training.step_compilation import compile_step
from pmvla_jax.training.trainable import run_parameters

_LOG_INTERVAL = 4
_TIMED_STEPS = 16
_ADAMW_BYTES_PER_PARAM = 20  # With gradients, and some activations.
_RESUME_CHECKPOINT_INTERVAL = 100
_RESUME_COMPARED_STEPS = 10


def prepare_train(name: str, recipe_name: str, settings: Settings) -> TimingFunction:
    """Times `pmvla train` on `recipe_name`, from shards, and then its save on SIGTERM if the disk has room.

    The step is compiled here, so that the command finds it in the compilation cache.
    """
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_compilation_cache_dir", get_cache_directory(settings))
    runtime.use_compilation_cache()
    overrides = _get_train_overrides(settings) | {"log_every": _LOG_INTERVAL}
    recipe = load_recipe(recipe_name, overrides)
    param_count = sum(x.size for x in run_parameters(recipe, make_model_spec(settings).architecture).values())
    if not recipe.lora and _ADAMW_BYTES_PER_PARAM * param_count > get_device_memory() * jax.device_count():
        overrides["optimizer.kind"] = "adafactor"
    recipe = load_recipe(recipe_name, overrides)
    start = time.perf_counter()
    step = compile_step(open_run(recipe, None), make_mesh(recipe))
    compile_seconds = time.perf_counter() - start
    state_bytes = sum(
        leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(step.trainer.abstract_state)
    )
    chosen = step.trainer.recipe
    description = (
        f"pmvla train --config {recipe_name}, {recipe.optimizer.kind}, {chosen.accumulation} micro-batches, "
        f"remat {chosen.remat}, {'unrolled' if chosen.unroll else 'scanned'}"
    )
    device_flops = peak_flops(settings.dtype)

    def run_timing() -> Results:
        run_directory = Path(tempfile.mkdtemp(dir=settings.scratch_directory))
        arguments = (
            "train",
            "--config",
            recipe_name,
            "--workdir",
            run_directory,
            *format_overrides(overrides),
        )
        results = {}
        with start_command(settings, *arguments, preallocate=True) as process:
            start_seconds = time_call(lambda: wait_until(process, lambda: read_metrics(run_directory)))
            wait_until(process, lambda: _TIMED_STEPS in read_metrics(run_directory))
            if shutil.disk_usage(run_directory).free > 1.1 * state_bytes:
                process.send_signal(signal.SIGTERM)
                save_seconds = time_call(process.wait)
                if not steps_in(epath.Path(run_directory)):
                    raise ChildProcessError(
                        f"the run exited with status {process.returncode} and no checkpoint"
                    )
                results[f"{name}_save"] = Measurement(
                    save_seconds, f"{state_bytes / 1e9:.1f} GB, from SIGTERM to exit"
                )
        # The first interval includes the loader's start.
        rows = [
            row for index, row in read_metrics(run_directory).items() if _LOG_INTERVAL < index <= _TIMED_STEPS
        ]
        shutil.rmtree(run_directory)
        if not all(row["loss"] is not None and row["skipped_steps"] == 0 for row in rows):
            raise ArithmeticError("a step's loss or gradient was not finite")
        durations = [row["examples"] / row["samples_per_second"] for row in rows]
        input_wait = max(row["input_wait"] for row in rows)
        results[name] = dataclasses.replace(
            Measurement.from_durations(
                durations, f"{description}, input wait {input_wait:.0%}", rows[0]["examples"]
            ),
            first_seconds=compile_seconds,
            flops=np.median(np.multiply(durations, [row["mfu"] for row in rows]))
            * device_flops
            / jax.device_count(),
        )
        results[f"{name}_start"] = Measurement(start_seconds, "to the first step, with a warm cache")
        return results

    return run_timing


def prepare_serve(settings: Settings) -> TimingFunction:
    """Times `pmvla serve`: a request, and the first action with a cold and a warm cache."""
    checkpoint_directory, _ = ensure_files(settings)
    processor = Processor(make_model_spec(settings))
    observation = make_observation(processor, settings)
    prompt_tokens = processor.collator.length(processor.prompter.task("", settings.views, True))
    shapes = ("--batch-sizes", 1, "--instruction-tokens", settings.tokens - prompt_tokens)

    def run_server(is_timed: bool) -> tuple[float, Measurement | None]:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        arguments = ("serve", checkpoint_directory, "--port", port, "--dtype", settings.dtype, *shapes)
        start = time.perf_counter()
        with start_command(settings, *arguments, preallocate=False) as process:
            wait_until(process, lambda: _is_listening(port))
            with RemotePolicy(f"ws://127.0.0.1:{port}") as client:
                client.act(observation)
                start_seconds = time.perf_counter() - start
                description = "a request to pmvla serve, from raw RGB-D"
                return start_seconds, measure(
                    lambda: client.act(observation), description
                ) if is_timed else None

    cold_seconds, _ = run_server(is_timed=False)

    def run_timing() -> Results:
        weight_files = list(checkpoint_directory.rglob("*.safetensors"))
        read_seconds = time_call(lambda: [len(path.read_bytes()) for path in weight_files])
        warm_seconds, request = run_server(is_timed=True)
        assert request is not None
        description = (
            f"to the first action, with a warm cache; reading the weights takes {read_seconds:.1f} s"
        )
        return {
            "server": request,
            "server_start": Measurement(
                warm_seconds, description, first_seconds=cold_seconds, floor_seconds=read_seconds
            ),
        }

    return run_timing


def prepare_resume(settings: Settings) -> TimingFunction:
    """Kills a small run after a checkpoint, resumes it, and compares the steps that ran twice."""
    settings = dataclasses.replace(settings, size="tiny" if settings.size == "tiny" else "small")
    run_directory = Path(tempfile.mkdtemp(dir=settings.scratch_directory))
    overrides = _get_train_overrides(settings) | {
        "batch_size": 2 if jax.default_backend() == "cpu" else 8,
        "log_every": 1,
        "checkpoint_every": _RESUME_CHECKPOINT_INTERVAL,
        "data.workers": 0,
    }
    arguments = ("train", "--config", "libero", "--workdir", run_directory, *format_overrides(overrides))

    def list_unsaved_steps() -> list[int]:
        saved_steps = steps_in(epath.Path(run_directory))
        return [index for index in read_metrics(run_directory) if saved_steps and index > saved_steps[-1]]

    with start_command(settings, *arguments, preallocate=False) as process:
        wait_until(process, lambda: len(list_unsaved_steps()) >= _RESUME_COMPARED_STEPS)
    compared_steps = list_unsaved_steps()
    expected = read_metrics(run_directory)
    (run_directory / "metrics.jsonl").unlink()
    with start_command(settings, *arguments, preallocate=False) as process:
        wait_until(process, lambda: compared_steps[-1] in read_metrics(run_directory))
    actual = read_metrics(run_directory)
    differences = [
        abs(actual[index][key] / expected[index][key] - 1)
        for index in compared_steps
        for key in ("loss", "grad_norm")
    ]
    is_exact = max(differences) == 0
    outcome = "are the same bit for bit" if is_exact else f"differ by up to {max(differences):.1e}"
    promises_exact = load_recipe("libero", overrides).deterministic or jax.default_backend() != "gpu"
    check = Check(
        is_exact or not promises_exact, f"{len(compared_steps)} losses and gradient norms {outcome}"
    )
    return lambda: {"resume": check}


def _get_train_overrides(settings: Settings) -> dict[str, Any]:
    checkpoint_directory, dataset_directory = ensure_files(settings)
    overrides: dict[str, Any] = {
        "init_from": str(checkpoint_directory),
        "data.root": str(dataset_directory),
        "data.held_out_every": 0,
        "dtype": settings.dtype,
    }
    # Replaces the `libero` recipe's source, which is a LeRobot dataset, with the shards.
    overrides |= {"data.sources.libero.path": ".", "data.sources.libero.depth_path": None}
    overrides |= {"data.sources.libero.robot": None}
    if jax.default_backend() == "cpu":
        overrides["batch_size"] = 2
    return overrides | settings.overrides


def _is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
