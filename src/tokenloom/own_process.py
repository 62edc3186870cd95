"""Settings of the whole process. A command or one of our workers may change them, and a library call may not."""

import atexit
import gc
import os

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # as glibc's malloc.h numbers them


def start_and_end_quickly() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # we multiply no matrices; idle threads slow the start
    gc.set_threshold(100_000)  # most objects are made by imports and live to the end,
    atexit.register(gc.freeze)  # where there is no use in searching them for cycles


def reuse_large_buffers() -> None:
    """glibc hands each freed buffer of some megabytes back to the kernel, which then has to clear the next one."""
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 128 << 20)
