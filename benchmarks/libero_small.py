"""A small model from scratch on one real LIBERO task, through `pmvla train` and `pmvla eval`.

    MUJOCO_GL=osmesa python benchmarks/libero_small.py WORKDIR

It records the scripted expert from initial states 0 to 29, and evaluates from 30 to 49. Every step resumes.
"""

import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
from etils import epath

from pmvla_jax.data.shard_records import StoredView
from pmvla_jax.data.shard_writing import Encoded, Skipped, encode_clip, finish_corpus, is_written, write_shard
from pmvla_jax.data.stores import Episode
from pmvla_jax.evaluation.protocols import BENCHMARKS
from pmvla_jax.formats.embodiment import LIBERO
from pmvla_jax.simulation.libero import Libero
from pmvla_jax.simulation.libero_expert import expert_actions
from pmvla_jax.simulation.worlds import Trial

TASK, RECORDED, EVALUATED = "pick_up_the_alphabet_soup", 30, 20
FRAME_EVERY = 5  # Rendering is most of the cost.
WOBBLE = 0.25  # On the executed position commands, so that the recordings show corrections.
SETTINGS = {
    "data.sources.scenes.weight": 0,
    "steps": 2500,
    "model.horizon": 8,
    "model.action_tokens": "None",
    "data.statistics": "pooled",
    "data.row_tokens": "None",
}


def demonstrate(world: Libero, trial: Trial) -> Encoded | Skipped:
    rng = np.random.default_rng(world.begin(trial))
    states, actions, frames, wobble = [], [], {}, np.zeros(10, np.float32)
    for step, action in enumerate(expert_actions(world)):
        if (step + trial.index) % FRAME_EVERY == 0 or step == 0:
            frames[step] = world.observe()
            wobble[:3] = rng.normal(0, WOBBLE, 3) * (rng.random() < 0.3)
        states.append(world.state)
        actions.append(action)
        world.step(action + wobble)
        if world.succeeded:
            steps, instruction = np.array(list(frames)), frames[0].instruction
            episode = Episode(
                np.float32(states), np.array(actions), steps, [[instruction]], 0 * steps, actions[-1]
            )
            return encode_clip(
                trial.key,
                episode,
                ([StoredView(view) for view in seen.ordered_views] for seen in frames.values()),
            )
    return Skipped("failed")


def main(workdir: Path) -> None:
    corpus, world = epath.Path(workdir / "data" / "episodes"), Libero()
    trial = next(trial for trial in BENCHMARKS["libero"].trials([0], 1) if trial.task.startswith(TASK))
    for index in range(RECORDED):
        if not is_written(corpus, index):
            write_shard(corpus, index, [demonstrate(world, dataclasses.replace(trial, index=index))])
    print(finish_corpus(corpus, RECORDED, LIBERO).counts)

    pmvla, run = [sys.executable, "-m", "pmvla_jax"], workdir / "run"
    settings = SETTINGS | {"data.root": workdir / "data"}
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    subprocess.run([*pmvla, "train", "--config", "demo:stage2", "--workdir", run, *flags], check=True)
    trials = ["--only", TASK, "--seeds", "7", "--first-episode", str(RECORDED), "--episodes", str(EVALUATED)]
    subprocess.run(
        [
            *pmvla,
            "eval",
            run,
            "--benchmark",
            "libero",
            "--dtype",
            "float32",
            "--workdir",
            workdir / "eval",
            *trials,
        ],
        check=True,
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
