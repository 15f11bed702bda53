"""Low-rank adapters (LoRA). Beside a `kernel`, the leaves `adapter_out @ adapter_in` are added to it.

`Linear` applies them where it finds them. Whatever loads a run's weights gets them merged.
"""

import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Key

from pmvla_jax.model.layers import LORA_NAMES, make_uniform_init
from pmvla_jax.model.params import FlatParams, is_kernel


def is_adapter(path: str) -> bool:
    return path.endswith(LORA_NAMES)


def adapter_paths(kernel: str) -> list[str]:
    return [kernel.removesuffix("kernel") + name for name in LORA_NAMES]


def adapter_shapes(leaves: FlatParams, rank: int, parts: Collection[str]) -> FlatParams:
    """For the kernels of those parts' layers. Each is split like its side of the kernel."""
    shapes = {}
    for path, like in leaves.items():
        if is_kernel(path) and "/stack/" in path and path.split("/")[0] in parts:
            (layers, outputs, inputs), (first, second) = like.shape, adapter_paths(path)
            shapes[first] = _split_like(like, (layers, rank, inputs), axis=2)
            shapes[second] = _split_like(like, (layers, outputs, rank), axis=1)
    return shapes


def fresh_adapters(wanted: FlatParams, seed: int) -> FlatParams:
    """Their products are zero, so the model starts as it was."""

    def create(key: Key[Array, ""]) -> FlatParams:
        return {
            path: make_uniform_init(like.shape[-1])(jax.random.fold_in(key, index), like.shape)
            if path.endswith(LORA_NAMES[0])
            else jnp.zeros(like.shape)
            for index, (path, like) in enumerate(wanted.items())
        }

    shardings = {path: like.sharding for path, like in wanted.items()}
    return jax.jit(create, out_shardings=shardings)(jax.random.key(seed)) if wanted else {}


@functools.partial(jax.jit, donate_argnums=0)
def merge(
    kernel: Float[Array, "L out in"], first: Float[Array, "L rank in"], second: Float[Array, "L out rank"]
) -> Float[Array, "L out in"]:
    return (kernel + jnp.matmul(second, first, precision="highest")).astype(kernel.dtype)


def _split_like(kernel: jax.ShapeDtypeStruct, shape: tuple[int, ...], axis: int) -> jax.ShapeDtypeStruct:
    sharding = kernel.sharding
    if isinstance(sharding, NamedSharding):
        sharding = sharding.update(spec=PartitionSpec(*[None] * axis, sharding.spec[axis]))
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)
