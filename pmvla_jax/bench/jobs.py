"""Running jobs in separate processes: they compile side by side, and are then timed one at a time."""

import contextlib
import dataclasses
import importlib
import logging
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

from pmvla_jax.allocator import reuse_freed_memory
from pmvla_jax.training.hardware import claim_accelerator_memory

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Job:
    name: str
    function_path: str  # "module:function". It compiles, and returns a `TimingFunction`.
    arguments: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class JobFailure:
    reason: str


def run_jobs(
    jobs: Sequence[Job], max_parallel: int, deadline: float, compile_deadline: float | None = None
) -> Iterator[tuple[Job, Any]]:
    """Yields each job with its results or a `JobFailure`, in order. Deadlines are `time.monotonic` values.

    A job that is still compiling at `compile_deadline` is stopped, so that the others can be timed.
    """
    for start in range(0, len(jobs), max_parallel):
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(_Worker(job)) for job in jobs[start : start + max_parallel]]
            failures = [worker.receive(compile_deadline or deadline) for worker in workers]
            for worker, failure in zip(workers, failures, strict=True):
                yield worker.job, failure or worker.run_timing(deadline)


class _Worker(contextlib.AbstractContextManager):
    def __init__(self, job: Job):
        self.job = job
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=_run_job, args=(job, child_connection))
        self._process.start()
        child_connection.close()

    def receive(self, deadline: float) -> Any:
        """Returns the process's next message, and stops the process if that is a failure."""
        try:
            is_ready = self._connection.poll(max(deadline - time.monotonic(), 0))
            message = self._connection.recv() if is_ready else JobFailure("out of time")
        except (EOFError, ConnectionError):
            self._process.join()
            message = JobFailure(f"the process exited with status {self._process.exitcode}")
        if isinstance(message, JobFailure):
            self._stop()
        return message

    def run_timing(self, deadline: float) -> Any:
        """Returns the job's results, once its process has released the device."""
        with contextlib.suppress(ConnectionError):  # `receive` reports it.
            self._connection.send(None)
        results = self.receive(deadline)
        self._stop()
        return results

    def _stop(self) -> None:
        assert self._process.pid is not None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()

    def __exit__(self, *exception: object) -> None:
        self._stop()


def _run_job(job: Job, connection: Connection) -> None:
    os.setpgrp()  # So that the commands that a job starts are stopped with it.
    start = time.perf_counter()
    reuse_freed_memory()
    claim_accelerator_memory()
    # Processes share the device while they compile. Without caches, their compile times are comparable.
    os.environ.update(
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
        JAX_ENABLE_COMPILATION_CACHE="false",
    )
    logging.basicConfig(format=f"[{job.name}] %(message)s")
    logging.getLogger("pmvla_jax").setLevel(logging.INFO)
    try:
        module_name, function_name = job.function_path.split(":")
        run_timing = getattr(importlib.import_module(module_name), function_name)(*job.arguments)
        log.info("ready after %.0f s", time.perf_counter() - start)
        connection.send(None)
        connection.recv()
        connection.send(run_timing())
    except Exception as error:  # Out of memory, a missing package or a compiler error: other jobs continue.
        traceback.print_exc()
        connection.send(JobFailure(f"{type(error).__name__}: {error}".strip().splitlines()[0][:200]))
