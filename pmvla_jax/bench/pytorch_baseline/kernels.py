"""The convolution and delta-rule kernels: flash-linear-attention (fla) on a GPU, or PyTorch references."""

import contextlib
import dataclasses
import importlib.util
import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional
from transformers.models.qwen3_5 import modeling_qwen3_5

from pmvla_jax.formats.architecture import TextArchitecture

_MAX_RELATIVE_ERROR = 0.1


@dataclasses.dataclass(frozen=True)
class Kernels:
    description: str
    # (x [B T C], weight [C W]) -> silu(causal depthwise convolution) [B T C]
    convolve: Callable[[Tensor, Tensor], Tensor]
    # (query [B T H K], key [B T H K], value [B T HV V], log_decay [B T HV], beta [B T HV], *, normalize)
    # -> [B T HV V]. With normalize=True the kernel L2-normalizes query and key.
    apply_delta_rule: Callable[..., Tensor]


def _convolve_reference(x: Float[Tensor, "B T C"], weight: Float[Tensor, "C W"]) -> Float[Tensor, "B T C"]:
    padded = functional.pad(x.mT, (weight.shape[1] - 1, 0))
    return functional.silu(functional.conv1d(padded, weight[:, None], groups=len(weight))).mT.contiguous()


def _apply_delta_rule_reference(
    query: Float[Tensor, "B T H K"],
    key: Float[Tensor, "B T H K"],
    value: Float[Tensor, "B T HV V"],
    log_decay: Float[Tensor, "B T HV"],
    beta: Float[Tensor, "B T HV"],
    *,
    normalize: bool,
) -> Float[Tensor, "B T HV V"]:
    # transformers 5.17's wrapper dispatches to fla whenever fla is installed, even for CPU tensors.
    function = inspect.unwrap(modeling_qwen3_5.torch_chunk_gated_delta_rule)
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], dim=2) for x in (query, key))
    return function(query, key, value, log_decay, beta, use_qk_l2norm_in_kernel=normalize)[0]


REFERENCE_KERNELS = Kernels(
    "transformers' reference delta rule and torch conv1d", _convolve_reference, _apply_delta_rule_reference
)


def select_kernels(device: torch.device) -> Kernels:
    if device.type != "cuda" or importlib.util.find_spec("fla") is None:
        return REFERENCE_KERNELS

    import fla
    import triton
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    def convolve(x: Float[Tensor, "B T C"], weight: Float[Tensor, "C W"]) -> Float[Tensor, "B T C"]:
        return causal_conv1d(x, weight, activation="silu", backend="triton")[0]

    def apply_delta_rule(*inputs: Tensor, normalize: bool) -> Float[Tensor, "B T HV V"]:
        # Saving the chunk states for the backward pass is faster than recomputing them.
        return chunk_gated_delta_rule(
            *inputs, use_qk_l2norm_in_kernel=normalize, disable_recompute=torch.is_grad_enabled()
        )[0]

    description = (
        f"fla {fla.__version__} chunk_gated_delta_rule and causal_conv1d (Triton {triton.__version__})"
    )
    return Kernels(description, convolve, apply_delta_rule)


@contextlib.contextmanager
def compile_triton_configs_in_parallel() -> Iterator[None]:
    """Compiles each autotuned kernel's candidate configurations in a thread pool before they are timed.

    Triton compiles them serially, which takes minutes for fla. The set of candidates does not change.
    """
    import triton

    if not hasattr(triton, "AsyncCompileMode"):
        yield
        return
    autotuner_class = triton.runtime.Autotuner
    prune_configs = autotuner_class.prune_configs

    def prune_and_compile(autotuner: Any, kwargs: dict[str, Any]) -> list[Any]:
        configs = prune_configs(autotuner, kwargs)
        # The autotuner recompiles a configuration that fails here, and handles the error itself.
        with ThreadPoolExecutor() as executor, triton.AsyncCompileMode(executor, ignore_errors=True):
            for config in configs:
                autotuner.fn.run(*autotuner.nargs.values(), **kwargs | config.all_kwargs() | {"warmup": True})
        return configs

    autotuner_class.prune_configs = prune_and_compile
    try:
        yield
    finally:
        autotuner_class.prune_configs = prune_configs


def validate_delta_rule(
    kernels: Kernels, config: TextArchitecture, tokens: Tensor, dtype: torch.dtype, *, normalize: bool
) -> None:
    """Compares the output, and the gradients if they are enabled, with the float32 reference.

    Triton 3.4 to 3.7.0 miscompiles some gated backward kernels on Hopper. `tokens` sets shape and device.
    """
    key_shape = (*tokens.shape, config.delta_key_heads, config.delta_key_size)
    gate_shape = (*tokens.shape, config.delta_value_heads)
    with tokens.device:
        inputs = {
            "query": functional.normalize(torch.randn(key_shape), dim=-1).to(dtype),
            "key": functional.normalize(torch.randn(key_shape), dim=-1).to(dtype),
            "value": torch.randn(*gate_shape, config.delta_value_size, dtype=dtype),
            "log_decay": -0.1 * torch.rand(gate_shape),
            "beta": torch.rand(gate_shape, dtype=dtype),
        }
    cotangent = torch.randn_like(inputs["value"])

    def evaluate_kernel(implementation: Kernels, device: torch.device) -> list[Tensor]:
        arguments = [x.detach().to(device).requires_grad_(torch.is_grad_enabled()) for x in inputs.values()]
        output = implementation.apply_delta_rule(*arguments, normalize=normalize)
        gradients = (
            torch.autograd.grad(output, arguments, cotangent.to(device)) if output.requires_grad else ()
        )
        return [x.cpu() for x in (output, *gradients)]

    names = ["output", *(f"{name} gradient" for name in inputs)]
    actual_results = evaluate_kernel(kernels, tokens.device)
    # On a GPU, transformers may dispatch its reference to fla, which would compare fla with itself.
    expected_results = evaluate_kernel(REFERENCE_KERNELS, torch.device("cpu"))
    for name, actual, expected in zip(names, actual_results, expected_results, strict=False):
        validate_close([actual], [expected], f"The delta rule's {name} from {kernels.description}")


@torch.no_grad()
def validate_close(actual: list[Tensor], expected: list[Tensor], name: str) -> None:
    """Raises if the relative L2 error over all tensors is too large or not finite."""
    error_norm = _compute_norm(x - y for x, y in zip(actual, expected, strict=True))
    relative_error = (error_norm / _compute_norm(iter(expected))).item()
    if not relative_error <= _MAX_RELATIVE_ERROR:
        raise ArithmeticError(f"{name} has relative error {relative_error:.3g} > {_MAX_RELATIVE_ERROR}.")


def _compute_norm(tensors: Iterator[Tensor]) -> Float[Tensor, ""]:
    return torch.stack([torch.linalg.vector_norm(x, dtype=torch.float32) for x in tensors]).norm()
