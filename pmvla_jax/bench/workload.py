"""The models and inputs that both frameworks are timed on. They need no file and no network."""

import dataclasses
import math
from typing import Any

import numpy as np
from jaxtyping import UInt8
from scipy import ndimage

from pmvla_jax.errors import InputError
from pmvla_jax.formats import qwen
from pmvla_jax.formats.architecture import (
    LAYER_GROUP,
    SIZES,
    Architecture,
    ExpertArchitecture,
    TextArchitecture,
    VisionArchitecture,
)
from pmvla_jax.formats.embodiment import LIBERO, Camera
from pmvla_jax.formats.model_spec import ImageFormat, ModelSpec, PromptFormat
from pmvla_jax.formats.statistics import Statistics, Summary
from pmvla_jax.geometry.cameras import intrinsics_from_fov, look_at
from pmvla_jax.inputs.batch import Batch, Budgets
from pmvla_jax.inputs.observation import Observation, View
from pmvla_jax.inputs.processor import Processor

IMAGE_SIZE = 256
NUM_TIMESTEP_SAMPLES = 8
INSTRUCTION_WORD = "move"
_TINY = Architecture(
    TextArchitecture(
        64, 128, LAYER_GROUP[2:], 2, 1, 1, 2, 32, 16, 16, rotary_sections=(2, 1, 1), vocabulary=512
    ),
    VisionArchitecture(width=32, mlp_width=64, depth=1, heads=1, positions=64),
)
# A quarter of 4B's layers has the same kernels and compiles in a quarter of the time, which suits tuning.
_QUARTER_DEPTH = Architecture(
    dataclasses.replace(SIZES["4B"].text, layer_types=LAYER_GROUP * 2, vocabulary=62_592),
    dataclasses.replace(SIZES["4B"].vision, depth=6),
)
# Small enough to checkpoint in a second, with head dimensions that every kernel supports.
_SMALL = Architecture(
    TextArchitecture(256, 512, LAYER_GROUP[2:], 2, 1, 4, 4, vocabulary=512),
    VisionArchitecture(width=128, mlp_width=256, depth=1, heads=2, positions=64),
)
ARCHITECTURES = {"tiny": _TINY, "small": _SMALL, **SIZES, "4B-quarter": _QUARTER_DEPTH}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The model and the input shapes of a benchmark."""

    size: str
    dtype: str
    views: int = 2
    tokens: int = 172  # The prompt length, with its image tokens.
    rows: int = 0  # The batch size of the `gradient` benchmark. A suite replaces 0 with its default.
    # Recipe keys for a training benchmark, or fields of `ExecutionConfig` for an inference benchmark.
    overrides: dict[str, Any] = dataclasses.field(default_factory=dict)
    profile_path: str | None = None  # Where to write the time of each kernel.
    scratch_directory: str = ""  # For the files that the jobs of one suite share.


def make_model_spec(settings: Settings) -> ModelSpec:
    """Returns the LIBERO model at `settings.size`, with `settings.views` cameras."""
    architecture = ARCHITECTURES[settings.size]
    expert = ExpertArchitecture(10, 11, 8, width=64 if settings.size in ("tiny", "small") else 1024)
    cameras = tuple(Camera(f"view{index}") for index in range(settings.views))
    embodiment = dataclasses.replace(LIBERO, cameras=cameras)
    action, state = (Summary(*((value,) * dims for value in (0, 1, 1, -1, -1, 1))) for dims in (10, 11))
    prompt = PromptFormat()
    tokenizer_text = f"{prompt.template}{prompt.origin_tag} {INSTRUCTION_WORD.title()} {INSTRUCTION_WORD}"
    return ModelSpec(
        dataclasses.replace(architecture, expert=expert),
        ImageFormat((IMAGE_SIZE, IMAGE_SIZE), via=(224, 224)),
        prompt,
        qwen.new_files(architecture, [tokenizer_text], least_pixels=IMAGE_SIZE**2),
        {embodiment.name: embodiment},
        {embodiment.name: Statistics(action, state)},
    )


def make_texture(rng: np.random.Generator, base: np.ndarray | float = 128) -> UInt8[np.ndarray, "H W 3"]:
    """Adds noise at three scales to `base`, since a uniform image decodes faster than a real one."""
    shape = (IMAGE_SIZE, IMAGE_SIZE, 3)
    layers = (s * ndimage.gaussian_filter(rng.normal(size=shape), (s, s, 0)) for s in (0.7, 2, 6))
    return np.clip(base + 24 * sum(layers), 0, 255).astype(np.uint8)


def make_observation(processor: Processor, settings: Settings) -> Observation:
    """Returns raw RGB-D, with an instruction that makes the prompt `settings.tokens` long."""
    rng = np.random.default_rng(0)
    intrinsics = intrinsics_from_fov(45, IMAGE_SIZE, IMAGE_SIZE)
    views = []
    for index in range(settings.views):
        depth = np.linspace(1.6, 0.8, IMAGE_SIZE)[:, None] * rng.normal(1, 1e-3, (IMAGE_SIZE, IMAGE_SIZE))
        pose = look_at(np.array([1, index, 0.8]), np.zeros(3))
        views.append(View(make_texture(rng), depth.astype(np.float32), intrinsics, pose))
    min_tokens = processor.collator.length(processor.prompter.task(INSTRUCTION_WORD, settings.views, True))
    if settings.tokens < min_tokens:
        raise InputError(f"A prompt with {settings.views} views has at least {min_tokens} tokens.")
    return Observation(
        views, rng.normal(size=11), " ".join([INSTRUCTION_WORD] * (1 + settings.tokens - min_tokens))
    )


def make_training_batch(processor: Processor, settings: Settings, rows: int) -> Batch:
    """Returns `rows` sequences of one example each."""
    example = processor.task(make_observation(processor, settings), processor.spec.embodiment())
    limits = Budgets(math.ceil(settings.tokens / 8) * 8, settings.views, 1, settings.views)
    return processor.collator.collate([[example]] * rows, limits)


def get_weight_scale(shape: tuple[int, ...]) -> float:
    """Returns a bound for uniform random weights of `shape` at which activations stay finite and nonzero."""
    return max(shape[-1], 16) ** -0.5
