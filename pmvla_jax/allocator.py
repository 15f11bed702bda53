"""A process-wide setting that our commands and workers make. Importing the library does not."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def reuse_freed_memory() -> None:
    """For work on a CPU, and best called before any thread starts.

    XLA and NumPy allocate scratch memory on every call, and glibc returns large blocks to the system, so each
    call would fault all of its pages in again. That is a third of a small model's step or a loader's time.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)
