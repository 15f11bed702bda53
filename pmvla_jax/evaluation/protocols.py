"""The benchmarks: their trials, their worlds, and the paper's figures."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

from pmvla_jax.simulation import libero, robocasa
from pmvla_jax.simulation.worlds import Trial, World

Task = tuple[str, str, int, str | None]  # Suite, task, step limit and perturbation.


@dataclasses.dataclass(frozen=True)
class Benchmark:
    tasks: Callable[[], Sequence[Task]]
    make_world: Callable[[], World]
    episodes: int  # A task, in each run.
    seeds: tuple[int, ...]  # One for each run.
    executed: int  # Actions of a chunk.
    state_dim: int
    rotary: str = "bfloat16"
    paper: Mapping[str, float] = dataclasses.field(default_factory=dict)  # Percent, by row of the report.

    def trials(self, seeds: Sequence[int] | None = None, episodes: int | None = None) -> list[Trial]:
        """A task's trials are consecutive, since building its world takes seconds."""
        return [
            Trial(suite, task, index, limit, seed, perturbation)
            for suite, task, limit, perturbation in self.tasks()
            for seed in seeds or self.seeds
            for index in range(episodes or self.episodes)
        ]


def _libero_tasks(plus: bool) -> list[Task]:
    tasks = libero.Installation(plus).tasks
    return [
        (suite, task, limit, libero.perturbation(task))
        for suite, limit in libero.LIMITS.items()
        for task in tasks[suite]
    ]


def _robocasa_tasks() -> list[Task]:
    return [("kitchen", task, robocasa.LIMIT, None) for task in robocasa.TASKS]


def _tabletop_tasks() -> list[Task]:
    from pmvla_jax.simulation.tabletop import CAMERA_RANGES, STEP_LIMIT

    return [("tabletop", task, STEP_LIMIT, None) for task in CAMERA_RANGES]


def _tabletop() -> World:
    from pmvla_jax.simulation.tabletop import Tabletop  # On import it may switch MuJoCo's GL off.

    return Tabletop()


_PLUS = {
    "camera": 88.0,
    "robot": 83.7,
    "language": 92.6,
    "light": 99.0,
    "background": 98.8,
    "noise": 99.3,
    "layout": 88.9,
}
BENCHMARKS = {
    "libero": Benchmark(
        functools.partial(_libero_tasks, plus=False),
        libero.Libero,
        episodes=50,
        seeds=(7, 8, 9),
        executed=8,
        state_dim=11,
        paper={
            "all": 99.0,
            "libero_spatial": 99.4,
            "libero_object": 99.5,
            "libero_goal": 99.3,
            "libero_10": 97.9,
        },
    ),
    "libero-plus": Benchmark(
        functools.partial(_libero_tasks, plus=True),
        functools.partial(libero.Libero, plus=True),
        episodes=1,
        seeds=(7, 8, 9),
        executed=8,
        state_dim=11,
        paper={"all": 92.4, **_PLUS},
    ),
    "robocasa": Benchmark(
        _robocasa_tasks,
        robocasa.RoboCasa,
        episodes=50,
        seeds=(0, 1, 2),
        executed=16,
        state_dim=18,
        paper={"all": 78.2},
    ),
    "tabletop": Benchmark(
        _tabletop_tasks, _tabletop, episodes=200, seeds=(0,), executed=1, state_dim=4, rotary="exact"
    ),
}
