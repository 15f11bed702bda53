"""What evaluation asks of a simulator."""

import dataclasses
from typing import Protocol

import numpy as np
from jaxtyping import Float

from pmvla_jax.inputs.observation import Observation


@dataclasses.dataclass(frozen=True)
class Trial:
    """One episode, which depends on nothing else."""

    suite: str
    task: str
    index: int  # Among the task's trials.
    limit: int  # Steps.
    seed: int  # Of the run.
    perturbation: str | None = None

    @property
    def key(self) -> str:
        return f"{self.suite}/{self.task}/{self.index}/{self.seed}"


class World(Protocol):
    def begin(self, trial: Trial) -> int:
        """Resets, and gives the episode's own seed."""

    def observe(self) -> Observation:
        """Only this renders."""

    def step(self, action: Float[np.ndarray, "dims"]) -> None:
        """In the units of `Policy.act`."""

    @property
    def succeeded(self) -> bool: ...

    @property
    def done(self) -> bool: ...
