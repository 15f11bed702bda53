"""Benchmarks of the train step, at the shapes of the shipped recipes."""

import dataclasses
import time
from typing import Any

import jax
import numpy as np

from pmvla_jax.bench.devices import create_random_params, get_device_memory
from pmvla_jax.bench.measurement import Results, TimingFunction, measure
from pmvla_jax.bench.profiling import profile_call
from pmvla_jax.bench.recipe_batches import make_recipe_batch
from pmvla_jax.bench.workload import ARCHITECTURES, Settings, make_model_spec, make_training_batch
from pmvla_jax.formats.architecture import Architecture
from pmvla_jax.inputs.batch import Batch
from pmvla_jax.inputs.processor import Processor
from pmvla_jax.training import objectives
from pmvla_jax.training.execution_choice import StepShape, list_fitting_executions
from pmvla_jax.training.flops import training_flops
from pmvla_jax.training.mesh import RowPlacement, make_mesh
from pmvla_jax.training.planning.workload import workload
from pmvla_jax.training.recipe import Recipe, load_recipe
from pmvla_jax.training.train_step import Trainer

_HOST_DEVICES = 8
_CPU_EXAMPLES = 2


def prepare_gradient(settings: Settings) -> TimingFunction:
    """Times the forward and backward passes of `settings.rows` examples, as the PyTorch baseline does."""
    spec = make_model_spec(settings)
    batch = make_training_batch(Processor(spec), settings, settings.rows)
    recipe = load_recipe(
        "libero", {"batch_size": settings.rows, "dtype": settings.dtype} | settings.overrides
    )
    return _prepare_step("gradient", recipe, spec.architecture, batch, settings, with_optimizer=False)


def prepare_recipe(name: str, recipe_name: str, settings: Settings) -> TimingFunction:
    """Times a step of the shipped recipe `recipe_name`, on a typical batch.

    `finetune` is a complete step, if the optimizer state fits one device. The others are one device's
    work on a host of eight, without the optimizer, which such a host shards.
    """
    recipe = load_recipe(recipe_name, {"dtype": settings.dtype} | settings.overrides)
    batch_size = recipe.batch_size if name == "finetune" else recipe.batch_size // _HOST_DEVICES
    model = dataclasses.replace(recipe.model, architecture=ARCHITECTURES[settings.size])
    data = recipe.data
    if jax.default_backend() == "cpu":
        batch_size = _CPU_EXAMPLES
        data = dataclasses.replace(data, examples_per_row=min(data.examples_per_row, _CPU_EXAMPLES))
    recipe = dataclasses.replace(recipe, init_from=None, batch_size=batch_size, model=model, data=data)
    typical = workload(recipe)
    batch = make_recipe_batch(recipe, typical)
    return _prepare_step(name, recipe, typical.architecture, batch, settings, name == "finetune")


def _prepare_step(
    name: str,
    recipe: Recipe,
    architecture: Architecture,
    batch: Batch,
    settings: Settings,
    with_optimizer: bool,
) -> TimingFunction:
    start = time.perf_counter()
    mesh = make_mesh(recipe, jax.local_devices()[:1])
    shape = StepShape(architecture, batch, has_token_loss=bool(batch.targets.any()), mesh_shape=(1, 1, 1))
    platform = jax.default_backend()
    with_optimizer = with_optimizer and shape.estimate_state_bytes(recipe) < 0.9 * get_device_memory()
    if not with_optimizer:  # This optimizer's state is negligible, which leaves the memory to activations.
        recipe = dataclasses.replace(
            recipe, optimizer=dataclasses.replace(recipe.optimizer, kind="adafactor")
        )
    memory = None if platform == "cpu" else get_device_memory()
    recipe = list_fitting_executions(recipe, shape, platform, memory)[0]
    trainer = Trainer(recipe, architecture, mesh, shape.has_token_loss)
    placement = RowPlacement.of(recipe, mesh)
    device_batch = placement.place(batch)
    with jax.set_mesh(mesh):
        if with_optimizer:
            compiled = trainer.step.lower(trainer.abstract_state, device_batch).compile()
        else:
            compiled = trainer.compute_gradients.lower(
                trainer.abstract_compute_params, device_batch, 0
            ).compile()
    compile_seconds = time.perf_counter() - start
    counts = objectives.count(batch).numbers()
    description = (
        f"{' x '.join(map(str, device_batch.tokens.shape))} tokens, remat {recipe.remat}, "
        f"{'unrolled' if recipe.unroll else 'scanned'}, "
        f"{'with' if with_optimizer else 'without'} the optimizer"
    )

    def run_timing() -> Results:
        if with_optimizer:
            state = trainer.create_state(create_random_params(trainer.abstract_parameters))
        else:
            compute_params = create_random_params(trainer.abstract_compute_params)

        def run_step() -> Any:
            nonlocal state
            if not with_optimizer:
                return jax.block_until_ready(compiled(compute_params, device_batch, 0))
            state, metrics = jax.block_until_ready(compiled(state, device_batch))
            return None, metrics

        measurement = measure(run_step, description, int(counts["examples"]))
        if not np.isfinite(loss := float(run_step()[1]["loss"])):
            raise ArithmeticError(f"the loss is {loss}")
        measurement = dataclasses.replace(
            measurement,
            first_seconds=compile_seconds,
            flops=training_flops(recipe, architecture, batch.images.shape[2:4], counts),
            profile=profile_call(run_step, compiled.as_text() or "", settings.profile_path),
        )
        return {name: measurement}

    return run_timing
