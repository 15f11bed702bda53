"""The parameters of a policy, rearranged once at load time so that a prediction launches fewer kernels."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pmvla_jax.formats.model_spec import ImageFormat
from pmvla_jax.model.adapters import is_adapter
from pmvla_jax.model.layers import get_merged_name
from pmvla_jax.model.params import FlatParams, Params, unflatten, unstack_layers
from pmvla_jax.model.vision import PATCH_EMBEDDING, PatchEmbedding, compute_patch_embedding
from pmvla_jax.model.vla import EULER_MODULATIONS, STACKED_TOWERS, PointmapVLA

_TOWERS = ("rgb_tower", "pointmap_tower")
_MERGED_PROJECTIONS = (("gate", "up"), ("qkvz", "gates"))


def prepare_inference_params(model: PointmapVLA, flat_params: FlatParams, images: ImageFormat) -> Params:
    """Returns the parameters of the unrolled `model`, for `images`.

    It empties `flat_params` as it proceeds, so that the device never contains two copies of the weights.
    """
    # Checkpoints load with LoRA merged. Separate adapters belong to the layers as they are stored.
    has_adapters = any(map(is_adapter, flat_params))
    if not has_adapters:
        _merge_projections(flat_params)
    has_equal_towers = model.architecture.encoder is None
    for tower in _TOWERS if has_equal_towers else _TOWERS[:1]:
        stored = (flat_params.pop(f"{tower}/{name}") for name in ("patch_weights", "patch_bias", "positions"))
        flat_params[f"{tower}/{PATCH_EMBEDDING}"] = _precompute_patch_embedding(model, images.canvas, *stored)
    # Stacked towers run as batched matmuls, which a CPU computes more slowly.
    is_accelerator = model.execution_config.platform != "cpu"
    if is_accelerator and has_equal_towers and images.geometry != "none" and not has_adapters:
        _stack_towers(flat_params)
    unrolled: FlatParams = {}
    for path in list(flat_params):
        layer_axis = int(path.startswith(f"{STACKED_TOWERS}/"))
        unrolled |= jax.block_until_ready(unstack_layers({path: flat_params.pop(path)}, layer_axis))
    params = unflatten(unrolled)
    if model.architecture.expert:
        params[EULER_MODULATIONS] = _precompute_modulations(model, {"expert": params["expert"]})
    return params


def _merge_projections(flat_params: FlatParams) -> None:
    """Concatenates the kernels of layers that have the same input."""
    for names in _MERGED_PROJECTIONS:
        suffix = f"/{names[0]}/kernel"
        for parent in [path.removesuffix(suffix) for path in flat_params if path.endswith(suffix)]:
            kernels = [flat_params.pop(f"{parent}/{name}/kernel") for name in names]
            merged = jax.block_until_ready(jnp.concatenate(kernels, axis=-2))
            flat_params[f"{parent}/{get_merged_name(names)}/kernel"] = merged


def _stack_towers(flat_params: FlatParams) -> None:
    prefix = f"{_TOWERS[0]}/"
    for name in [path.removeprefix(prefix) for path in flat_params if path.startswith(prefix)]:
        pair = [flat_params.pop(f"{tower}/{name}") for tower in _TOWERS]
        flat_params[f"{STACKED_TOWERS}/{name}"] = jax.tree.map(lambda *arrays: jnp.stack(arrays), *pair)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _precompute_patch_embedding(
    model: PointmapVLA, image_size: tuple[int, int], *stored: jax.Array
) -> PatchEmbedding:
    vision = model.architecture.vision
    grid = (image_size[0] // vision.patch, image_size[1] // vision.patch)
    weights, bias, position_table = stored
    kernel, offsets = compute_patch_embedding(weights, bias, position_table, grid, vision.merge)
    return PatchEmbedding(kernel.astype(model.execution_config.dtype), offsets)


@functools.partial(jax.jit, static_argnums=0)
def _precompute_modulations(model: PointmapVLA, params: Params) -> Any:
    return model.apply({"params": params}, method=PointmapVLA.compute_euler_modulations)
