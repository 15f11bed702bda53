"""Recording the scripted expert as two corpora: its episodes, and their first frames as scenes."""

import numpy as np
from etils import epath

from pmvla_jax.data.shard_records import StoredView
from pmvla_jax.data.shard_writing import Encoded, encode_clip, finish_corpus, is_written, write_shard
from pmvla_jax.data.stores import Episode
from pmvla_jax.questions.scene import annotate
from pmvla_jax.simulation.tabletop import BLOCKS, TABLETOP, Tabletop

_EPISODES_A_SHARD = 250
_AIM_ERROR = 0.12  # Metres. The first move misses on purpose, so the recordings show how to correct it.


def record(folder: epath.Path, episodes: int) -> None:
    """Uses the seeds from 0 to `episodes`. Shards that are already there stay."""
    world, starts = Tabletop(), range(0, episodes, _EPISODES_A_SHARD)
    for number, start in enumerate(starts):
        if not is_written(folder / "scenes", number):
            clips = [
                _demonstrate(world, seed) for seed in range(start, min(start + _EPISODES_A_SHARD, episodes))
            ]
            write_shard(folder / "episodes", number, (episode for episode, _ in clips))
            write_shard(folder / "scenes", number, (scene for _, scene in clips))
    finish_corpus(folder / "episodes", len(starts), TABLETOP)
    finish_corpus(folder / "scenes", len(starts), None)


def _demonstrate(world: Tabletop, seed: int) -> tuple[Encoded, Encoded]:
    rng = np.random.default_rng([seed, 1])
    # Scenes with fewer blocks teach where a block is, before the model can tell which one is meant.
    world.reset(seed, blocks=1 + seed % BLOCKS)
    boxes, path = world.boxes(), np.array([world.tool, *world.expert_plan()[:, :3]])
    states, actions, frames = [], [], {}
    while not world.done:
        states.append(world.state)
        # The lift needs no sight, so few of its frames are worth keeping.
        if world.held < 0 or seed % 4 == 0:
            frames[world.steps] = [StoredView(view) for view in world.observe().ordered_views]
        actions.append(world.expert_plan()[0])
        world.step(actions[-1] + (world.steps == 0) * np.array([*rng.normal(0, _AIM_ERROR, 2), 0, 0]))

    steps, instruction = np.array(list(frames)), world.instruction()
    episode = Episode(
        np.array(states), np.array(actions), steps, [[instruction]], np.zeros_like(steps), actions[-1]
    )
    views = [stored.view for stored in frames[0]]
    scene = annotate(views, boxes, rng, complete=True, gripper=path[0], path=path, instruction=instruction)
    return encode_clip(f"seed {seed}", episode, frames.values()), encode_clip(
        f"seed {seed}", scene, [frames[0]]
    )
