"""A setting of the whole process, which a command may change and a library may not."""

import ctypes

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # as glibc's malloc.h numbers them


def reuse_large_buffers() -> None:
    """glibc hands each freed buffer of some megabytes back to the kernel, which then has to clear the next one."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 128 << 20)
