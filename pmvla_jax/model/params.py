"""The parameter tree: its shapes and shardings, fresh values, and its unrolled form."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Key

from pmvla_jax.formats.architecture import Architecture
from pmvla_jax.formats.model_spec import ImageFormat
from pmvla_jax.formats.tensor_names import UNUSED, parameter_table
from pmvla_jax.inputs.batch import Batch, Budgets, Collator
from pmvla_jax.model.execution import ExecutionConfig
from pmvla_jax.model.sharding import make_partition_spec
from pmvla_jax.model.vla import PointmapVLA

Params = dict[str, Any]
FlatParams = dict[str, Any]  # Leaves by path, such as "backbone/embedding".

_STACK = "/stack/"


def flatten(tree: Params) -> FlatParams:
    return traverse_util.flatten_dict(tree, sep="/")


def unflatten(leaves: FlatParams) -> Params:
    return traverse_util.unflatten_dict(leaves, sep="/")


def is_kernel(path: str) -> bool:
    """Whether a parameter only ever enters products, and so may be held in their dtype."""
    return path.endswith("/kernel")


def may_be_rounded(path: str) -> bool:
    """Whether the products' dtype is enough for a parameter that does not train."""
    return is_kernel(path) or path == "backbone/embedding"


def abstract_parameters(architecture: Architecture, mesh: Mesh | None = None) -> FlatParams:
    """Float32 shapes, split over `mesh` if there is one."""
    leaves = {}
    for path, boxed in _boxed_shapes(architecture).items():
        shape = boxed.value.shape
        sharding = NamedSharding(mesh, make_partition_spec(boxed.names, shape, mesh.shape)) if mesh else None
        leaves[path] = jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)
    return leaves


def fresh_parameters(architecture: Architecture, wanted: FlatParams, seed: int) -> FlatParams:
    """Random values for the leaves of `wanted` alone, made in their shards."""

    def create(key: Key[Array, ""]) -> FlatParams:
        leaves = _initialise(architecture, key)
        return {path: leaves[path].value.astype(like.dtype) for path, like in wanted.items()}

    shardings = {path: like.sharding for path, like in wanted.items()}
    return jax.jit(create, out_shardings=shardings)(jax.random.key(seed)) if wanted else {}


def is_stacked(path: str) -> bool:
    """Returns whether the first axis of the parameter at `path` is the layer."""
    return _STACK in path


def get_layer_paths(path: str, num_layers: int) -> list[str]:
    """Returns the paths that the stacked parameter at `path` has in an unrolled model."""
    return [path.replace(_STACK, f"/{index}/") for index in range(num_layers)]


def unstack_layers(flat_params: FlatParams, layer_axis: int = 0) -> FlatParams:
    """Splits each stacked parameter of `flat_params` by layer, for `ExecutionConfig(unroll=True)`."""
    unrolled: FlatParams = {}
    for path, param in flat_params.items():
        if is_stacked(path):
            layers = jnp.unstack(param, axis=layer_axis)
            unrolled |= zip(get_layer_paths(path, len(layers)), layers, strict=True)
        else:
            unrolled[path] = param
    return unrolled


def unstack_abstract_layers(abstract_params: FlatParams) -> FlatParams:
    """Returns the shapes and shardings of `unstack_layers(abstract_params)`."""
    unrolled: FlatParams = {}
    for path, abstract in abstract_params.items():
        if not is_stacked(path):
            unrolled[path] = abstract
            continue
        sharding = abstract.sharding and abstract.sharding.update(
            spec=PartitionSpec(*abstract.sharding.spec[1:])
        )
        layer = jax.ShapeDtypeStruct(abstract.shape[1:], abstract.dtype, sharding=sharding)
        unrolled |= dict.fromkeys(get_layer_paths(path, abstract.shape[0]), layer)
    return unrolled


def stack_layers(unrolled: FlatParams, abstract_params: FlatParams) -> FlatParams:
    """Inverts `unstack_layers`, for the paths of `abstract_params`."""
    return {
        path: jnp.stack([unrolled[layer_path] for layer_path in get_layer_paths(path, abstract.shape[0])])
        if is_stacked(path)
        else unrolled[path]
        for path, abstract in abstract_params.items()
    }


@functools.cache
def _boxed_shapes(architecture: Architecture) -> FlatParams:
    return jax.eval_shape(functools.partial(_initialise, architecture), jax.random.key(0))


def _initialise(architecture: Architecture, key: Key[Array, ""]) -> FlatParams:
    side, expert = architecture.vision.token_side, architecture.expert
    batch = Collator.of(architecture, ImageFormat((side, side))).empty(
        1, Budgets(tokens=8, images=1, actions=1)
    )

    def touch_everything(vla: PointmapVLA, batch: Batch) -> None:
        features = vla(batch)
        if expert:
            vla.predict_velocity(batch, features, batch.actions[:, :, None], jnp.zeros((1, 1, 1)))

    model = PointmapVLA(architecture, ExecutionConfig("float32"))
    leaves = flatten(model.init(key, jax.tree.map(jnp.asarray, batch), method=touch_everything)["params"])
    for entry in parameter_table(architecture):
        if entry.path.startswith(UNUSED):
            axes = (*[None] * (len(entry.shape) - 1), "embed" if is_kernel(entry.path) else None)
            leaves[entry.path] = nn.LogicallyPartitioned(jnp.zeros(entry.shape), axes)
    return leaves
