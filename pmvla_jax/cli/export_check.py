"""Comparing an export in PyTorch with its source in JAX, on the same input and noise."""

import importlib.util
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from pmvla_jax.errors import InputError
from pmvla_jax.formats.model_spec import ModelSpec
from pmvla_jax.formats.tensor_names import tensor_shapes
from pmvla_jax.inputs.actor import Actor
from pmvla_jax.inputs.observation import View
from pmvla_jax.workers import process_pool

_FLOAT32_PARAMETERS = 2e9  # A larger model is compared in bfloat16, which takes half the memory.
_SIDE_BY_SIDE_PARAMETERS = 5e8  # Below it both fit in memory, and starting them takes most of the time.
_FLOAT32_GAP, _BFLOAT16_RMS = 1e-4, 0.03


def can_compare(spec: ModelSpec) -> bool:
    installed = all(importlib.util.find_spec(name) for name in ("torch", "transformers"))
    return installed and spec.architecture.expert is not None and spec.architecture.encoder is None


def compare(source: str, folder: Path, spec: ModelSpec, *, ema: bool, rounded: bool) -> None:
    """Each framework runs in a process of its own, so that one large model is in memory at a time."""
    parameters = sum(map(np.prod, tensor_shapes(spec.architecture).values()))
    small = parameters < _FLOAT32_PARAMETERS
    dtype = "float32" if small else "bfloat16"
    calls = ((_in_jax, source, dtype, ema), (_in_pytorch, folder, dtype))
    with ThreadPoolExecutor(2 if parameters < _SIDE_BY_SIDE_PARAMETERS else 1) as threads:
        results = list(threads.map(lambda call: _in_process(*call), calls))
    gaps, exact = np.abs(results[0] - results[1]), small and not rounded
    gap, limit = (gaps.max(), _FLOAT32_GAP) if exact else (np.sqrt(np.mean(gaps**2)), _BFLOAT16_RMS)
    finding = f"PyTorch and JAX differ by {gap:.1e} {'at most' if exact else 'rms'}, in {dtype}"
    if not gap <= limit:
        raise InputError(f"{finding}; the limit is {limit:g}. Nothing was written.")
    print(f"{finding}.")


def _in_process(function: Callable[..., np.ndarray], *arguments: object) -> np.ndarray:
    with process_pool(1) as pool:
        return pool.submit(function, *arguments).result()


def _in_jax(source: str, dtype: str, ema: bool) -> np.ndarray:
    from pmvla_jax import load_policy, runtime

    runtime.use_compilation_cache()
    return _probe(load_policy(source, dtype, ema=ema))


def _in_pytorch(folder: Path, dtype: str) -> np.ndarray:
    from pmvla_jax.pytorch import load_policy

    return _probe(load_policy(folder, dtype))


def _probe(actor: Actor) -> np.ndarray:
    rng, canvas, expert = np.random.default_rng(0), actor.spec.images.canvas, actor.expert
    lens = np.array([[canvas[1], 0, canvas[1] / 2], [0, canvas[1], canvas[0] / 2], [0, 0, 1]])
    views = [
        View(rng.integers(0, 256, (*canvas, 3), np.uint8), rng.uniform(0.3, 1, canvas), lens, np.eye(4))
        for _ in range(2)
    ]
    state, processor = rng.normal(size=expert.state_dim), actor.processor
    example = processor.normalised_task(
        processor.canvases(views), "pick up the cup", state, expert.action_dim
    )
    return actor.run([example], actor.noise(0)[None])
