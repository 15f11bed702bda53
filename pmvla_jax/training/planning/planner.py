"""Making a plan."""

import contextlib
import dataclasses
import logging
import math
import os
import re
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import jax

from pmvla_jax.model.sharding import MESH_AXES
from pmvla_jax.ops.attention import cudnn
from pmvla_jax.training import flops
from pmvla_jax.training.execution_choice import StepShape, describe_execution, list_fitting_executions
from pmvla_jax.training.hardware import GIB, USABLE_MEMORY
from pmvla_jax.training.mesh import RowPlacement, batch_shape, make_mesh, mesh_shape
from pmvla_jax.training.planning import estimates
from pmvla_jax.training.planning.programs import count_program
from pmvla_jax.training.planning.targets import Target
from pmvla_jax.training.planning.workload import Workload, workload
from pmvla_jax.training.recipe import Recipe
from pmvla_jax.training.step_compilation import get_peak_bytes
from pmvla_jax.training.train_step import Trainer

_NO_AUTOTUNING: dict[str, Any] = {"xla_gpu_autotune_level": 0}  # Autotuning needs the GPU.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Plan:
    """Memory, kernels and bytes are for one device; FLOPs are for a step on all of them."""

    hardware: str
    mesh: dict[str, int]
    accumulation: int
    remat: str
    unroll: bool
    compiled: bool  # Otherwise every figure is an estimate.
    fits: bool
    peak_gib: float
    usable_gib: float
    needed_flops: float
    executed_flops: float
    collective_bytes: float
    collectives: dict[str, float]
    blocking_collective_bytes: float | None
    kernels: int | None
    moved_bytes: float | None
    involuntary_reshardings: int | None
    estimated_step_seconds: float
    estimated_mfu: float
    estimated_chip_hours: float
    advice: str | None
    assumptions: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class _Compilation:
    hlo_text: str  # Empty if the compiler rejected the step for its memory.
    peak_bytes: float
    resharding_count: int = 0  # How often an array had to be replicated in order to be sharded anew.


def plan(recipe: Recipe, target: Target, *, use_compiler: bool = True) -> tuple[Plan, str]:
    """Returns the plan for `recipe` on `target`, and the optimized HLO if the step was compiled."""
    work = workload(recipe)
    hardware = target.hardware
    usable_bytes = USABLE_MEMORY * hardware.memory
    axis_sizes = mesh_shape(recipe, target.count, target.fast_groups)
    shape = StepShape(work.architecture, work.row, work.has_token_loss, axis_sizes)
    is_compiled = use_compiler and target.has_compiler
    assumptions = work.assumptions
    if (
        is_compiled
        and "cudnn" in recipe.kernel_names
        and hardware.platform == "gpu"
        and not _has_cudnn(target)
    ):
        recipe = dataclasses.replace(recipe, kernels=tuple(n for n in recipe.kernel_names if n != "cudnn"))
        assumptions += ("the reference attention, which needs more memory and time than cuDNN's",)
    # As in `pmvla train`, the first setting that fits is taken.
    for execution in list_fitting_executions(recipe, shape, hardware.platform, usable_bytes):
        estimated_bytes = shape.estimate_peak_bytes(execution)
        compilation = _Compilation("", estimated_bytes)
        if is_compiled:
            log.info("Compiling for %d x %s: %s", target.count, hardware.name, describe_execution(execution))
            compilation = _compile(execution, work, target)
        if compilation.peak_bytes <= usable_bytes:
            break

    padded_rows = math.prod(batch_shape(execution, axis_sizes[0] * axis_sizes[1]))
    model_flops = flops.training_flops(recipe, work.architecture, work.canvas, work.counts)
    if has_counts := bool(compilation.hlo_text):
        counts = count_program(compilation.hlo_text)
    else:
        counts = estimates.estimate_counts(
            execution, shape, model_flops * padded_rows / recipe.rows / target.count
        )
    seconds = estimates.estimate_step_seconds(counts, hardware)
    fits = compilation.peak_bytes <= usable_bytes
    advice_bytes = usable_bytes * min(estimated_bytes / compilation.peak_bytes, 1)
    if padded_rows > recipe.rows:
        assumptions += (f"{padded_rows - recipe.rows} empty rows, for the devices to divide the batch",)
    result = Plan(
        hardware=f"{hardware.name}:{target.count}",
        mesh=dict(zip(MESH_AXES, axis_sizes, strict=True)),
        accumulation=execution.accumulation or 1,
        remat=str(execution.remat),
        unroll=bool(execution.unroll),
        compiled=is_compiled,
        fits=fits,
        peak_gib=round(compilation.peak_bytes / GIB, 2),
        usable_gib=round(usable_bytes / GIB, 2),
        needed_flops=model_flops,
        executed_flops=counts.matmul_flops * target.count,
        collective_bytes=sum(counts.collective_bytes.values()),
        collectives=counts.collective_bytes,
        blocking_collective_bytes=counts.blocking_collective_bytes if has_counts else None,
        kernels=counts.kernels if has_counts else None,
        moved_bytes=counts.moved_bytes if has_counts else None,
        involuntary_reshardings=compilation.resharding_count if is_compiled else None,
        estimated_step_seconds=seconds,
        estimated_mfu=model_flops / (seconds * target.count * hardware.flops),
        estimated_chip_hours=seconds * recipe.steps * target.count / 3600,
        advice=None if fits else estimates.make_advice(recipe, shape, hardware.platform, advice_bytes),
        assumptions=assumptions,
    )
    return result, compilation.hlo_text


def trace_step(recipe: Recipe, work: Workload, mesh: jax.sharding.Mesh, platform: str) -> jax.stages.Traced:
    """Traces the train step of `recipe` for a `mesh` of `platform`, which may be absent."""
    trainer = Trainer(recipe, work.architecture, mesh, work.has_token_loss, platform)
    batch = RowPlacement.of(recipe, mesh).abstract(work.row)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return trainer.step.trace(trainer.abstract_state, batch)


def _has_cudnn(target: Target) -> bool:
    """Returns whether cuDNN's attention compiles without the GPU, which on JAX 0.12 it does not."""
    sharding = jax.sharding.make_single_device_sharding(target.devices()[0])
    x = jax.ShapeDtypeStruct((1, 64, 1, 64), "bfloat16", sharding=sharding)
    try:
        jax.jit(cudnn.compute_attention).lower(x, x, x).compile(_NO_AUTOTUNING)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _compile(recipe: Recipe, work: Workload, target: Target) -> _Compilation:
    platform = target.hardware.platform
    with _capture_stderr() as messages, target.enable_kernels():
        lowered = trace_step(recipe, work, make_mesh(recipe, target.devices()), platform).lower()
        try:
            executable = lowered.compile(_NO_AUTOTUNING if platform == "gpu" else None)
        except jax.errors.JaxRuntimeError as error:
            # The TPU compiler rejects a step that does not fit, and says what it needed.
            if not (used := re.search(r"Used ([\d.]+)G of", str(error))):
                raise
            return _Compilation("", float(used[1]) * GIB)
        messages.seek(0)
        resharding_count = messages.read().lower().count(b"involuntary full rematerialization")
    return _Compilation(executable.as_text() or "", get_peak_bytes(executable), resharding_count)


@contextlib.contextmanager
def _capture_stderr() -> Iterator[IO[bytes]]:
    """XLA warns from C++, on the file descriptor."""
    saved = os.dup(2)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), 2)
        try:
            yield file
        finally:
            os.dup2(saved, 2)
            os.close(saved)
