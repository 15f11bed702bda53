"""A control loop that asks for the next chunk while the current one runs (real-time chunking)."""

import collections
import copy
import dataclasses
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import numpy as np
from jaxtyping import Float

from pmvla_jax.inputs.observation import Observation

Chunk = Float[np.ndarray, "steps dims"]
_REMEMBERED_DELAYS = 8

log = logging.getLogger(__name__)


class ControlLoop:
    """For one episode. Call `step` once a control period, at the rate of the training data.

    Action i of a chunk always runs i steps after the observation that it was made from.
    """

    def __init__(self, act: Callable[[Observation, int], Chunk], seed: int = 0):
        """`act` is that of a policy, local or remote."""
        self.late_chunks = 0  # How often the actions ran out, so that `step` had to wait.
        self._act, self._seeds = act, np.random.default_rng(seed)
        self._thread = ThreadPoolExecutor(1, "policy")
        self._plan: Chunk = np.zeros((0, 0))  # From the coming step on.
        self._horizon = 0
        self._asked: Future[Chunk] | None = None
        self._age = 0  # Steps since then.
        self._delays: collections.deque[int] = collections.deque(maxlen=_REMEMBERED_DELAYS)

    def step(self, observation: Observation) -> Float[np.ndarray, "dims"]:
        """The action to run now. It waits only for the first chunk, and for one that is too late."""
        if self._asked and (self._asked.done() or not len(self._plan)):
            self._receive()
        expected = max(self._delays, default=self._horizon // 4)
        if not self._asked and len(self._plan) <= max(self._horizon // 2, expected + 1):
            self._ask(observation, min(expected, len(self._plan)))
            if not len(self._plan):
                self._receive()
        action, self._plan, self._age = self._plan[0], self._plan[1:], self._age + 1
        return action

    def _ask(self, observation: Observation, committed: int) -> None:
        # A camera's driver may write its next picture into the same array.
        planned = dataclasses.replace(
            observation, plan=self._plan if len(self._plan) else None, committed=committed
        )
        seed = int(self._seeds.integers(2**31))
        self._asked, self._age = self._thread.submit(self._act, copy.deepcopy(planned), seed), 0

    def _receive(self) -> None:
        assert self._asked
        asked, self._asked = self._asked, None
        late = bool(self._horizon) and not asked.done()
        if late:
            self.late_chunks += 1
            log.warning("The actions ran out before the next chunk came. The robot waits.")
        chunk = asked.result()
        if self._horizon:
            self._delays.append(self._age + late)
        self._plan, self._horizon = chunk[self._age :], len(chunk)

    def close(self) -> None:
        self._thread.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
