"""Playing a benchmark's trials against a server, in parallel, and resuming."""

import dataclasses
import fcntl
import functools
import importlib.metadata
import json
import logging
import re
from collections.abc import Sequence
from concurrent.futures import as_completed
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath
from PIL import Image

from pmvla_jax.errors import InputError
from pmvla_jax.evaluation import reports
from pmvla_jax.evaluation.protocols import BENCHMARKS
from pmvla_jax.evaluation.rollouts import Rollout, blocked, play
from pmvla_jax.formats.documents import json_bytes, read_json, write_atomically
from pmvla_jax.serving.client import RemotePolicy
from pmvla_jax.simulation.worlds import Trial, World
from pmvla_jax.workers import process_pool

SETTINGS, EPISODES = "settings.json", "episodes.jsonl"
_PACKAGES = ("pmvla_jax", "numpy", "mujoco", "robosuite", "hf-libero", "libero", "robocasa")

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Evaluation:
    benchmark: str
    workdir: Path
    only: str = ""  # A pattern that a trial's suite, task or perturbation has to hold.
    seeds: Sequence[int] | None = None
    episodes: int | None = None
    first_episode: int = 0
    block: tuple[int, ...] = ()
    videos: int = 20  # How many tasks get one, of their first trial.
    workers: int = 1

    def trials(self) -> list[Trial]:
        trials = BENCHMARKS[self.benchmark].trials(self.seeds, self.episodes)
        try:
            chosen = [t for t in trials if re.search(self.only, f"{t.suite}/{t.task}/{t.perturbation or ''}")]
        except re.error as error:
            raise InputError(f"--only {self.only} is not a regular expression: {error}") from error
        if not chosen:
            raise InputError(f"No task of {self.benchmark} matches {self.only!r}.")
        return [dataclasses.replace(trial, index=trial.index + self.first_episode) for trial in chosen]


def evaluate(evaluation: Evaluation, url: str, key: str | None = None) -> dict[str, Any]:
    """Writes `summary.json` and `report.md`, also when it is cut short."""
    trials, folder = evaluation.trials(), evaluation.workdir
    with RemotePolicy(url, key) as policy:
        settings = _settings(evaluation, policy.handshake)
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / EPISODES, "a+", encoding="utf-8") as lines:
        results = _resume(lines, folder, settings)
        filmed = {
            trial.key
            for trial in list({t.task: t for t in reversed(trials)}.values())[::-1][: evaluation.videos]
        }
        with process_pool(evaluation.workers) as pool:
            try:
                futures = [
                    pool.submit(_play, evaluation, url, key, t, t.key in filmed)
                    for t in trials
                    if t.key not in results
                ]
                for count, future in enumerate(as_completed(futures), 1):
                    result = future.result()
                    print(json.dumps(result), file=lines, flush=True)
                    results[result["key"]] = result
                    log.info(
                        "%d of %d: %s %s",
                        count,
                        len(futures),
                        result["key"],
                        "succeeded" if result["succeeded"] else "failed",
                    )
            finally:
                pool.shutdown(cancel_futures=True)
                summary = reports.summarise(settings, trials, results)
                write_atomically(epath.Path(folder / "summary.json"), json_bytes(summary))
                write_atomically(epath.Path(folder / "report.md"), reports.markdown(summary).encode())
    return summary


def _settings(evaluation: Evaluation, handshake: dict[str, Any]) -> dict[str, Any]:
    """What has to stay the same for results to be pooled."""
    benchmark = BENCHMARKS[evaluation.benchmark]
    if "checkpoint" not in handshake:
        raise InputError("That server is not `pmvla serve`.")
    if handshake["state_dim"] != benchmark.state_dim or handshake["action_chunk_size"] < benchmark.executed:
        raise InputError(
            f"{evaluation.benchmark} needs a state of {benchmark.state_dim} and chunks of "
            f"{benchmark.executed}, not {handshake['state_dim']} and {handshake['action_chunk_size']}."
        )
    if any(not 0 <= view < len(handshake["cameras"]) for view in evaluation.block):
        raise InputError(f"--block counts from 0, and the cameras are {', '.join(handshake['cameras'])}.")
    installed = {found.name.replace("-", "_"): found.version for found in importlib.metadata.distributions()}
    versions = {name: installed[key] for name in _PACKAGES if (key := name.replace("-", "_")) in installed}
    served = {name: handshake[name] for name in ("checkpoint", "dtype", "rotary")}
    return {
        "benchmark": evaluation.benchmark,
        **served,
        "block": sorted(evaluation.block),
        "versions": versions | {"jax": handshake["jax"]},
    }


def _resume(lines: Any, folder: Path, settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    try:
        fcntl.flock(lines, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"Another evaluation is writing to {folder}.") from None
    lines.seek(0)
    whole = [line for line in lines if line.endswith("\n")]  # A kill may have cut the last one.
    lines.truncate(sum(map(len, whole)))
    if whole:
        before = read_json(epath.Path(folder / SETTINGS))
        if changed := [
            f"{name} was {before.get(name)}" for name in settings if before.get(name) != settings[name]
        ]:
            raise InputError(f"{folder} holds other results: {'; '.join(changed)}. Use a new --workdir.")
    write_atomically(epath.Path(folder / SETTINGS), json_bytes(settings))
    return {result["key"]: result for result in map(json.loads, whole)}


@functools.cache
def _world(benchmark: str) -> World:
    return BENCHMARKS[benchmark].make_world()


def _play(evaluation: Evaluation, url: str, key: str | None, trial: Trial, film: bool) -> dict[str, Any]:
    world, executed = _world(evaluation.benchmark), BENCHMARKS[evaluation.benchmark].executed
    with RemotePolicy(url, key) as policy:
        rollout = play(
            world,
            trial,
            lambda seen, seed: policy.act(blocked(seen, evaluation.block), seed),
            executed,
            keep=film,
        )
    video = _film(rollout, trial, evaluation) if film else None
    return {"key": trial.key, "succeeded": rollout.succeeded, "steps": rollout.steps, "video": video}


def _film(rollout: Rollout, trial: Trial, evaluation: Evaluation) -> str:
    """What the policy saw, at each query."""
    name = f"videos/{trial.suite}-{trial.task[-150:]}-{trial.index}.gif"
    views = (blocked(seen, evaluation.block).ordered_views for seen in rollout.observations)
    first, *rest = (Image.fromarray(np.hstack([view.image for view in row])) for row in views)
    (evaluation.workdir / "videos").mkdir(exist_ok=True)
    first.save(evaluation.workdir / name, save_all=True, append_images=rest, duration=400, loop=0)
    return name
