"""A suite of benchmarks, and its results."""

import dataclasses
import importlib.metadata
import logging
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from pmvla_jax.bench.jobs import Job, JobFailure, run_jobs
from pmvla_jax.bench.machine import Machine
from pmvla_jax.bench.measurement import Check, Measurement
from pmvla_jax.bench.report import format_entries
from pmvla_jax.bench.workload import Settings, make_model_spec, make_observation
from pmvla_jax.errors import InputError, unknown
from pmvla_jax.inputs.processor import Processor
from pmvla_jax.training.hardware import hardware_of

COMPARED_TASKS = ("predict", "gradient")
# Each benchmark's function, and its arguments before the settings.
BENCHMARKS: dict[str, tuple[str, ...]] = {
    "predict": ("pmvla_jax.bench.inference:prepare_predict",),
    "request": ("pmvla_jax.bench.host:prepare_request",),
    "decode": ("pmvla_jax.bench.inference:prepare_decode",),
    "gradient": ("pmvla_jax.bench.training:prepare_gradient",),
    "robocasa": ("pmvla_jax.bench.training:prepare_recipe", "robocasa", "robocasa"),
    "stage1": ("pmvla_jax.bench.training:prepare_recipe", "stage1", "stage1"),
    "stage2": ("pmvla_jax.bench.training:prepare_recipe", "stage2", "stage2"),
    "finetune": ("pmvla_jax.bench.training:prepare_recipe", "finetune", "libero"),
    "loader": ("pmvla_jax.bench.host:prepare_loader",),
    "checkpoint": ("pmvla_jax.bench.checkpoint:prepare_checkpoint",),
}
_BYTES_PER_COMPILING_JOB = 4.5e9  # Of device memory, on average.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Suite:
    """`names` are keys of `benchmarks`. "NAME:KEY=VALUE;KEY=VALUE" is a variant with other settings."""

    settings: Settings
    names: Sequence[str]
    baseline_modes: Sequence[str] = ()  # Of PyTorch: "eager" and "compiled".
    benchmarks: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=lambda: BENCHMARKS)
    profile_directory: Path | None = None

    def list_jobs(self, settings: Settings) -> Iterator[Job]:
        """Yields the jobs in timing order, each task's baselines before it."""
        for name in self.names:
            benchmark, _, assignments = name.partition(":")
            if benchmark not in self.benchmarks:
                raise unknown("benchmark", benchmark, self.benchmarks)
            for mode in self.baseline_modes if name in COMPARED_TASKS else ():
                function_path = f"pmvla_jax.bench.pytorch_baseline:prepare_{name}"
                yield Job(f"pytorch_{mode}_{name}", function_path, (settings, mode))
            function_path, *arguments = self.benchmarks[benchmark]
            yield Job(name, function_path, (*arguments, self._apply_variant(settings, name, assignments)))

    def _apply_variant(self, settings: Settings, name: str, assignments: str) -> Settings:
        pairs = (assignment.partition("=") for assignment in assignments.split(";") if assignment)
        overrides = {key: yaml.safe_load(value) for key, _, value in pairs}
        changes: dict[str, Any] = {
            key: overrides.pop(key) for key in ("size", "views", "tokens", "rows") if key in overrides
        }
        if xla_options := {key: overrides.pop(key) for key in list(overrides) if key.startswith("xla_")}:
            overrides["xla_options"] = xla_options
        if self.profile_directory:
            file_stem = re.sub(r"[^\w=.-]+", "_", name)[:200]
            changes["profile_path"] = str(self.profile_directory / f"{file_stem}.json")
        return dataclasses.replace(settings, overrides=overrides, **changes)


def run_suite(
    suite: Suite,
    timeout_seconds: float,
    on_result: Callable[[dict[str, Any]], object] = lambda result: None,
    compile_timeout_seconds: float | None = None,
) -> dict[str, Any]:
    """Runs `suite`, and calls `on_result` after each job. A failed or timed-out job is under `not_run`."""
    start = time.monotonic()
    deadline = start + timeout_seconds
    make_observation(Processor(make_model_spec(suite.settings)), suite.settings)  # Validates the length.
    list(suite.list_jobs(suite.settings))  # Validates the names.
    machine = _measure_machine(suite.settings, deadline)
    settings = dataclasses.replace(
        suite.settings, rows=suite.settings.rows or (1 if machine.platform == "cpu" else 32)
    )
    result: dict[str, Any] = {
        "settings": {key: getattr(settings, key) for key in ("size", "dtype", "views", "tokens", "rows")},
        "machine": machine,
        "versions": {name: importlib.metadata.version(name) for name in ("jax", "flax")},
        "checks": {},
        "speedup": {},
        "figures": {},
        "not_run": {},
    }
    with tempfile.TemporaryDirectory() as scratch_directory:
        jobs = list(suite.list_jobs(dataclasses.replace(settings, scratch_directory=scratch_directory)))
        max_parallel = _count_parallel_jobs(machine)
        has_one_group = compile_timeout_seconds and max_parallel >= len(jobs)
        compile_deadline = (
            start + compile_timeout_seconds if compile_timeout_seconds and has_one_group else None
        )
        for job, outcome in run_jobs(jobs, max_parallel, deadline, compile_deadline):
            names = add_outcome(result, job.name, outcome)
            log.info("After %.0f s:\n%s", time.monotonic() - start, "\n".join(format_entries(result, names)))
            on_result(result)
    return result


def add_outcome(result: dict[str, Any], job_name: str, outcome: Any) -> list[str]:
    """Adds the measurements and checks of a job, or its failure, to `result`. Returns their names."""
    if isinstance(outcome, JobFailure):
        result["not_run"][job_name] = outcome.reason
        return [job_name]
    variant = "".join(job_name.partition(":")[1:])
    for name, entry in outcome.items():
        if isinstance(entry, Check):
            result["checks"][name + variant] = dataclasses.asdict(entry)
        else:
            result["figures"][name + variant] = _add_ratios(entry, result["machine"])
    figures = result["figures"]
    for task in COMPARED_TASKS:
        baselines = [row["seconds"] for name, row in figures.items() if name.endswith(f"_{task}")]
        if baselines and task in figures:
            result["speedup"][task] = min(baselines) / figures[task]["seconds"]
    return [name + variant for name in outcome]


def _measure_machine(settings: Settings, deadline: float) -> Machine:
    ((_, outcome),) = run_jobs(
        [Job("machine", "pmvla_jax.bench.devices:prepare_machine", (settings,))], 1, deadline
    )
    if isinstance(outcome, JobFailure):
        raise InputError(f"The device could not be measured: {outcome.reason}")
    return outcome


def _count_parallel_jobs(machine: Machine) -> int:
    """Only a GPU can be shared: a TPU belongs to one process, and a CPU's memory holds one model."""
    if machine.platform != "gpu":
        return 1
    return max(min(os.cpu_count() or 1, int(machine.memory / _BYTES_PER_COMPILING_JOB)), 1)


def _add_ratios(measurement: Measurement, machine: Machine) -> dict[str, Any]:
    """MFU is against the vendor's peak, and the ceiling against the measured one."""
    row = dataclasses.asdict(measurement)
    seconds = measurement.seconds
    roofline_seconds = machine.compute_roofline_seconds(measurement.flops or 0, measurement.read_bytes or 0)
    floor_seconds = measurement.floor_seconds or roofline_seconds or None
    hardware = hardware_of(machine.name)
    row["what"] = row.pop("description")
    return row | {
        "floor_seconds": floor_seconds,
        "share_of_ceiling": floor_seconds and floor_seconds / seconds,
        "samples_per_second": measurement.samples and measurement.samples / seconds,
        "mfu": measurement.flops / seconds / hardware.flops if measurement.flops and hardware else None,
    }
