"""Exact statistics of states and actions, in bounded memory and without decoding a picture."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float, UInt32

from pmvla_jax.data.stores import EpisodeStore, episodes_of
from pmvla_jax.formats.embodiment import Embodiment, dimension_names
from pmvla_jax.formats.statistics import Statistics, Summary

_BINS = 1 << 16
_BLOCK_ROWS = 1 << 18
_QUANTILES = np.array([0.01, 0.99])


def pooled_statistics(stores: Sequence[EpisodeStore]) -> Statistics:
    """Over all steps of all `stores` together.

    Quantiles take two passes. The first counts the upper 16 bits of each float32, which finds the bin that
    holds each wanted rank; the second counts the lower 16 bits inside those bins.
    """
    robot = stores[0].embodiment
    dims = robot.action_dim + robot.state_dim
    count, total, low, high = 0, np.zeros(dims), np.full(dims, np.inf), np.full(dims, -np.inf)
    upper = np.zeros((dims, _BINS), np.int64)
    for block in _blocks(stores):
        count, total = count + block.shape[1], total + block.sum(axis=1, dtype=np.float64)
        low, high = np.minimum(low, block.min(axis=1)), np.maximum(high, block.max(axis=1))
        for dim, keys in enumerate(_sortable(block)):
            upper[dim] += np.bincount(keys >> 16, minlength=_BINS)

    places = _QUANTILES * (count - 1)
    ranks = np.concatenate([np.floor(places), np.ceil(places)]).astype(np.int64)
    bins = np.array([np.searchsorted(np.cumsum(counts), ranks, side="right") for counts in upper])
    mean, squares = np.clip(total / count, low, high), np.zeros(dims)
    lower = np.zeros((*bins.shape, _BINS), np.int64)
    for block in _blocks(stores):
        for dim, keys in enumerate(_sortable(block)):
            squares[dim] += np.sum((block[dim] - mean[dim]) ** 2)
            for which, wanted in enumerate(bins[dim]):
                lower[dim, which] += np.bincount(keys[keys >> 16 == wanted] & (_BINS - 1), minlength=_BINS)

    before = np.take_along_axis(np.cumsum(upper, axis=1) - upper, bins, axis=1)
    within = (np.cumsum(lower, axis=-1) <= (ranks - before)[..., None]).sum(axis=-1)
    below, above = np.split(
        _from_sortable((bins << 16 | within).astype(np.uint32)).astype(np.float64), 2, axis=1
    )
    quantiles = below + (above - below) * (places % 1)
    columns = np.stack([mean, np.sqrt(squares / count), high, low, *quantiles.T])
    action, state = (_summary(part) for part in np.split(columns, [robot.action_dim], axis=1))
    return Statistics(action, state, count, sum(store.clips for store in stores))


def merge_by_weight(parts: Sequence[Statistics], weights: Sequence[float]) -> Statistics:
    """The authors' rule: moments by sampling probability, and the widest range and quantiles."""
    if len(parts) == 1:
        return parts[0]
    shares = np.array(weights) / np.sum(weights)

    def merge(summaries: list[Summary]) -> Summary:
        mean, std, high, low, q01, q99 = np.array([dataclasses.astuple(part) for part in summaries]).swapaxes(
            0, 1
        )
        centre = np.clip(shares @ mean, mean.min(0), mean.max(0))
        spread = np.sqrt(shares @ (std**2 + (mean - centre) ** 2))
        return _summary(np.stack([centre, spread, high.max(0), low.min(0), q01.min(0), q99.max(0)]))

    return Statistics(
        merge([part.action for part in parts]),
        merge([part.state for part in parts]),
        sum(part.num_transitions for part in parts),
        sum(part.num_trajectories for part in parts),
    )


def is_constant(low: float, high: float) -> bool:
    return high - low < 1e-4 * max(1, abs(high))


def suspect_dimensions(robot: Embodiment, statistics: Statistics) -> Iterator[str]:
    """Names the dimensions that hardly move, or that have far outliers."""
    for kind, groups, summary in (
        ("action", robot.action, statistics.action),
        ("state", robot.state, statistics.state),
    ):
        used = [group.used for group in groups for _ in range(group.size)]
        for dim, name in enumerate(dimension_names(groups)):
            low, high, q01, q99 = summary.min[dim], summary.max[dim], summary.q01[dim], summary.q99[dim]
            if used[dim] and is_constant(low, high):
                yield f"{kind} {name} is nearly constant, from {low:.6g} to {high:.6g}"
            elif used[dim] and q99 > q01 and high - low > 50 * (q99 - q01):
                yield f"{kind} {name} has outliers: {low:.4g} to {high:.4g}, mostly {q01:.4g} to {q99:.4g}"


def _summary(columns: Float[np.ndarray, "6 dims"]) -> Summary:
    return Summary(*map(tuple, columns.tolist()))


def _blocks(stores: Sequence[EpisodeStore]) -> Iterator[Float[np.ndarray, "dims rows"]]:
    pending, rows = [], 0
    for episode in episodes_of(stores):
        pending.append(np.concatenate([episode.actions, episode.state], axis=1, dtype=np.float32).T)
        rows += len(episode.state)
        if rows >= _BLOCK_ROWS:
            yield np.concatenate(pending, axis=1)
            pending, rows = [], 0
    if pending:
        yield np.concatenate(pending, axis=1)


def _sortable(values: Float[np.ndarray, "*shape"]) -> UInt32[np.ndarray, "*shape"]:
    """Bit patterns that sort as the floats do."""
    bits = np.ascontiguousarray(values).view(np.uint32)
    return np.where(bits >> 31, ~bits, bits | np.uint32(1 << 31))


def _from_sortable(keys: UInt32[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    return np.where(keys >> 31, keys ^ np.uint32(1 << 31), ~keys).view(np.float32)
