"""The control loop in the built-in world, in real time, with and without 200 ms of added latency.

    pmvla demo --workdir runs/demo
    python benchmarks/latency.py runs/demo/stage2 WORKDIR

The demo's model is fine-tuned on recordings at 10 steps a second, and served. "Unjoined" is the same loop
without the plan in its requests. A jump is an episode's largest change in commanded velocity in one step.
"""

import argparse
import dataclasses
import time
from pathlib import Path

import numpy as np
from etils import epath

from pmvla_jax import Observation, runtime
from pmvla_jax.allocator import reuse_freed_memory
from pmvla_jax.cli.serve import make_server
from pmvla_jax.data.shard_records import StoredView
from pmvla_jax.data.shard_writing import Encoded, encode_clip, finish_corpus, is_written, write_shard
from pmvla_jax.data.stores import Episode
from pmvla_jax.evaluation.protocols import BENCHMARKS
from pmvla_jax.serving.client import RemotePolicy
from pmvla_jax.serving.control import ControlLoop
from pmvla_jax.serving.server import Settings
from pmvla_jax.simulation.tabletop import TABLETOP, Tabletop
from pmvla_jax.simulation.worlds import Trial
from pmvla_jax.training.loop import train
from pmvla_jax.training.recipe import load_recipe

PACE, PERIOD, RECORDINGS, ADDED, TARGET_POINTS = 5, 0.1, 1500, 0.2, 10
FINE_TUNE = {
    "model.horizon": 12,
    "model.action_tokens": None,
    "data.sources": {"own": {"path": "."}},
    "data.statistics": "inherit",
    "data.row_tokens": None,
    "data.count_filled_steps": True,
    "steps": 1200,
}


def demonstrate(world: Tabletop, seed: int) -> Encoded:
    """The expert's three moves, in five steps each. The tool wobbles, so the recordings show corrections."""
    world.reset(seed)
    rng, plan = np.random.default_rng(seed), world.expert_plan()
    knots = np.array([[*world.tool, 0], *plan])
    actions = np.stack(
        [np.interp(np.arange(1, 3 * PACE + 1) / PACE, range(4), knot) for knot in knots.T], axis=1
    )
    actions[:, 3] = actions[:, 3] == 1
    states, frames = [], []
    for action in actions:
        states.append(world.state)
        frames.append([StoredView(view) for view in world.observe().ordered_views])
        world.step(action + np.array([*rng.normal(0, 0.015, 2), 0, 0]) * (world.held < 0))
    steps, actions = np.arange(len(actions)), actions.astype(np.float32)
    episode = Episode(np.array(states), actions, steps, [[world.instruction()]], 0 * steps, actions[-1])
    return encode_clip(f"seed {seed}", episode, frames)


def run_episode(policy: RemotePolicy, trial: Trial, added: float, joined: bool) -> tuple[bool, int, float]:
    """Whether it succeeded, its late chunks, and its jump in metres a second."""

    def act(observation: Observation, seed: int) -> np.ndarray:
        time.sleep(added)
        return policy.act(observation if joined else dataclasses.replace(observation, plan=None), seed)

    world, targets = Tabletop(PACE), []
    with ControlLoop(act, world.begin(trial)) as loop:
        while not world.done:
            action = loop.step(world.observe())
            due = time.monotonic() + PERIOD
            world.step(action)
            targets.append(action[:3])
            time.sleep(max(due - time.monotonic(), 0))
    jump = np.linalg.norm(np.diff(targets, 2, axis=0), axis=1).max() / PERIOD
    return world.succeeded, loop.late_chunks, jump


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--episodes", type=int, default=50)
    options = parser.parse_args()
    reuse_freed_memory()
    runtime.use_compilation_cache()
    data, run, world = epath.Path(options.workdir / "data"), options.workdir / "run", Tabletop(PACE)
    if not is_written(data, 0):
        write_shard(data, 0, (demonstrate(world, seed) for seed in range(RECORDINGS)))
    finish_corpus(data, 1, TABLETOP)
    train(load_recipe("demo:stage2", FINE_TUNE | {"init_from": options.source, "data.root": str(data)}), run)

    trials = BENCHMARKS["tabletop"].trials(episodes=options.episodes)[: options.episodes]
    server = make_server(str(run), "float32", None, Settings(batch_sizes=(1,), instruction_tokens=(8,)))
    print(f"The target is a gap of at most {TARGET_POINTS} points between the first two.")
    with server.in_background() as url, RemotePolicy(url) as policy:
        for added, joined in ((0, True), (ADDED, True), (ADDED, False)):
            succeeded, late, jumps = zip(
                *(run_episode(policy, t, added, joined) for t in trials), strict=True
            )
            print(
                f"{1000 * added:.0f} ms added, {'joined' if joined else 'unjoined'}: "
                f"{np.mean(succeeded):.0%} of {len(trials)}; "
                f"{sum(late)} late chunks; mean jump {np.mean(jumps):.2f} m/s",
                flush=True,
            )


if __name__ == "__main__":
    main()
