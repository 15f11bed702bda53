"""The weighted datasets of a run."""

import bisect
import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence

import numpy as np
from etils import epath

from pmvla_jax.data.config import DataConfig
from pmvla_jax.data.discovery import Store, discover
from pmvla_jax.data.lerobot import LeRobotEpisodes
from pmvla_jax.data.shards import Corpus
from pmvla_jax.data.sources import EpisodeSource, SceneSource, Source
from pmvla_jax.data.statistics import merge_by_weight, pooled_statistics
from pmvla_jax.data.stores import EpisodeShare, EpisodeStore
from pmvla_jax.errors import InputError, unknown
from pmvla_jax.formats.embodiment import Embodiment
from pmvla_jax.formats.locations import locate
from pmvla_jax.formats.statistics import Statistics
from pmvla_jax.inputs.processor import Sample
from pmvla_jax.questions.generation import KINDS

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Mixture:
    sources: Sequence[Source]
    shares: Sequence[float]

    @functools.cached_property
    def _bounds(self) -> list[float]:
        return (np.cumsum(self.shares)[:-1] / np.sum(self.shares)).tolist()

    def draw(self, rng: np.random.Generator, held_out: bool = False) -> Sample:
        """With replacement, as the authors do."""
        return self.sources[bisect.bisect(self._bounds, rng.random())].draw(rng, held_out)

    def only(self, keep: Sequence[bool]) -> "Mixture":
        chosen = [index for index, kept in enumerate(keep) if kept]
        return Mixture([self.sources[index] for index in chosen], [self.shares[index] for index in chosen])

    def episode_stores(self) -> list[tuple[EpisodeStore, float]]:
        pairs = zip(self.sources, self.shares, strict=True)
        return [(source.store, share) for source, share in pairs if isinstance(source, EpisodeSource)]

    def fingerprints(self) -> list[tuple[str, str]]:
        return [(source.store.name, source.store.fingerprint) for source in self.sources]

    def embodiments(self) -> dict[str, Embodiment]:
        robots: dict[str, Embodiment] = {}
        for store, _ in self.episode_stores():
            if robots.setdefault(store.embodiment.name, store.embodiment) != store.embodiment:
                raise InputError(
                    f"{store.name} and an earlier dataset name different robots {store.embodiment.name!r}."
                )
        return robots

    def statistics(self, *, by_weight: bool, known: Mapping[str, Statistics]) -> dict[str, Statistics]:
        """For each embodiment that `known` lacks, over all of its datasets."""

        def measure(name: str) -> Statistics:
            stores, shares = zip(
                *(pair for pair in self.episode_stores() if pair[0].embodiment.name == name), strict=True
            )
            if by_weight or len(stores) == 1:
                return merge_by_weight(
                    [store.statistics or pooled_statistics([store]) for store in stores], shares
                )
            return pooled_statistics(stores)

        return {name: known.get(name) or measure(name) for name in self.embodiments()}


def open_mixture(config: DataConfig, horizon: int) -> Mixture:
    if config.held_out_every == 1:
        raise InputError("data.held_out_every=1 would leave nothing to train on.")
    sources: list[Source] = []
    weights = []
    for entry in (entry for entry in config.sources.values() if entry.weight > 0):
        depth = _locate(config, entry.depth_path) if entry.depth_path else None
        for store in discover(_locate(config, entry.path), entry.robot or config.robot, depth):
            if isinstance(store, LeRobotEpisodes) and (flat := store.cameras_without_geometry()):
                log.warning("%s trains as RGB only for %s.", store.name, ", ".join(flat))
            sources.append(as_source(store, config, horizon, entry.questions))
            weights.append(entry.weight * sources[-1].store.frames ** config.size_exponent)

    shares, asks = np.array(weights), np.array([isinstance(source, SceneSource) for source in sources], bool)
    shares[asks] *= config.question_share / max(shares[asks].sum(), 1e-30)
    shares[~asks] *= (1 - config.question_share) / max(shares[~asks].sum(), 1e-30)
    if not shares.any():
        raise InputError("No dataset has any weight. Check data.sources and data.question_share.")
    return Mixture(sources, (shares / shares.sum()).tolist()).only((shares > 0).tolist())


def as_source(store: Store, config: DataConfig, horizon: int, kinds: Sequence[str] = ()) -> Source:
    for kind in set(kinds) - set(KINDS):
        raise unknown("kind of question", kind, KINDS)
    if isinstance(store, Corpus) and store.manifest.kind == "scenes":
        return SceneSource(store, config, kinds or KINDS)
    return EpisodeSource(
        store if config.episode_share == 1 else EpisodeShare(store, config.episode_share), config, horizon
    )


def _locate(config: DataConfig, path: str) -> epath.Path:
    if config.root is None:
        raise InputError("Say where the data is, with --config.data.root=FOLDER_OR_HUB_ID.")
    if config.root in config.repositories.values() and path in config.repositories:
        return locate(config.repositories[path], "dataset")
    folder = locate(config.root, "dataset") / path
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. The recipe expects {path!r} under data.root.")
    return folder
