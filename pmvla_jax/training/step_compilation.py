"""Compiling the fastest train step that fits the devices."""

import dataclasses
import logging

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from pmvla_jax.training.execution_choice import StepShape, describe_execution, list_fitting_executions
from pmvla_jax.training.hardware import GIB
from pmvla_jax.training.mesh import RowPlacement
from pmvla_jax.training.startup import Run
from pmvla_jax.training.train_step import Trainer

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class CompiledStep:
    trainer: Trainer
    placement: RowPlacement
    executable: jax.stages.Compiled


def compile_step(run: Run, mesh: Mesh) -> CompiledStep:
    """Compiles the step of `run`. If it needs more memory than estimated, the next setting is tried."""
    processor = run.rows.processor
    empty_batch = processor.collator.empty(1, run.rows.budgets)
    replica, fsdp, tensor = mesh.shape.values()
    shape = StepShape(processor.spec.architecture, empty_batch, run.has_token_loss, (replica, fsdp, tensor))
    memory = _get_device_memory()
    for recipe in list_fitting_executions(run.recipe, shape, jax.default_backend(), memory):
        trainer = Trainer(recipe, shape.architecture, mesh, run.has_token_loss)
        placement = RowPlacement.of(recipe, mesh)
        log.info("Compiling the step: %s", describe_execution(recipe))
        with jax.set_mesh(mesh):
            executable = trainer.step.lower(trainer.abstract_state, placement.abstract(empty_batch)).compile()
        if memory is None:
            break
        peak_bytes = get_peak_bytes(executable)
        log.info("The step needs %.1f of each device's %.1f GiB", peak_bytes / GIB, memory / GIB)
        if peak_bytes <= memory:
            break
    if (padding := placement.shape[0] * placement.shape[1] - recipe.rows) > 0:
        log.warning(
            "The devices do not divide the %d rows, so %d empty ones are added.", recipe.rows, padding
        )
    return CompiledStep(trainer, placement, executable)


def get_peak_bytes(executable: jax.stages.Compiled) -> int:
    """Returns the memory that one device needs to run `executable`."""
    memory = executable.memory_analysis()
    assert memory is not None
    resident_bytes = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return resident_bytes + memory.temp_size_in_bytes


def _get_device_memory() -> float | None:
    """Returns the smallest device's bytes, so that all hosts compile the same step. A CPU reports none."""
    if not (stats := jax.local_devices()[0].memory_stats()):
        return None
    # In GiB, since JAX exchanges 32-bit numbers.
    return float(multihost_utils.process_allgather(np.float32(stats["bytes_limit"] / GIB)).min()) * GIB
