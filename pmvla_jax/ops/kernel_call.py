"""Calling a library kernel, on each device's shard and with one trace for all layers.

JAX 0.11 compiles a Mosaic kernel anew, for several seconds, each time that it is traced. Here each pass has
its own `jit`, whose trace the layers share. The residuals can then also be tagged for rematerialization.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec
from jaxtyping import Array

Inputs = tuple[Array | None, ...]


@dataclasses.dataclass(frozen=True)
class KernelCall:
    function: Callable[..., Any]
    options: tuple[tuple[str, Any], ...]
    partition_specs: tuple[PartitionSpec, ...] | None  # Of the inputs. The outputs have the first.


def is_floating(x: Any) -> bool:
    """Returns whether the op input `x` is a floating-point array."""
    return x is not None and jnp.issubdtype(x.dtype, jnp.floating)


def call_kernel(call: KernelCall, *inputs: Array | None) -> Any:
    """Applies `call` to `inputs`. Its outputs and residuals have the checkpoint name "kernel"."""
    float_inputs = tuple(x if is_floating(x) else None for x in inputs)
    other_inputs = tuple(None if is_floating(x) else x for x in inputs)
    return _apply_with_vjp(call, float_inputs, other_inputs)


def _apply(call: KernelCall, float_inputs: Inputs, other_inputs: Inputs) -> Any:
    function: Callable[..., Any] = functools.partial(call.function, **dict(call.options))
    if specs := call.partition_specs:
        function = jax.shard_map(function, in_specs=specs, out_specs=specs[0], check_vma=False)
    return function(*(other if x is None else x for x, other in zip(float_inputs, other_inputs, strict=True)))


@functools.partial(jax.jit, static_argnums=0)
def _linearize(call: KernelCall, float_inputs: Inputs, other_inputs: Inputs) -> Any:
    return jax.vjp(lambda inputs: _apply(call, inputs, other_inputs), float_inputs)


def _run_forward(call: KernelCall, float_inputs: Inputs, other_inputs: Inputs) -> Any:
    return jax.tree.map(lambda x: checkpoint_name(x, "kernel"), _linearize(call, float_inputs, other_inputs))


@functools.partial(jax.jit, static_argnums=0)
def _run_backward(call: KernelCall, apply_vjp: Callable[..., Any], cotangents: Any) -> tuple[Inputs, None]:
    return apply_vjp(cotangents)[0], None


_apply_with_vjp = jax.custom_vjp(jax.jit(_apply, static_argnums=0), nondiff_argnums=(0,))
_apply_with_vjp.defvjp(_run_forward, _run_backward)
