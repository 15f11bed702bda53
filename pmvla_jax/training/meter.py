"""Throughput, utilisation and input wait."""

import collections
import time
from collections.abc import Iterator

from pmvla_jax.inputs.batch import Batch
from pmvla_jax.training import flops
from pmvla_jax.training.objectives import Counts
from pmvla_jax.training.startup import Run


class Meter:
    """Rates since the last report."""

    def __init__(self, run: Run):
        self._run, self._peak = run, flops.peak_flops(run.recipe.dtype)
        self.restart()

    def restart(self) -> None:
        self._start, self._waited, self._counts = (
            time.perf_counter(),
            0.0,
            collections.defaultdict[str, float](float),
        )

    def timed(self, batches: Iterator[Batch]) -> Batch:
        start = time.perf_counter()
        batch = next(batches)
        self._waited += time.perf_counter() - start
        return batch

    def add(self, metrics: dict[str, float]) -> None:
        for name in Counts._fields:
            self._counts[name] += metrics[name]

    def rates(self) -> dict[str, float]:
        seconds, spec = time.perf_counter() - self._start, self._run.rows.processor.spec
        work = flops.training_flops(self._run.recipe, spec.architecture, spec.images.canvas, self._counts)
        return {
            "samples_per_second": self._counts["examples"] / seconds,
            "tokens_per_second": self._counts["tokens"] / seconds,
            "mfu": work / seconds / self._peak,
            "input_wait": self._waited / seconds,
        }
