"""A checkpoint with random weights and a sharded dataset, for the benchmarks of the real commands."""

import fcntl
from pathlib import Path

import ml_dtypes
import numpy as np
from etils import epath

from pmvla_jax.bench.workload import (
    INSTRUCTION_WORD,
    Settings,
    get_weight_scale,
    make_model_spec,
    make_observation,
)
from pmvla_jax.data.shard_records import StoredView
from pmvla_jax.data.shard_writing import encode_clip, finish_corpus, write_shard
from pmvla_jax.data.stores import Episode
from pmvla_jax.formats import release
from pmvla_jax.formats.tensor_files import write_tensors
from pmvla_jax.formats.tensor_names import tensor_shapes
from pmvla_jax.inputs.processor import Processor

_FRAMES_PER_EPISODE = 16
_EPISODE_COUNT = 25
_LENGTH_SPREAD = (
    12  # Prompts are up to this many tokens shorter or longer than their mean, as in `pmvla plan`.
)


def ensure_files(settings: Settings) -> tuple[Path, Path]:
    """Returns the checkpoint and dataset directories for `settings`. The first job to ask writes them."""
    directory = Path(settings.scratch_directory, settings.size)
    directory.mkdir(exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / "dataset").exists():
            write_checkpoint(settings, epath.Path(directory / "checkpoint"))
            write_dataset(settings, epath.Path(directory / "dataset"))
    return directory / "checkpoint", directory / "dataset"


def write_checkpoint(settings: Settings, directory: epath.Path) -> None:
    """Writes the model of `settings` to `directory`, in the authors' layout, with random bfloat16 weights."""
    spec = make_model_spec(settings)
    release.write_spec(spec, directory)
    noise = np.random.default_rng(0).uniform(-1, 1, 100_003)
    tensors = (
        (name, np.resize((noise * get_weight_scale(shape)).astype(ml_dtypes.bfloat16), shape))
        for name, shape in tensor_shapes(spec.architecture).items()
    )
    write_tensors(tensors, directory / release.WEIGHTS, {})


def write_dataset(settings: Settings, directory: epath.Path) -> None:
    """Writes episodes of textured RGB-D to `directory`, with prompts of about `settings.tokens` tokens."""
    processor = Processor(make_model_spec(settings))
    observation = make_observation(processor, settings)
    frames = [[StoredView(view) for view in observation.ordered_views]] * _FRAMES_PER_EPISODE
    rng = np.random.default_rng(0)
    steps = np.arange(_FRAMES_PER_EPISODE)
    mean_words = len(observation.instruction.split())
    spread = min(_LENGTH_SPREAD, mean_words - 1)
    episodes = []
    for word_count in np.linspace(mean_words - spread, mean_words + spread, _EPISODE_COUNT).round():
        instruction = " ".join([INSTRUCTION_WORD] * int(word_count))
        state, actions = (rng.normal(size=(len(steps), dims)) for dims in (11, 10))
        episode = Episode(state, actions, steps, [[instruction]], np.zeros_like(steps), actions[-1])
        episodes.append(encode_clip("episode", episode, frames))
    write_shard(directory, 0, episodes)
    finish_corpus(directory, 1, processor.spec.embodiment())
