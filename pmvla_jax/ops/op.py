"""An operation with a reference implementation in plain JAX, and library kernels with the same signature."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Int

from pmvla_jax.errors import unknown
from pmvla_jax.ops.kernel_call import KernelCall, call_kernel

REFERENCE = "reference"
KernelName = Literal["cudnn", "hopper", "splash", "tokamax"]
KERNEL_NAMES: tuple[KernelName, ...] = get_args(KernelName)

LogicalAxes = tuple[str | None, ...]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A library's implementation of an `Op`, for bfloat16."""

    name: KernelName
    platform: str
    function: Callable[..., Any]
    # Given abstract inputs, whether the library is installed and is faster than the reference for them.
    is_applicable: Callable[..., bool]


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """A function of positional arrays, whose first input and outputs have the axes (batch, time, heads)."""

    name: str
    reference: Callable[..., Any]
    kernels: tuple[Kernel, ...]
    input_axes: tuple[LogicalAxes, ...]  # The axes along which the op is independent, for sharding.
    # Given a random generator and abstract inputs, yields the inputs on which kernels are validated.
    make_test_inputs: Callable[..., Iterator[tuple[np.ndarray | None, ...]]]

    def __call__(
        self,
        *inputs: Any,
        implementation: str = REFERENCE,
        partition_specs: tuple[PartitionSpec, ...] | None = None,
        **options: Any,
    ) -> Any:
        """Applies the op to `inputs`. `implementation` is "reference" or the name of one of `kernels`.

        XLA cannot partition a kernel, so on a mesh each device calls it on its shard of `partition_specs`.
        """
        if implementation == REFERENCE:
            return self.reference(*inputs, **options)
        functions: dict[str, Callable[..., Any]] = {kernel.name: kernel.function for kernel in self.kernels}
        if implementation not in functions:
            raise unknown(f"{self.name} implementation", implementation, [REFERENCE, *functions])
        call = KernelCall(functions[implementation], tuple(options.items()), partition_specs)
        return call_kernel(call, *inputs)


def make_test_segment_ids(rng: np.random.Generator, shape: tuple[int, ...]) -> Int[np.ndarray, "B T"]:
    """Returns one segment in the even sequences, and about four in the odd ones."""
    segment_ids = 1 + np.cumsum(rng.random(shape) < 3 / shape[1], axis=1, dtype=np.int32)
    # The next sequence starts with the same id, which exposes state that leaks between sequences.
    segment_ids[::2] = 1
    return segment_ids
