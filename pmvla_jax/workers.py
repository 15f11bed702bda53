"""Worker processes that do not outlive a killed parent."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor

from pmvla_jax.allocator import reuse_freed_memory


def process_pool(workers: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), initializer=exit_with_parent)


def exit_with_parent() -> None:
    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def start_loader_worker(index: int, count: int) -> None:
    """Slurm and terminals signal every process of a job, but the run needs its batches until it has saved."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    reuse_freed_memory()
    exit_with_parent()
