"""A sequence of identical blocks, scanned or unrolled, and their rematerialization."""

import functools
import operator
from typing import Any

import flax.linen as nn
import jax

from pmvla_jax.model.execution import ExecutionConfig

_POLICIES = {
    "products": jax.checkpoint_policies.save_only_these_names("matmul", "kernel", "inverse", "states"),
    "full": jax.checkpoint_policies.nothing_saveable,
}


@functools.cache
def apply_remat(module_class: Any, config: ExecutionConfig) -> Any:
    """Returns `module_class`, rematerialized as `config.remat` asks."""
    if config.remat == "none":
        return module_class
    return nn.remat(module_class, policy=_POLICIES[config.remat], prevent_cse=config.unroll)


class Stack(nn.Module):
    """`count` blocks, each called as `carry, output = block(carry, per_layer_input, shared_input)`.

    Scanned, the parameters and the per-layer inputs and outputs are stacked. Unrolled, the outputs are
    a list, and the per-layer inputs may contain lists in place of stacked arrays.
    """

    block_class: Any
    block_arguments: tuple[Any, ...]
    count: int
    execution_config: ExecutionConfig

    @nn.compact
    def __call__(self, carry: Any, per_layer_inputs: Any = None, shared_input: Any = None) -> tuple[Any, Any]:
        if self.execution_config.unroll:
            block = self.block_class(*self.block_arguments, parent=None)
            outputs = []
            for index in range(self.count):
                per_layer_input = jax.tree.map(operator.itemgetter(index), per_layer_inputs, is_leaf=_is_list)
                params = self.variables["params"][str(index)]
                carry, output = _apply_block(block, params, carry, per_layer_input, shared_input)
                outputs.append(output)
            return carry, outputs
        scanned_class = nn.scan(
            self.block_class,
            variable_axes={"params": 0, "intermediates": 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast),
            length=self.count,
            metadata_params={nn.PARTITION_NAME: "layers"},
            check_constancy_invariants=False,
        )
        return scanned_class(*self.block_arguments, name="stack")(carry, per_layer_inputs, shared_input)


def _is_list(node: object) -> bool:
    return isinstance(node, list)


# Under `jit` a block is traced, differentiated and lowered once for all layers. XLA inlines the calls.
@functools.partial(jax.jit, static_argnums=0)
def _apply_block(block: nn.Module, params: Any, *inputs: Any) -> Any:
    return block.apply({"params": params}, *inputs)
