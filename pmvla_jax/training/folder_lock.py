"""Keeping a second job out of a run folder."""

import contextlib
import fcntl
import threading
import time
import uuid
from collections.abc import Iterator

from etils import epath

from pmvla_jax.errors import InputError
from pmvla_jax.formats.locations import is_remote

LOCK = ".lock"
HEARTBEAT_SECONDS = 10.0


@contextlib.contextmanager
def locked(folder: epath.Path) -> Iterator[None]:
    """The lock ends with its process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    busy = InputError(f"Another job is writing to {folder}.")
    if is_remote(folder):
        with _leased(folder / LOCK, busy):
            yield
        return
    with open(folder / LOCK, "w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy from None
        yield


@contextlib.contextmanager
def _leased(path: epath.Path, busy: InputError) -> Iterator[None]:
    """A bucket has no locks. The holder keeps rewriting a file; one that stays the same is abandoned."""

    def stays(content: bytes, beats: float) -> bool:
        time.sleep(beats * HEARTBEAT_SECONDS)
        return path.exists() and path.read_bytes() == content

    def beat() -> bytes:
        path.write_bytes(content := uuid.uuid4().hex.encode())
        return content

    def keep_beating() -> None:
        while not stop.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                beat()

    if path.exists() and not stays(path.read_bytes(), 3):
        raise busy
    if not stays(beat(), 0.5):  # Of two jobs that start together, the later writer wins.
        raise busy
    stop = threading.Event()
    heart = threading.Thread(target=keep_beating, daemon=True)
    heart.start()
    try:
        yield
    finally:
        stop.set()
        heart.join()
        path.unlink(missing_ok=True)
