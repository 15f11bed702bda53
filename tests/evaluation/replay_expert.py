"""Plays LIBERO with the scripted expert, then has a server replay its actions as if a model gave them."""

import dataclasses
import json
import sys

import numpy as np
from etils import epath
from scipy.spatial.transform import Rotation

from pmvla_jax.evaluation.protocols import BENCHMARKS
from pmvla_jax.evaluation.rollouts import play
from pmvla_jax.formats.release import read_spec
from pmvla_jax.inputs.actor import Actor
from pmvla_jax.serving.client import RemotePolicy
from pmvla_jax.serving.server import Server, Settings
from pmvla_jax.simulation.libero import Libero
from pmvla_jax.simulation.libero_expert import expert_actions
from tests.support import TINY


class Replay(Actor):
    actions = np.zeros((8, 10))

    def sample(self, batch, noise):
        chunk, self.actions = (
            self.actions.take(range(8), axis=0, mode="clip"),
            self.actions[min(8, len(self.actions) - 1) :],
        )
        return self.processor.scalers("franka")[1].normalise(chunk)[None].astype(np.float32)


def main(episodes):
    trials = [trial for trial in BENCHMARKS["libero"].trials([7], 2) if trial.suite == "libero_object"][
        :episodes
    ]
    world, actor, outcomes = Libero(), Replay(read_spec(epath.Path(TINY))), []
    with (
        Server(actor, Settings(batch_sizes=(1,), instruction_tokens=(96,))).in_background() as url,
        RemotePolicy(url) as remote,
    ):
        for trial in trials:
            world.begin(trial)
            recorded = []
            for action in expert_actions(world):
                recorded.append(action)
                # The expert's own conversion, so that a fault in ours cannot cancel out.
                world.control(expert_command(action))
                if world.succeeded:
                    break
            actor.actions = np.array(recorded)
            outcomes.append(
                play(
                    world,
                    dataclasses.replace(trial, limit=min(len(recorded) + 16, trial.limit)),
                    remote.act,
                    8,
                ).succeeded
            )
    print(json.dumps(outcomes))


def expert_command(action):
    rows = action[3:9].reshape(2, 3)
    turn = Rotation.from_matrix([*rows, np.cross(*rows)]).as_rotvec()
    return np.r_[action[:3], turn / 0.5, 1 - 2 * action[9]]


if __name__ == "__main__":
    main(int(sys.argv[1]))
