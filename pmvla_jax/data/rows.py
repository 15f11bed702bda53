"""The rows of every batch, each a pure function of (seed, step, row).

A row number is a lane of its own: its examples for `WINDOW` steps are drawn and packed together. A host
therefore plans only the lanes that it reads, and can start at any step.
"""

import dataclasses
import math
import warnings
from collections.abc import Iterator

import numpy as np

from pmvla_jax.data.config import DataConfig
from pmvla_jax.data.mixture import Mixture
from pmvla_jax.data.packing import pack
from pmvla_jax.data.sources import EpisodeSource
from pmvla_jax.errors import InputError
from pmvla_jax.inputs.batch import Batch, Budgets
from pmvla_jax.inputs.processor import Demonstration, Processor, Sample

WINDOW = 16
_PROBES = 1024
_PROBE_SEED = 0
_EXPECTED_FILL = 0.985
_MOST_OVERSIZED = 100


@dataclasses.dataclass
class Rows:
    mixture: Mixture
    processor: Processor
    budgets: Budgets
    packed: bool
    seed: int
    held_out: bool = False
    _windows: dict[int, tuple[int, list[list[Sample]]]] = dataclasses.field(default_factory=dict)

    def row(self, step: int, lane: int) -> Batch:
        examples = [self.processor.example(sample) for sample in self.samples(step, lane)]
        return self.processor.collator.collate([examples], self.budgets)

    def samples(self, step: int, lane: int) -> list[Sample]:
        if not self.packed:
            return [next(self._draws(step, lane))[0]]
        window, position = divmod(step, WINDOW)
        if lane not in self._windows or self._windows[lane][0] != window:
            self._windows[lane] = window, self._pack(window, lane)
        return self._windows[lane][1][position]

    @property
    def _limits(self) -> np.ndarray:
        return np.array([self.budgets.tokens, self.budgets.images, self.budgets.actions])

    def _pack(self, window: int, lane: int) -> list[list[Sample]]:
        samples, needs, room = [], [], WINDOW * self._limits
        for sample, need in self._draws(window, lane):
            if ((room := room - need) < 0).any():
                break
            samples.append(sample)
            needs.append(need)
        rows = pack(np.array(needs), self._limits, WINDOW)
        # The packer puts the longest examples in the first rows, which would make steps differ in kind.
        order = np.random.default_rng([self.seed, window, lane, 2]).permutation(WINDOW)
        return [[samples[index] for index in rows[row]] for row in order]

    def _draws(self, number: int, lane: int) -> Iterator[tuple[Sample, np.ndarray]]:
        rng, oversized = np.random.default_rng([self.seed, number, lane, self.held_out]), 0
        while oversized < _MOST_OVERSIZED:
            sample = self.mixture.draw(rng, self.held_out)
            need = _needs(self.processor, sample)
            if (need <= self._limits).all():
                oversized = 0
                yield sample, need
            else:
                oversized += 1
                warnings.warn(
                    f"Examples larger than a row ({self.budgets}) are left out; raise data.row_tokens.",
                    stacklevel=1,
                )
        raise InputError(f"The examples do not fit a row ({self.budgets}). Raise data.row_tokens.")


def measure_budgets(mixture: Mixture, processor: Processor, config: DataConfig) -> Budgets:
    """Budgets that the longest examples fit, and that `examples_per_row` of them fill on average."""
    rng, count = np.random.default_rng(_PROBE_SEED), config.examples_per_row
    has_answers = bool(processor.spec.token_horizon) or len(mixture.episode_stores()) < len(mixture.sources)
    usual = np.array(
        [_needs(processor, mixture.draw(rng)) for _ in range(_PROBES if has_answers or count > 1 else 1)]
    )
    seen = np.array([*usual, *(_needs(processor, sample) for sample in _extremes(mixture, rng))])
    tokens, images, actions = seen.max(axis=0)
    if count > 1:
        mean = count * usual.mean(axis=0)
        tokens = max(tokens, mean[0] / _EXPECTED_FILL)
        images = max(images, math.ceil(mean[1] * (1.02 if np.ptp(usual[:, 1]) else 1)))
        actions = max(actions, min(math.ceil(mean[2] * 1.15), images))
    elif has_answers:
        tokens *= 1.1  # Answers are random, so a longer one than any seen may come.
    only_episodes = len(mixture.episode_stores()) == len(mixture.sources)
    certain = int(seen[:, 1].min()) if count == 1 and only_episodes else 0
    return Budgets(config.row_tokens or math.ceil(tokens / 8) * 8, int(images), int(actions), certain)


def _extremes(mixture: Mixture, rng: np.random.Generator) -> Iterator[Sample]:
    """Some samples of every dataset, however rare, and each robot's longest instructions."""
    for source in mixture.sources:
        yield from (source.draw(rng) for _ in range(8))
        if isinstance(source, EpisodeSource):
            sample = source.draw(rng)
            assert isinstance(sample.content, Demonstration)
            for text in source.store.long_instructions():
                yield dataclasses.replace(
                    sample, content=dataclasses.replace(sample.content, instruction=text)
                )


def _needs(processor: Processor, sample: Sample) -> np.ndarray:
    acts = isinstance(sample.content, Demonstration) and processor.spec.architecture.expert is not None
    return np.array([processor.length(sample), sample.view_count, acts])
