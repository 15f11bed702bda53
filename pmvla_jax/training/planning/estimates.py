"""Estimates of a step's time and collectives, and advice for a job that does not fit."""

import dataclasses
from collections.abc import Iterator

from pmvla_jax.training.execution_choice import StepShape, list_fitting_executions
from pmvla_jax.training.hardware import Hardware
from pmvla_jax.training.planning.programs import ProgramCounts
from pmvla_jax.training.recipe import MeshConfig, Recipe

# Assumptions, which no timed step has calibrated. The first two are fractions of the vendor's peaks.
_MATMUL_EFFICIENCY = 0.68
_BANDWIDTH_EFFICIENCY = 0.75
_SECONDS_PER_KERNEL = 1.5e-6
_EXPOSED_COLLECTIVE_FRACTION = 0.5

# Without a compiler: ratios to the model FLOPs, from the `libero` step compiled with scanned layers.
_HARDWARE_FLOPS_RATIO = {"none": 1.08, "products": 1.08, "full": 1.42}
_ELEMENTWISE_BYTES_PER_FLOP = 4.5e-3
_KERNELS_PER_MICROBATCH = 15_000


def estimate_step_seconds(counts: ProgramCounts, hardware: Hardware) -> float:
    """Adds the times of the matmuls, the other kernels, their launches and the exposed collectives."""
    return (
        counts.matmul_flops / (_MATMUL_EFFICIENCY * hardware.flops)
        + counts.elementwise_bytes / (_BANDWIDTH_EFFICIENCY * hardware.bandwidth)
        + counts.kernels * _SECONDS_PER_KERNEL
        + _EXPOSED_COLLECTIVE_FRACTION * sum(counts.collective_bytes.values()) / hardware.link
    )


def estimate_counts(recipe: Recipe, shape: StepShape, model_flops: float) -> ProgramCounts:
    """Estimates the counts of a step without compiling it. `model_flops` are one device's."""
    replica, fsdp, tensor = shape.mesh_shape
    accumulation = recipe.accumulation or 1
    dtype_name, item_size = ("bf16", 2) if recipe.dtype == "bfloat16" else ("f32", 4)
    total_bytes, trained_bytes = (item_size * accumulation * n / tensor for n in shape.count_params(recipe))
    collective_bytes = {
        "all-gather": 2 * total_bytes * (fsdp > 1),
        "reduce-scatter": trained_bytes * (fsdp > 1),
        "all-reduce": trained_bytes / fsdp * (replica > 1),
    }
    elementwise_bytes = _ELEMENTWISE_BYTES_PER_FLOP * model_flops
    return ProgramCounts(
        matmul_flops=_HARDWARE_FLOPS_RATIO[recipe.remat or "products"] * model_flops,
        kernels=_KERNELS_PER_MICROBATCH * accumulation,
        moved_bytes=elementwise_bytes,
        elementwise_bytes=elementwise_bytes,
        collective_bytes={f"{name} {dtype_name}": size for name, size in collective_bytes.items() if size},
        blocking_collective_bytes=0,
    )


def make_advice(recipe: Recipe, shape: StepShape, platform: str, memory: float) -> str:
    """Returns the cheapest changes to `recipe` that are estimated to fit `memory` bytes."""
    for changed_recipe, changed_shape, overrides in _list_changes(recipe, shape):
        execution = list_fitting_executions(changed_recipe, changed_shape, platform, memory)[0]
        if overrides and changed_shape.estimate_peak_bytes(execution) <= memory:
            return f"Try {' '.join(f'--config.{key}={value}' for key, value in overrides.items())}"
    return "Use more devices or a smaller model, or train adapters: --config.lora.rank=32"


def _list_changes(recipe: Recipe, shape: StepShape) -> Iterator[tuple[Recipe, StepShape, dict[str, object]]]:
    """The changes that do not affect the results come first."""
    fixed_keys = [key for key in ("accumulation", "device_tokens", "remat") if getattr(recipe, key)]
    recipe = dataclasses.replace(recipe, accumulation=None, device_tokens=None, remat=None)
    replica, fsdp, tensor = shape.mesh_shape
    for optimizer_type in dict.fromkeys((recipe.optimizer.kind, "adafactor")):
        for replica_count in dict.fromkeys((replica, 1)):
            mesh_shape = (replica_count, replica * fsdp // replica_count, tensor)
            overrides: dict[str, object] = dict.fromkeys(fixed_keys)
            if replica_count != replica:
                overrides |= {"mesh.replica": 1, "mesh.fsdp": mesh_shape[1]}
            if optimizer_type != recipe.optimizer.kind:
                overrides["optimizer.kind"] = optimizer_type
            optimizer = dataclasses.replace(recipe.optimizer, kind=optimizer_type)  # type: ignore[arg-type]
            changed = dataclasses.replace(recipe, optimizer=optimizer, mesh=MeshConfig(*mesh_shape))
            yield changed, dataclasses.replace(shape, mesh_shape=mesh_shape), overrides
