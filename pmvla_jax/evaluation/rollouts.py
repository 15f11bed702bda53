"""One closed-loop episode."""

import dataclasses
from collections.abc import Callable, Collection

import numpy as np
from jaxtyping import Float

from pmvla_jax.inputs.observation import Observation
from pmvla_jax.simulation.worlds import Trial, World

Act = Callable[[Observation, int], Float[np.ndarray, "horizon dims"]]


@dataclasses.dataclass(frozen=True)
class Rollout:
    succeeded: bool
    steps: int
    observations: list[Observation]  # At each query and at the end, if they were kept.


def noise_seed(run: int, episode: int, query: int) -> int:
    """The authors' formula for RoboCasa. Neither timing nor batching enters it."""
    return ((run * 1_000_003 + episode) * 100_003 + query) % 2**31


def blocked(observation: Observation, indices: Collection[int]) -> Observation:
    views = [
        view.covered() if index in indices else view for index, view in enumerate(observation.ordered_views)
    ]
    return dataclasses.replace(observation, views=views)


def play(world: World, trial: Trial, act: Act, executed: int, *, keep: bool = False) -> Rollout:
    seed, steps, seen = world.begin(trial), 0, []
    while not world.done and steps < trial.limit:
        observation = world.observe()
        seen += [observation] * keep
        for action in act(observation, noise_seed(trial.seed, seed, steps // executed))[:executed]:
            if not world.done and steps < trial.limit:
                world.step(action)
                steps += 1
    return Rollout(world.succeeded, steps, [*seen, world.observe()] if keep else [])
