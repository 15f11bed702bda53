"""Reading a host's rows ahead of the training step, with Grain."""

import dataclasses
import os
from collections.abc import Sequence

import grain
import numpy as np
from absl import flags

from pmvla_jax.data.rows import Rows
from pmvla_jax.errors import InputError
from pmvla_jax.inputs.batch import Batch
from pmvla_jax.workers import start_loader_worker

_MOST_WORKERS = 64


@dataclasses.dataclass(frozen=True)
class _RowReader:
    rows: Rows
    lanes: Sequence[int | None]

    def __call__(self, index: int) -> Batch | InputError:
        step, position = divmod(index, len(self.lanes))
        if (lane := self.lanes[position]) is None:
            return self.rows.processor.collator.empty(1, self.rows.budgets)
        try:
            return self.rows.row(step, lane)
        except InputError as error:  # Raised here, Grain would bury it in a worker's traceback.
            return InputError(str(error))


def load_batches(
    rows: Rows, lanes: Sequence[int | None], steps: range, workers: int | None = None
) -> grain.IterDataset:
    """For each of `steps`, the rows `lanes` as one batch. None stands for an empty row."""
    workers = default_workers() if workers is None else workers
    indices = grain.MapDataset.range(steps.start * len(lanes), steps.stop * len(lanes))
    loaded = indices.map(_RowReader(rows, lanes)).to_iter_dataset(grain.ReadOptions(0, 0))
    if workers:
        flags.FLAGS.mark_as_parsed()  # Grain's workers read absl's flags, which nothing else parses.
        ahead = -(-len(lanes) // workers)
        loaded = loaded.mp_prefetch(
            grain.MultiprocessingOptions(workers, per_worker_buffer_size=ahead), start_loader_worker
        )
    return grain.experimental.ThreadPrefetchIterDataset(
        loaded.batch(len(lanes), batch_fn=_join), prefetch_buffer_size=2
    )


def default_workers() -> int:
    """A few cores stay with the step; on a small machine one thread reads."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores - 4, 0) * 3 // 4, _MOST_WORKERS)


def _join(rows: Sequence[Batch | InputError]) -> Batch:
    for row in rows:
        if isinstance(row, InputError):
            raise row
    return Batch(*map(np.concatenate, zip(*rows, strict=True)))  # type: ignore[arg-type]
