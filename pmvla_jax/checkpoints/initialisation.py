"""A run's first weights: a checkpoint's, with fresh values only where the recipe names them."""

import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp

from pmvla_jax.checkpoints import safetensors_weights
from pmvla_jax.checkpoints.sources import Checkpoint
from pmvla_jax.errors import InputError, blaming
from pmvla_jax.formats import qwen
from pmvla_jax.formats.encoders import open_encoder_weights
from pmvla_jax.formats.model_spec import ModelSpec
from pmvla_jax.formats.tensor_files import require_shapes
from pmvla_jax.formats.tensor_names import parameter_table
from pmvla_jax.model.adapters import fresh_adapters, is_adapter
from pmvla_jax.model.params import FlatParams, abstract_parameters, fresh_parameters

# The authors' head transplant, as (axis, slots kept): position and rotation, and for actions the gripper.
_HEAD = {
    "expert/state_encoder/up/kernel": (1, 9),
    "expert/action_input/kernel": (1, 10),
    "expert/decoder/down/kernel": (0, 10),
    "expert/decoder/down/bias": (0, 10),
}
_EMBEDDING, _TOWER = "backbone/embedding", "pointmap_tower/"
_NEW_TOKEN_DEVIATION = 0.02


def initial_parameters(
    spec: ModelSpec,
    wanted: FlatParams,
    checkpoint: Checkpoint | None,
    fresh: Collection[str],
    seed: int,
    second_encoder: str | None = None,
) -> FlatParams:
    """`fresh` may hold "expert", if the checkpoint has none, and "head", for other state or action widths."""
    adapters = fresh_adapters({path: like for path, like in wanted.items() if is_adapter(path)}, seed)
    wanted = {path: like for path, like in wanted.items() if path not in adapters}
    tower = {path: like for path, like in wanted.items() if path.startswith(_TOWER)}
    rest = {path: like for path, like in wanted.items() if path not in tower}
    if checkpoint:
        values = _from_checkpoint(spec, rest if second_encoder else wanted, checkpoint, fresh, seed)
    else:
        values = fresh_parameters(spec.architecture, rest, seed)
    if second_encoder:
        values |= _second_encoder(spec, tower, second_encoder, seed)
    elif not checkpoint:
        values |= {
            path: jnp.array(values[path.replace(_TOWER, "rgb_tower/")], like.dtype)
            for path, like in tower.items()
        }
    return values | adapters


def _second_encoder(spec: ModelSpec, wanted: FlatParams, source: str, seed: int) -> FlatParams:
    published = [] if source in ("random", "linear") else parameter_table(spec.architecture)
    published = [entry for entry in published if entry.path in wanted and "/merger/" not in entry.path]
    values = {}
    if published:
        tensors = open_encoder_weights(source)
        with blaming(source):
            require_shapes(
                tensors.shapes,
                {name: shape for entry in published for name, shape in entry.tensors().items()},
            )
        values = {
            entry.path: safetensors_weights.load(tensors, entry, wanted[entry.path]) for entry in published
        }
    return values | fresh_parameters(
        spec.architecture, {path: wanted[path] for path in wanted if path not in values}, seed
    )


def _from_checkpoint(
    spec: ModelSpec, wanted: FlatParams, checkpoint: Checkpoint, fresh: Collection[str], seed: int
) -> FlatParams:
    stored = abstract_parameters(
        checkpoint.spec.architecture, getattr(wanted[_EMBEDDING].sharding, "mesh", None)
    )
    new = [path for path in wanted if path not in stored]
    resized = [path for path in wanted if path in stored and stored[path].shape != wanted[path].shape]
    if new and "expert" not in fresh:
        raise InputError(
            f'{checkpoint.folder} has no expert. To start a new one, add "expert" to model.fresh.'
        )
    allowed = {_EMBEDDING, *(_HEAD if "head" in fresh else ())}
    _refuse_misshapen([path for path in resized if path not in allowed], checkpoint.spec, spec)

    values = checkpoint.load(
        {path: stored[path].update(dtype=like.dtype) for path, like in wanted.items() if path in stored}
    )
    created = fresh_parameters(
        spec.architecture, {path: wanted[path] for path in new + resized if path != _EMBEDDING}, seed
    )
    for path in resized:
        like = wanted[path]
        if path == _EMBEDDING:
            # The first action ids land on the stock table's padding rows, which were never trained.
            axis, kept = 0, qwen.action_token_ids(spec.qwen_files).start
            draw = functools.partial(
                jax.nn.initializers.normal(_NEW_TOKEN_DEVIATION), shape=like.shape, dtype=like.dtype
            )
            created[path] = jax.jit(draw, out_shardings=like.sharding)(jax.random.key(seed))
        else:
            axis, kept = _HEAD[path]
        leading = (*[slice(None)] * axis, slice(min(kept, like.shape[axis], stored[path].shape[axis])))
        copy = jax.jit(lambda new, old, at=leading: new.at[at].set(old[at]), out_shardings=like.sharding)
        created[path] = copy(created[path], values[path])
    return values | created


def _refuse_misshapen(paths: list[str], stored: ModelSpec, wanted: ModelSpec) -> None:
    found, needed = (
        {
            name: shape
            for entry in parameter_table(spec.architecture)
            if entry.path in paths
            for name, shape in entry.tensors().items()
        }
        for spec in (stored, wanted)
    )
    with blaming('For other state or action widths, add "head" to model.fresh'):
        require_shapes(found, needed)
