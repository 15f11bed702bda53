"""Layers that the towers, the backbone and the action expert share."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Bool, Float, Int

from pmvla_jax.model.execution import ExecutionConfig, apply_op
from pmvla_jax.model.sharding import constrain
from pmvla_jax.ops.attention import attention

Initializer = Callable[..., Array]

LORA_NAMES = ("adapter_in", "adapter_out")  # The stored names of lora_a and lora_b.
# JAX 0.10 cannot partition a layout constraint, so it would gather the array on every device.
CAN_PIN_LAYOUTS = jax.__version_info__ >= (0, 11, 2)
_MAX_CPU_TRANSPOSED_ROWS = 48


def create_param(
    module: nn.Module, name: str, init: Initializer, shape: Sequence[int], *axes: str | None
) -> Array:
    """Declares a float32 parameter of `module`. `axes` are the logical names of its leading axes."""
    names = (*axes, *[None] * (len(shape) - len(axes)))
    partitioned: Initializer = nn.with_logical_partitioning(init, names)  # type: ignore[assignment]
    return module.param(name, partitioned, tuple(shape), jnp.float32)


def make_uniform_init(fan_in: int, gain: float = 1.0) -> Initializer:
    """Returns PyTorch's default initializer for a linear layer, which the authors use, times `gain`."""
    return functools.partial(jax.random.uniform, minval=-gain * fan_in**-0.5, maxval=gain * fan_in**-0.5)


def project(
    x: Float[Array, "*b in"], kernel: Float[Array, "out in"], config: ExecutionConfig
) -> Float[Array, "*b out"]:
    """Multiplies `x` by the transpose of `kernel`, in `config.dtype`."""
    x = x.astype(config.dtype)
    kernel = kernel.astype(config.dtype)
    if config.platform == "cpu":
        return _project_on_cpu(x, kernel, config)
    x = keep_row_major(x, config)
    return keep_row_major(jnp.einsum("...i,oi->...o", x, kernel, preferred_element_type=config.dtype), config)


def keep_row_major(x: Array, config: ExecutionConfig) -> Array:
    """Pins the layout of `x` and of its cotangent in GPU training.

    A weight that is gathered along its second axis is column-major, and XLA would propagate that to the
    activations, and then transpose them around every kernel.
    """
    if config.platform != "gpu" or not config.training or not CAN_PIN_LAYOUTS:
        return x
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def _project_on_cpu(
    x: Float[Array, "*b in"], kernel: Float[Array, "out in"], config: ExecutionConfig
) -> Float[Array, "*b out"]:
    row_count = math.prod(x.shape[:-1])
    # XLA's fast bfloat16 matmul needs a float32 result and at least two rows.
    if config.dtype == "bfloat16" and row_count == 1:
        return jax.lax.optimization_barrier(project(jnp.stack([x, jnp.zeros_like(x)]), kernel, config))[0]
    # XLA repacks the second operand on every call, which in float32 costs more than a matmul of few rows.
    if config.dtype == "float32" and not config.training and 1 < row_count <= _MAX_CPU_TRANSPOSED_ROWS:
        return jnp.moveaxis(jax.lax.optimization_barrier(jnp.inner(kernel, x)), 0, -1)
    return jnp.einsum("...i,oi->...o", x, kernel, preferred_element_type=jnp.float32)


def attend(
    config: ExecutionConfig,
    query: Float[Array, "B T H e"],
    key: Float[Array, "B S G e"],
    value: Float[Array, "B S G e"],
    *,
    mask: Bool[Array, "B #T S"] | None = None,
    segment_ids: Int[Array, "B T"] | None = None,
) -> Float[Array, "B T H e"]:
    """Attends under `mask`, or causally within each of `segment_ids`."""
    return apply_op(attention, config, query, key, value, mask, segment_ids)


class Linear(nn.Module):
    """A linear layer whose kernel is (outputs, inputs), as checkpoints store it."""

    features: int
    execution_config: ExecutionConfig
    column_parallel: bool  # Whether tensor parallelism shards the outputs rather than the inputs.
    use_bias: bool = True
    init_gain: float = 1.0

    @nn.compact
    def __call__(self, x: Float[Array, "B *b in"]) -> Float[Array, "B *b out"]:
        config = self.execution_config
        init = make_uniform_init(x.shape[-1], self.init_gain)
        axes = ("heads", "embed") if self.column_parallel else ("embed", "heads")
        y = project(x, create_param(self, "kernel", init, (self.features, x.shape[-1]), *axes), config)
        if self.has_variable("params", LORA_NAMES[0]):
            lora_a, lora_b = (self.variables["params"][name] for name in LORA_NAMES)
            y += project(checkpoint_name(project(x, lora_a, config), "matmul"), lora_b, config)
        if self.use_bias:
            y += create_param(self, "bias", init, (self.features,)).astype(y.dtype)
        output_axis = "heads" if self.column_parallel else None
        y = constrain(y.astype(config.dtype), "batch", *[None] * (y.ndim - 2), output_axis)
        return checkpoint_name(y, "matmul")


def get_merged_name(names: Sequence[str]) -> str:
    """Returns the name of the layer whose kernel concatenates those of the layers `names`."""
    return "+".join(names)


def project_jointly(
    module: nn.Module, x: Float[Array, "B *b in"], features: Mapping[str, int], config: ExecutionConfig
) -> list[Array]:
    """Applies the bias-free layers that `features` names to `x`, in one matmul if they are merged."""
    make_linear = functools.partial(Linear, execution_config=config, column_parallel=True, use_bias=False)
    merged_name = get_merged_name(list(features))
    if not module.has_variable("params", merged_name):
        return [make_linear(count, name=name)(x) for name, count in features.items()]
    *split_indices, total = itertools.accumulate(features.values())
    return jnp.split(make_linear(total, name=merged_name)(x), split_indices, axis=-1)


def make_output_projection(hidden_size: int, config: ExecutionConfig, name: str) -> Linear:
    """Returns a residual branch's last layer. It starts small, so that the embeddings dominate at first."""
    return Linear(hidden_size, config, column_parallel=False, use_bias=False, init_gain=0.1, name=name)


class Mlp(nn.Module):
    intermediate_size: int
    features: int
    activation: Callable[[Array], Array]
    execution_config: ExecutionConfig
    activation_dtype: str = "float32"

    @nn.compact
    def __call__(
        self, x: Float[Array, "B *b in"], dropout: Callable[[Array], Array] = lambda x: x
    ) -> Float[Array, "B *b out"]:
        hidden = Linear(self.intermediate_size, self.execution_config, column_parallel=True, name="up")(x)
        hidden = dropout(self.activation(hidden.astype(self.activation_dtype)))
        return Linear(self.features, self.execution_config, column_parallel=False, name="down")(hidden)


def gelu(x: Array) -> Array:
    """Computes GELU's tanh approximation as a sigmoid, of which XLA stores no intermediate."""
    return x * jax.nn.sigmoid((8 / math.pi) ** 0.5 * (x + 0.044715 * x**3))


def standardize(x: Float[Array, "*b d"], epsilon: float) -> Float[Array, "*b d"]:
    """Returns `x` with zero mean and unit variance along its last axis, in float32."""
    centered = x.astype(jnp.float32) - jnp.mean(x, axis=-1, keepdims=True, dtype=jnp.float32)
    return centered * jax.lax.rsqrt(jnp.mean(centered**2, axis=-1, keepdims=True) + epsilon)


class LayerNorm(nn.Module):
    epsilon: float

    @nn.compact
    def __call__(self, x: Float[Array, "*b d"]) -> Float[Array, "*b d"]:
        scale = create_param(self, "scale", nn.initializers.ones, x.shape[-1:])
        bias = create_param(self, "bias", nn.initializers.zeros, x.shape[-1:])
        return standardize(x, self.epsilon) * scale + bias


class RmsNorm(nn.Module):
    epsilon: float
    zero_centered: bool = True  # The stored scale is an offset from one.

    @nn.compact
    def __call__(self, x: Float[Array, "*b d"]) -> Float[Array, "*b d"]:
        init = nn.initializers.zeros if self.zero_centered else nn.initializers.ones
        scale = create_param(self, "scale", init, x.shape[-1:]).astype(jnp.float32) + self.zero_centered
        x = x.astype(jnp.float32)
        return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + self.epsilon) * scale
