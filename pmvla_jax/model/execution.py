"""How the model runs. None of these settings changes its results beyond rounding."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array

from pmvla_jax.model.sharding import get_local_shape, make_partition_spec
from pmvla_jax.ops.kernel_selection import OpCall, select_implementation
from pmvla_jax.ops.op import KERNEL_NAMES, Op

# What the backward pass saves of a layer: everything, its matmul outputs, or only its input.
Remat = Literal["none", "products", "full"]


@dataclasses.dataclass(frozen=True)
class ExecutionConfig:
    dtype: str = "bfloat16"  # The compute dtype: of matmuls, and of the activations between them.
    remat: Remat = "none"
    unroll: bool = False  # Each layer has separate parameters (see `unstack_layers`) instead of a scan.
    rope_dtype: str = "float32"  # Of RoPE's frequencies. The authors evaluate with bfloat16.
    platform: str = dataclasses.field(default_factory=jax.default_backend)
    kernels: tuple[str, ...] = KERNEL_NAMES  # The library kernels that ops may use.
    training: bool = False  # Whether kernels and compiler options must suit a backward pass.
    deterministic: bool = False  # Whether a GPU avoids atomic additions, whose order varies.
    return_cache: bool = False  # Whether the backbone returns the caches that decoding continues from.
    xla_options: tuple[tuple[str, Any], ...] = ()  # These override the default compiler options.


def apply_op(op: Op, config: ExecutionConfig, *inputs: Array | None, **options: Any) -> Any:
    """Applies `op` to `inputs`, with the best implementation that `config` allows and the device passes."""
    if config.dtype != "bfloat16":
        return op(*inputs, **options)
    mesh = jax.sharding.get_abstract_mesh()
    specs = None if mesh.empty or mesh.size == 1 else _make_input_specs(op, inputs, mesh.shape)
    local_inputs = tuple(
        None if x is None else jax.ShapeDtypeStruct(get_local_shape(x.shape, spec, mesh.shape), x.dtype)
        for x, spec in zip(inputs, specs or [PartitionSpec()] * len(inputs), strict=True)
    )
    call = OpCall(op, local_inputs, config.platform, config.training, tuple(options.items()))
    implementation = select_implementation(call, config.kernels)
    return op(*inputs, implementation=implementation, partition_specs=specs, **options)


def _make_input_specs(
    op: Op, inputs: Sequence[Array | None], mesh_shape: Mapping[str, int]
) -> tuple[PartitionSpec, ...]:
    """Heads are sharded only if those of every input divide evenly, which key-value heads may not."""
    pairs = list(zip(inputs, op.input_axes, strict=True))
    head_counts = [x.shape[axes.index("heads")] for x, axes in pairs if x is not None and "heads" in axes]
    (head_spec,) = make_partition_spec(("heads",), (math.gcd(*head_counts),), mesh_shape)
    return tuple(
        PartitionSpec()
        if x is None
        else make_partition_spec(
            [a if head_spec or a != "heads" else None for a in axes], x.shape, mesh_shape
        )
        for x, axes in pairs
    )
