import dataclasses
import threading

import numpy as np
import pytest

from pmvla_jax import InputError, Observation
from pmvla_jax.serving.control import ControlLoop
from tests.support import case_observation, close


class Clocked:
    """A policy whose answers take `delay` steps. An action holds its own step, and its chunk's first."""

    def __init__(self, delay, horizon=12):
        self.delay, self.horizon, self.now, self.requests = delay, horizon, 0, []
        self.moved = threading.Condition()

    def act(self, observation, seed):
        start = int(observation.state[0])
        self.requests.append(observation)
        with self.moved:  # A loop that waits for this answer has stopped the clock.
            self.moved.wait_for(lambda: not start or self.now >= start + self.delay, timeout=0.5)
        return np.stack([start + np.arange(self.horizon), np.full(self.horizon, start)], axis=1)

    def run(self, steps):
        actions, state = [], np.zeros(1)
        with ControlLoop(self.act) as loop:
            for step in range(steps):
                state[0] = step  # The same array each time, as a driver may give.
                actions.append(loop.step(Observation([], state)))
                with self.moved:
                    self.now = step + 1
                    self.moved.notify_all()
                if loop._asked and loop._age >= self.delay:
                    loop._asked.exception()
        return np.array(actions), loop.late_chunks


@pytest.mark.parametrize("delay", [1, 3, 5])
def test_actions_stay_anchored_to_their_observation_and_never_run_out(delay):
    policy = Clocked(delay)
    actions, late = policy.run(40)
    assert (actions[:, 0].tolist(), late) == (list(range(40)), 0)
    assert len(set(actions[:, 1])) >= 5
    assert policy.requests[0].plan is None
    for request in policy.requests[1:]:
        assert request.plan[0, 0] == request.state[0]
    assert policy.requests[-1].committed == delay


def test_a_chunk_that_is_too_late_is_flagged(monkeypatch):
    warnings = []
    monkeypatch.setattr("pmvla_jax.serving.control.log.warning", warnings.append)
    actions, late = Clocked(delay=9, horizon=6).run(10)
    assert actions[:, 0].tolist() == list(range(10))
    assert late == len(warnings) > 0


def test_a_failed_request_is_raised_and_the_next_step_asks_again():
    answers = iter([None, np.ones((4, 2))])

    def act(observation, seed):
        if (answer := next(answers)) is None:
            raise InputError("the server is gone")
        return answer

    with ControlLoop(act) as loop:
        with pytest.raises(InputError, match="gone"):
            loop.step(Observation([]))
        assert loop.step(Observation([])).tolist() == [1, 1]


def test_the_soft_mask_is_the_published_one(policy):

    seen = dataclasses.replace(
        case_observation(np.random.default_rng(0)), plan=np.zeros((5, 10)), committed=2
    )
    falling = [c * (np.exp(c) - 1) / (np.e - 1) for c in (3 / 4, 2 / 4, 1 / 4)]
    close(policy.processor.task(seen, policy.spec.embodiment()).control.kept, [1, 1, *falling, 0, 0, 0], 1e-9)
