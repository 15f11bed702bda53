"""A fingerprint of a policy's settings and weights. Evaluation results store it, so its value is fixed."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from pmvla_jax.formats.model_spec import ModelSpec
from pmvla_jax.model.params import FlatParams, get_layer_paths, is_stacked, unflatten


def compute_fingerprint(spec: ModelSpec, flat_params: FlatParams) -> str:
    """Hashes `spec` and a checksum of each layer's parameters, in the order of their unrolled paths."""
    checksums = jax.device_get(_compute_checksums(flat_params))
    for path in [path for path in checksums if is_stacked(path)]:
        per_layer = checksums.pop(path)
        checksums |= zip(get_layer_paths(path, len(per_layer)), per_layer, strict=True)
    ordered = jax.tree.leaves(unflatten(checksums))
    return hashlib.sha256(repr(spec).encode() + np.array(ordered).tobytes()).hexdigest()[:16]


@jax.jit
def _compute_checksums(flat_params: FlatParams) -> FlatParams:
    return {path: _compute_checksum(param, is_stacked(path)) for path, param in flat_params.items()}


def _compute_checksum(param: Array, per_layer: bool) -> UInt32[Array, "*layers"]:
    bits = param.reshape(*param.shape[: int(per_layer)], -1).view(f"uint{8 * param.dtype.itemsize}")
    return jnp.sum(bits.astype(jnp.uint32) * (2 * jnp.arange(bits.shape[-1], dtype=jnp.uint32) + 1), axis=-1)
