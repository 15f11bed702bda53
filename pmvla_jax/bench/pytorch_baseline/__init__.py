"""The PyTorch baseline: the same network with fla's kernels, torch.compile and CUDA graphs. Imports no JAX.

A `prepare_*` function compiles and autotunes on a shallow model, so it can run beside other processes.
The function that it returns builds the full model and times it, and needs exclusive use of the GPU.
"""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable

import torch
from transformers.initialization import no_init_weights

from pmvla_jax.bench.measurement import Measurement, measure
from pmvla_jax.bench.pytorch_baseline.kernels import (
    REFERENCE_KERNELS,
    compile_triton_configs_in_parallel,
    select_kernels,
    validate_delta_rule,
)
from pmvla_jax.bench.pytorch_baseline.static_model import StaticModel
from pmvla_jax.bench.pytorch_baseline.tasks import GradientTask, PredictTask, Task
from pmvla_jax.bench.workload import Settings, get_weight_scale, make_model_spec
from pmvla_jax.errors import InputError
from pmvla_jax.formats import qwen
from pmvla_jax.formats.model_spec import ModelSpec
from pmvla_jax.pytorch.model import PointmapVLA

Benchmark = Callable[[], dict[str, Measurement]]
_MODES = ("eager", "compiled")


def prepare_predict(settings: Settings, mode: str) -> Benchmark:
    """Prepares one prediction at batch size 1, from raw RGB-D to actions in the robot's units."""
    return _prepare_benchmark("predict", settings, mode)


def prepare_gradient(settings: Settings, mode: str) -> Benchmark:
    """Prepares the flow loss's forward and backward pass on `settings.rows` sequences, with dropout."""
    return _prepare_benchmark("gradient", settings, mode)


def _prepare_benchmark(task_name: str, settings: Settings, mode: str) -> Benchmark:
    if mode not in _MODES:
        raise InputError(f"mode must be one of {_MODES}, got {mode!r}.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = getattr(torch, settings.dtype)
    spec = make_model_spec(settings)
    kernels = select_kernels(device)
    compile_region = (
        functools.partial(torch.compile, dynamic=False, fullgraph=True) if mode == "compiled" else None
    )
    # Capture needs a non-default stream. Warming up on it also allocates its cuBLAS workspace.
    stream = torch.cuda.Stream() if device.type == "cuda" else None

    def make_task(model_spec: ModelSpec) -> Task:
        model = _make_random_model(model_spec, dtype, device)
        static_model = StaticModel(model, spec.images.canvas, kernels, compile_region)
        task = (PredictTask if task_name == "predict" else GradientTask)(spec, static_model, settings)
        task.run_iteration()
        task.validate_outputs()
        return task

    uses_fla = kernels is not REFERENCE_KERNELS
    with (
        torch.cuda.stream(stream),
        compile_triton_configs_in_parallel() if uses_fla else contextlib.nullcontext(),
    ):
        tokens = make_task(_make_shallow_spec(spec)).batch.tokens
        if uses_fla:
            with torch.set_grad_enabled(task_name == "gradient"):
                validate_delta_rule(kernels, spec.architecture.text, tokens, dtype, normalize=mode == "eager")
    gc.collect()
    torch.cuda.empty_cache()

    description = (
        f"PyTorch {torch.__version__} on {device.type}, {settings.dtype} weights"
        f"{' and gradients' if task_name == 'gradient' else ''}, {kernels.description}, SDPA, "
        f"{'torch.compile per layer type' if compile_region else 'not compiled'}"
    )

    def measure_task(task: Task) -> Measurement:
        uncaptured = measure(task.run_iteration, f"{description}, no CUDA graph", task.sample_count)
        if mode == "eager" or stream is None:
            return uncaptured
        try:
            task.capture_graph()
        except (RuntimeError, ArithmeticError) as error:
            reason = f"{type(error).__name__}: {' '.join(str(error.__context__ or error).split())[:300]}"
            return dataclasses.replace(
                uncaptured, description=f"{uncaptured.description} (capture failed with {reason})"
            )
        graph_description = f"{description}, one CUDA graph ({uncaptured.seconds * 1e3:.1f} ms without it)"
        return measure(task.run_iteration, graph_description, task.sample_count)

    def run_benchmark() -> dict[str, Measurement]:
        torch.set_flush_denormal(True)  # Matches XLA on a CPU, where denormals are slow.
        try:
            with torch.cuda.stream(stream):
                return {f"pytorch_{mode}_{task_name}": measure_task(make_task(spec))}
        finally:
            torch.set_flush_denormal(False)

    return run_benchmark


def _make_shallow_spec(spec: ModelSpec) -> ModelSpec:
    """Keeps all widths, and the fewest layers that run both layer types and all three expert block types."""
    architecture = spec.architecture
    if architecture.text.depth <= 4:
        return spec
    architecture = dataclasses.replace(
        architecture,
        text=dataclasses.replace(architecture.text, layer_types=("linear_attention", "full_attention") * 2),
        vision=dataclasses.replace(architecture.vision, depth=2),
    )
    files = qwen.new_files(architecture, [], least_pixels=spec.images.canvas[0] * spec.images.canvas[1])
    return dataclasses.replace(spec, architecture=architecture, qwen_files=files)


@torch.no_grad()
def _make_random_model(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> PointmapVLA:
    with no_init_weights(), device:
        model = PointmapVLA(spec, dtype)
    # The expert also runs in `dtype`, like the matmuls of the JAX expert.
    model.action_model.to(dtype)
    model.project_layers.to(dtype)
    torch.manual_seed(0)
    for parameter in model.parameters():
        scale = get_weight_scale(tuple(parameter.shape))
        parameter.uniform_(-scale, scale)
    return model
