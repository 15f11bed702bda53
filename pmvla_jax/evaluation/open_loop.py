"""Replaying recorded episodes through a policy, and comparing its actions with the recorded ones."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from pmvla_jax.data.stores import EpisodeStore
from pmvla_jax.evaluation.rollouts import Act, noise_seed
from pmvla_jax.inputs.observation import Observation

_COLUMNS = 4


@dataclasses.dataclass(frozen=True)
class Replay:
    title: str
    recorded: Float[np.ndarray, "steps dims"]
    predicted: Float[np.ndarray, "steps dims"]  # NaN at a step that no chunk covers.
    starts: list[int]  # Of the chunks.


def replay(store: EpisodeStore, clip: int, act: Act, title: str) -> Replay:
    """Each chunk comes from the first recorded frame after the one before it has ended."""
    episode, starts, covered = store.episode(clip), [], 0
    predicted = np.full(episode.actions.shape, np.nan)
    for frame, step in enumerate(episode.steps.tolist()):
        if step >= covered:
            instruction = episode.instructions[episode.tasks[frame]][0]
            seen = Observation(store.views(clip, frame), episode.state[step], instruction)
            chunk = act(seen, noise_seed(0, clip, frame))[: len(predicted) - step]
            predicted[step : step + len(chunk)], covered = chunk, step + len(chunk)
            starts.append(step)
    return Replay(title, episode.actions, predicted, starts)


def errors(replays: Sequence[Replay], names: Sequence[str]) -> dict[str, dict[str, float]]:
    """For each dimension, the mean absolute error, and that of always giving these episodes' mean action."""
    recorded = np.concatenate([replay.recorded for replay in replays])
    gaps = np.abs(np.concatenate([replay.predicted for replay in replays]) - recorded)
    columns = zip(
        np.nanmean(gaps, axis=0), np.abs(recorded - recorded.mean(axis=0)).mean(axis=0), strict=True
    )
    return {
        name: {"error": float(error), "mean_action_error": float(baseline)}
        for name, (error, baseline) in zip(names, columns, strict=True)
    }


def draw(replay: Replay, names: Sequence[str], path: Path) -> None:
    rows = -(-len(names) // _COLUMNS)
    figure = Figure((3.5 * _COLUMNS, 0.8 + 2 * rows), layout="constrained")
    figure.suptitle(replay.title, parse_math=False)
    for index, name in enumerate(names):
        axes = figure.add_subplot(rows, _COLUMNS, index + 1)
        axes.plot(replay.recorded[:, index], "k", label="recorded")
        axes.plot(
            replay.predicted[:, index],
            "C1o-",
            markevery=replay.starts,
            label="predicted; a dot starts a chunk",
        )
        axes.set_title(name, parse_math=False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=90)


def markdown(summary: dict[str, Any]) -> str:
    lines = [
        f"# Open loop, on {summary['episodes']} episodes",
        "",
        "| Action | Error | Of the mean action |",
        "|---|---|---|",
    ]
    for name, row in summary["dimensions"].items():
        label = "".join(f"&#{ord(letter)};" if letter in "|<&\n(" else letter for letter in name)
        lines.append(f"| {label} | {row['error']:.4g} | {row['mean_action_error']:.4g} |")
    return "\n".join([*lines, "", *(f"![{plot}]({plot})" for plot in summary["plots"])]) + "\n"
