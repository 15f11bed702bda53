"""XLA's compiler options for the model."""

import functools
from typing import Any

import jax

from pmvla_jax.errors import InputError
from pmvla_jax.model.execution import ExecutionConfig
from pmvla_jax.model.tpu_options import get_tpu_options

_GPU = {
    # Matmuls go to cuBLAS. Triton's need a GPU to tune on, so a plan could not compile the same executable.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # To merge two matmuls of one input, XLA would copy both of their weights on every call.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # On JAX 0.11 this fusion duplicates each forward matmul whose output a scan saves.
    "xla_gpu_enable_dynamic_slice_fusion": False,
}
_DETERMINISTIC_GPU = {
    "xla_gpu_exclude_nondeterministic_ops": True,
    "xla_gpu_enable_scatter_determinism_expander": True,
}
_CPU = {
    # A layer's weights are then still in the cache when they are multiplied.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_prefer_vector_width": 512,
}
_TRAINING_OPTIONS: dict[str, dict[str, Any]] = {
    "gpu": _GPU
    | {
        # Past its memory limit, XLA overlaps no collective. This moves it from about 76% of a GPU to 88%.
        "xla_gpu_memory_limit_slop_factor": 110,
        # Each takes minutes on unrolled layers. The recipe's `remat` decides what is recomputed, and the
        # norms' backward pass moves fewer bytes without Triton's fusions.
        "xla_disable_hlo_passes": "rematerialization,triton-softmax-rewriter",
    },
    # The matrix library is slow at the backward pass's reductions, so it gets only the matmuls.
    "cpu": _CPU | {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"},
}
_INFERENCE_OPTIONS: dict[str, dict[str, Any]] = {
    # Padding a matmul's rows to a multiple of eight takes a kernel, and their number bounds a prediction.
    "gpu": _GPU | {"xla_disable_hlo_passes": "cublas-pad-for-gemms"},
    "cpu": _CPU,
}


def get_compiler_options(config: ExecutionConfig, device_kind: str = "") -> dict[str, Any]:
    """Returns the options for `config` on `device_kind`. Defaults that this XLA does not know are omitted."""
    options = (_TRAINING_OPTIONS if config.training else _INFERENCE_OPTIONS).get(config.platform, {})
    if config.deterministic and config.platform == "gpu":
        options = options | _DETERMINISTIC_GPU
    options = {name: value for name, value in options.items() if _is_known(name, value)}
    if config.platform == "tpu" and config.training:
        options |= get_tpu_options(device_kind)
    for name, value in config.xla_options:
        # The command line gives text, and XLA parses every type of it but lowercase booleans.
        options[name] = {"true": True, "false": False}.get(value, value)
        if config.platform == jax.default_backend() and not _is_known(name, options[name]):
            raise InputError(f"XLA rejects xla_options.{name}={value}: the name or the value is unknown.")
    return options


@functools.cache
def _is_known(name: str, value: object) -> bool:
    try:
        with jax.set_mesh(None):
            jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
