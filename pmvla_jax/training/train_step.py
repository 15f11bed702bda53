"""The train step, for every stage and every mesh."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int, Key

from pmvla_jax.errors import InputError
from pmvla_jax.formats.architecture import Architecture
from pmvla_jax.inputs.batch import Batch
from pmvla_jax.model.compiler_options import get_compiler_options
from pmvla_jax.model.execution import ExecutionConfig
from pmvla_jax.model.layers import keep_row_major
from pmvla_jax.model.params import (
    FlatParams,
    Params,
    flatten,
    is_kernel,
    stack_layers,
    unflatten,
    unstack_abstract_layers,
    unstack_layers,
)
from pmvla_jax.model.vla import PointmapVLA
from pmvla_jax.training import objectives, optimizer
from pmvla_jax.training.objectives import Scalar
from pmvla_jax.training.recipe import Recipe
from pmvla_jax.training.trainable import peak_rate, run_parameters

Metrics = dict[str, Scalar]


# Checkpoints store the field names of these two.
class Progress(NamedTuple):
    step: Int[Array, ""]  # The number of batches seen.
    updates: Int[Array, ""]  # The number of those with a finite gradient. The schedule follows it.
    skipped_in_a_row: Int[Array, ""]


class TrainState(NamedTuple):
    params: Params
    moments: optax.OptState
    progress: Progress
    ema: Params | None


@dataclasses.dataclass(frozen=True, eq=False)
class Trainer:
    """The jitted functions of a run. Their batches have the shape (micro-batches, sequences, ...)."""

    recipe: Recipe
    architecture: Architecture
    mesh: Mesh
    has_token_loss: bool  # Whether the batches have answers or action tokens.
    platform: str = dataclasses.field(default_factory=jax.default_backend)

    @functools.cached_property
    def model(self) -> PointmapVLA:
        recipe = self.recipe
        config = ExecutionConfig(
            dtype=recipe.dtype,
            remat=recipe.remat or "products",
            unroll=bool(recipe.unroll),
            platform=self.platform,
            kernels=recipe.kernel_names,
            training=True,
            deterministic=recipe.deterministic,
            xla_options=tuple(recipe.xla_options.items()),
        )
        return PointmapVLA(self.architecture, config)

    @functools.cached_property
    def scanned_model(self) -> PointmapVLA:
        """The model for validation. It takes the stored parameters, and compiles quickly."""
        config = dataclasses.replace(self.model.execution_config, unroll=False, training=False)
        return PointmapVLA(self.architecture, config)

    @functools.cached_property
    def abstract_parameters(self) -> FlatParams:
        return run_parameters(self.recipe, self.architecture, self.mesh)

    @functools.cached_property
    def abstract_compute_params(self) -> FlatParams:
        """The parameters as `model` takes them: in the compute dtype, and by layer if it is unrolled."""
        abstract_params = {
            path: abstract.update(dtype=jnp.dtype(self.recipe.dtype)) if is_kernel(path) else abstract
            for path, abstract in self.abstract_parameters.items()
        }
        return unstack_abstract_layers(abstract_params) if self.recipe.unroll else abstract_params

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        """The optimizer state and the EMA are sharded like their parameters."""

        def add_sharding(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            # An optimizer nests the parameter tree in its state, so the last dict keys name the parameter.
            keys = [key.key for key in itertools.takewhile(lambda key: hasattr(key, "key"), reversed(path))]
            param = self.abstract_parameters.get("/".join(reversed(keys)))
            return leaf.update(
                sharding=param.sharding if param and param.shape == leaf.shape else self._replicated
            )

        shapes = jax.eval_shape(self._create_state, unflatten(self.abstract_parameters))
        return jax.tree.map_with_path(add_sharding, shapes)

    @functools.cached_property
    def step(self) -> Any:
        """`state, metrics = step(state, batch)`, which donates the old state."""
        return jax.jit(
            self._step,
            out_shardings=(self._state_shardings, self._replicated),
            donate_argnums=0,
            compiler_options=self._compiler_options,
        )

    @functools.cached_property
    def compute_gradients(self) -> Any:
        """`gradients, metrics = compute_gradients(compute_params, batch, step)`: a step with no update."""
        options = self._compiler_options
        return jax.jit(self._compute_gradients, compiler_options=options)

    @functools.cached_property
    def evaluate(self) -> Callable[[Params, Batch, int], Metrics]:
        """`evaluate(params, batch, batch_index)`: the losses without dropout. The index seeds the noise."""
        return jax.jit(self._evaluate, out_shardings=self._replicated)

    def create_state(self, flat_params: FlatParams) -> TrainState:
        """Returns the state at step 0. It donates `flat_params`."""
        create = jax.jit(self._create_state, out_shardings=self._state_shardings, donate_argnums=0)
        return create(unflatten(flat_params))

    @property
    def _compiler_options(self) -> dict[str, Any]:
        return get_compiler_options(self.model.execution_config, self.mesh.devices.flat[0].device_kind)

    @property
    def _replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def _state_shardings(self) -> TrainState:
        return jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)

    @functools.cached_property
    def _abstract_trainable(self) -> FlatParams:
        trainable = {path: x for path, x in self.abstract_parameters.items() if peak_rate(self.recipe, path)}
        if not trainable:
            raise InputError("Every part of the model has a learning rate of zero.")
        return trainable

    def _select_trainable(self, flat_params: FlatParams) -> Params:
        return unflatten({path: flat_params[path] for path in self._abstract_trainable})

    def _create_state(self, params: Params) -> TrainState:
        config = self.recipe.optimizer
        trainable = self._select_trainable(flatten(params))
        opt_state = optimizer.direction(config).init(trainable)
        progress = Progress(*jnp.zeros(3, jnp.int32))
        return TrainState(params, opt_state, progress, trainable if config.ema_decay else None)

    def _cast_kernels(self, params: Params) -> FlatParams:
        """Kernels are cast while still sharded, so that devices exchange them in the compute dtype."""
        return {
            path: param.astype(self.recipe.dtype) if is_kernel(path) else param
            for path, param in flatten(params).items()
        }

    def _make_sequence_keys(self, step: Int[Array, ""] | int, batch: Batch) -> Key[Array, "M B"]:
        key = jax.random.fold_in(jax.random.key(self.recipe.seed), step)
        shape = batch.tokens.shape[:2]
        return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(shape[0] * shape[1])).reshape(shape)

    def _compute_loss(
        self,
        flat_params: FlatParams,
        microbatch: Batch,
        keys: Array,
        counts: objectives.Counts,
        training: bool,
    ) -> tuple[Scalar, Metrics]:
        return objectives.loss(
            self.model if training else self.scanned_model,
            unflatten(flat_params),
            microbatch,
            keys,
            counts,
            self.recipe.loss,
            tokens=self.has_token_loss,
            dropout=training,
        )

    def _evaluate(self, params: Params, batch: Batch, batch_index: int) -> Metrics:
        flat_params = self._cast_kernels(params)
        counts = objectives.count(batch)
        return _sum_over_microbatches(
            lambda microbatch, keys: self._compute_loss(flat_params, microbatch, keys, counts, False)[1],
            batch,
            self._make_sequence_keys(batch_index, batch),
        )

    def _compute_gradients(
        self, compute_params: FlatParams, batch: Batch, step: Int[Array, ""]
    ) -> tuple[FlatParams, Metrics]:
        counts = objectives.count(batch)
        abstract = self._abstract_trainable
        abstract = unstack_abstract_layers(abstract) if self.recipe.unroll else abstract
        shardings = {path: param.sharding for path, param in abstract.items()}

        def differentiate(microbatch: Batch, keys: Array) -> tuple[FlatParams, Metrics]:
            def compute_loss(trainable: FlatParams) -> tuple[Scalar, Metrics]:
                return self._compute_loss(compute_params | trainable, microbatch, keys, counts, True)

            trainable = {path: compute_params[path] for path in abstract}
            gradients, metrics = jax.grad(compute_loss, has_aux=True)(trainable)
            if self.mesh.size > 1:
                gradients = jax.lax.with_sharding_constraint(gradients, shardings)
            return gradients, metrics

        gradients, metrics = _sum_over_microbatches(
            differentiate, batch, self._make_sequence_keys(step, batch)
        )
        return gradients, metrics | counts._asdict()

    def _step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        compute_params = self._cast_kernels(state.params)
        if self.recipe.unroll:
            compute_params = unstack_layers(compute_params)
        gradients, metrics = self._compute_gradients(compute_params, batch, state.progress.step)
        with jax.named_scope("optimizer"):
            return self._apply_finite_gradients(state, gradients, metrics)

    def _apply_finite_gradients(
        self, state: TrainState, gradients: FlatParams, metrics: Metrics
    ) -> tuple[TrainState, Metrics]:
        config = self.recipe.optimizer
        progress = state.progress
        gradients = optax.tree.cast(gradients, jnp.float32)
        norm = optax.tree.norm(gradients)
        if self.recipe.unroll:
            gradients = stack_layers(gradients, self._abstract_trainable)
            # A fused concatenation would split the update into one pass for each array of the state.
            gradients = {
                path: jax.lax.optimization_barrier(keep_row_major(gradient, self.model.execution_config))
                for path, gradient in gradients.items()
            }
        is_finite = jnp.isfinite(norm) & jnp.isfinite(metrics["loss"])
        rate_scale = optimizer.schedule(config, self.recipe.steps, progress.updates)
        clipped = optax.tree.scale(jnp.minimum(config.clip_norm / norm, 1), gradients)
        updated = self._apply_updates(state, clipped, rate_scale)
        # A select lets every buffer be updated in place, where a conditional would copy the state.
        state = jax.tree.map(
            lambda new, old: new if new is old else jnp.where(is_finite, new, old), updated, state
        )
        skipped_count = jnp.where(is_finite, 0, progress.skipped_in_a_row + 1)
        progress = Progress(progress.step + 1, progress.updates + is_finite, skipped_count)
        metrics |= {"grad_norm": norm, "rate_share": rate_scale, "skipped_in_a_row": skipped_count}
        return state._replace(progress=progress), metrics

    def _apply_updates(self, state: TrainState, gradients: FlatParams, rate_scale: Scalar) -> TrainState:
        config = self.recipe.optimizer
        flat_params = flatten(state.params)
        updates, opt_state = optimizer.direction(config).update(
            unflatten(gradients), state.moments, self._select_trainable(flat_params)
        )
        trained = optimizer.descend(self.recipe, flat_params, flatten(updates), rate_scale)  # type: ignore[arg-type]
        ema = None
        if config.ema_decay:
            # The decay starts low, or the average would stay close to the initial weights.
            update_count = state.progress.updates
            decay = jnp.minimum(config.ema_decay, (1 + update_count) / (10 + update_count))
            ema = jax.tree.map(lambda old, new: new + decay * (old - new), state.ema, unflatten(trained))
        return TrainState(unflatten(flat_params | trained), opt_state, state.progress, ema)


def _sum_over_microbatches(function: Callable[..., Any], *inputs: Any) -> Any:
    """Sums `function(*microbatch)` over the leading axis of `inputs`. Several terms are added in float32."""
    first_microbatch = jax.tree.map(lambda x: x[0], inputs)
    if len(jax.tree.leaves(inputs)[0]) == 1:
        return function(*first_microbatch)
    function = jax.jit(function)  # So that the shapes and the loop share one trace.
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape), jax.eval_shape(function, *first_microbatch))
    return jax.lax.scan(lambda total, x: (optax.tree.add(total, function(*x)), None), zeros, inputs)[0]
