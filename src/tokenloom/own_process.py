"""Settings of the whole process. A command or one of our workers may change them, and a library call may not."""

import atexit
import contextlib
import gc
import os
import sys
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # as glibc's malloc.h numbers them


def start_and_end_quickly() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # we multiply no matrices; idle threads slow the start
    gc.set_threshold(100_000)  # most objects are made by imports and never become garbage
    atexit.register(gc.freeze)  # spares the last search for cycles, at exit


def discard_closed_output() -> None:
    """A stream that was closed at the start, as by `>&-`, is None in Python. What is printed to it goes nowhere."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115 (it stays open, as a standard stream does)


@contextlib.contextmanager
def ending_at_once() -> Iterator[None]:
    """Leave a command's objects for the system to free: to take a tokenizer apart costs a twentieth of a small job.

    Python still joins all threads first, and runs every exit handler that is registered within. A command flushes what
    it prints and reports any failure itself, so only what a library may have printed is left to flush here.
    """
    status: list[int] = []

    def end() -> None:
        if status:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError):
                    stream.flush()
            os._exit(status[0])

    atexit.register(end)
    try:
        yield
    except SystemExit as stop:
        status += [stop.code] if isinstance(stop.code, int) else []
        raise


def reuse_large_buffers() -> None:
    """glibc hands each freed buffer of some megabytes back to the kernel, which then has to clear the next one."""
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 128 << 20)
