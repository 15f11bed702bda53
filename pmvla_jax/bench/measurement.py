"""Timing a function, and the record of a result."""

import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

_MIN_CALLS = 5
_MAX_CALLS = 300
_TARGET_SECONDS = 2.0
_TIMEOUT_SECONDS = 60.0


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The duration of one call. With fewer than 100 calls, `p99_seconds` is close to the maximum."""

    seconds: float  # The median.
    description: str
    p99_seconds: float | None = None
    call_count: int = 1
    first_seconds: float | None = None  # Compilation and the first call.
    samples: float | None = None  # Training examples per call.
    flops: float | None = None  # Model FLOPs per call.
    read_bytes: float | None = None  # The minimum that a call reads from device memory.
    floor_seconds: float | None = None  # A lower bound that does not follow from `flops` and `read_bytes`.
    profile: dict[str, dict[str, float]] | None = None  # Device seconds by component and kernel type.

    @classmethod
    def from_durations(
        cls, durations: Sequence[float], description: str, samples: float | None = None
    ) -> "Measurement":
        """Summarizes `durations`, in seconds, by their median and 99th percentile."""
        median, p99 = np.percentile(durations, [50, 99]).tolist()
        return cls(median, description, p99, len(durations), samples=samples)


@dataclasses.dataclass(frozen=True)
class Check:
    """A test of the device's results."""

    passed: bool
    description: str


Results = Mapping[str, Measurement | Check]
# What a job returns once it has compiled. It is called when the job has the device to itself.
TimingFunction = Callable[[], Results]


def time_call(function: Callable[[], object]) -> float:
    """Returns the wall-clock seconds of one call of `function`."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure(function: Callable[[], object], description: str, samples: int | None = None) -> Measurement:
    """Times the calls of `function` after the first. `function` must block until its result is ready."""
    first_seconds = time_call(function)
    durations = [time_call(function)]
    while len(durations) < _MAX_CALLS:
        if sum(durations) > (_TARGET_SECONDS if len(durations) >= _MIN_CALLS else _TIMEOUT_SECONDS):
            break
        durations.append(time_call(function))
    measurement = Measurement.from_durations(durations, description, samples)
    return dataclasses.replace(measurement, first_seconds=first_seconds)
