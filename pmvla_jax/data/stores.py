"""What every dataset offers, whatever its format on disk."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Bool, Float, Int

from pmvla_jax.formats.embodiment import Embodiment
from pmvla_jax.formats.statistics import Statistics
from pmvla_jax.inputs.observation import View


@dataclasses.dataclass(frozen=True)
class Episode:
    """N steps in the embodiment's order and units. M of them have a frame, and can start a sample."""

    state: Float[np.ndarray, "N state_dim"]
    actions: Float[np.ndarray, "N action_dim"]
    steps: Int[np.ndarray, "M"]
    instructions: Sequence[Sequence[str]]  # For each task, its wordings.
    tasks: Int[np.ndarray, "M"]  # Indices into `instructions`.
    filler: Float[np.ndarray, "action_dim"]  # The action for steps past the end.

    def chunk(
        self, step: int, horizon: int
    ) -> tuple[Float[np.ndarray, "horizon dims"], Bool[np.ndarray, "horizon"]]:
        """The actions from `step` on, and which of them were recorded."""
        steps = np.arange(step, step + horizon)
        recorded = steps < len(self.actions)
        return np.where(
            recorded[:, None], self.actions.take(steps, axis=0, mode="clip"), self.filler
        ), recorded


class EpisodeStore(Protocol):
    """A clip is an episode. Both clips and frames count from 0."""

    name: str
    clips: int
    frames: int

    @property
    def fingerprint(self) -> str:
        """Changes when the data does, and not when it only moves."""

    @property
    def embodiment(self) -> Embodiment: ...

    @property
    def statistics(self) -> Statistics | None:
        """If they are stored."""

    def long_instructions(self) -> Sequence[str]:
        """Among them is the one with the most tokens."""

    def find_frame(self, index: int) -> tuple[int, int]:
        """The clip of a frame, and its number there."""

    def episode(self, clip: int) -> Episode: ...

    def views(self, clip: int, frame: int) -> list[View]: ...


def episodes_of(stores: Sequence[EpisodeStore]) -> Iterator[Episode]:
    return (store.episode(clip) for store in stores for clip in range(store.clips))


def find(starts: Int[np.ndarray, "n+1"], index: int) -> tuple[int, int]:
    """The run that holds `index`, and the offset into it."""
    run = int(np.searchsorted(starts, index, side="right")) - 1
    return run, index - int(starts[run])


def starts_of(lengths: Sequence[int] | np.ndarray) -> Int[np.ndarray, "n+1"]:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


class EpisodeShare:
    """A share of a store's episodes, spread evenly over its instructions."""

    statistics = None

    def __init__(self, store: EpisodeStore, share: float):
        listing = [(episode.instructions[0][0], len(episode.steps)) for episode in episodes_of([store])]
        order = sorted(range(store.clips), key=lambda clip: listing[clip][0])
        self.clips = max(round(share * store.clips), 1)
        self._kept = sorted(order[index * store.clips // self.clips] for index in range(self.clips))
        self._store, self._starts = store, starts_of([listing[clip][1] for clip in self._kept])
        self.name, self.embodiment, self.frames = store.name, store.embodiment, int(self._starts[-1])
        self.fingerprint, self.long_instructions = store.fingerprint, store.long_instructions

    def find_frame(self, index: int) -> tuple[int, int]:
        return find(self._starts, index)

    def episode(self, clip: int) -> Episode:
        return self._store.episode(self._kept[clip])

    def views(self, clip: int, frame: int) -> list[View]:
        return self._store.views(self._kept[clip], frame)
