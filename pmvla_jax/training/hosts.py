"""Joining the other hosts of a job, agreeing with them, and stopping together."""

import contextlib
import logging
import os
import re
import signal
import threading
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from pmvla_jax.errors import InputError

_LOST_PEER = re.compile(r"gloo|nccl|UNAVAILABLE|DEADLINE_EXCEEDED|heartbeat", re.IGNORECASE)

log = logging.getLogger(__name__)


def join(
    coordinator: str | None, processes: int | None, process: int | None, heartbeat_seconds: int = 100
) -> None:
    """Without arguments JAX finds the job itself, which on a TPU pod asks the cloud's metadata service."""
    if coordinator and (processes is None or process is None or not 0 <= process < processes):
        raise InputError("--coordinator needs --processes N and --process I, with I from 0 to N - 1.")
    jax.distributed.initialize(
        coordinator,
        processes,
        process,
        cluster_detection_method="deactivate" if coordinator else None,
        heartbeat_timeout_seconds=heartbeat_seconds,
    )


def is_first() -> bool:
    return jax.process_index() == 0


def on_any_host(condition: bool) -> bool:
    return (
        bool(multihost_utils.process_allgather(np.array(condition)).any())
        if jax.process_count() > 1
        else condition
    )


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Waits for all hosts at its end. If one was refused, all stop, rather than wait for it later."""
    try:
        yield
    except InputError:
        on_any_host(True)
        raise
    if on_any_host(False):
        raise InputError("Another host of this job was refused; its log says why.")


@contextlib.contextmanager
def leaving_when_a_peer_is_lost() -> Iterator[None]:
    """Ends the process at once: any clean-up would wait for the host that is gone."""
    try:
        yield
    except Exception as error:
        if jax.process_count() == 1 or isinstance(error, InputError) or not _LOST_PEER.search(str(error)):
            raise
        log.error(
            "Another host of this job has stopped. Saved checkpoints are safe, and the same command resumes."
        )
        os._exit(1)


@contextlib.contextmanager
def preemption() -> Iterator[Callable[[int], bool]]:
    """Gives a test, for every step, of whether to save and stop. All hosts get the same answer."""
    if jax.process_count() > 1:
        yield multihost_utils.reached_preemption_sync_point  # JAX's runtime catches SIGTERM itself.
        return
    if threading.current_thread() is not threading.main_thread():
        yield lambda step: False
        return
    received = threading.Event()

    def handle(number: int, _: object) -> None:
        if received.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.set()
        os.write(2, b"Saving before stopping.\n")

    before = {number: signal.signal(number, handle) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield lambda step: received.is_set()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
