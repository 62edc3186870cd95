"""Read scattered parts of mapped files from a cold disk without waste.

On a miss, the kernel reads a wide window round the page. That suits a pass in order, and wastes most of the window on
a shuffled row. So a reader of shuffled rows first asks for just their pages, which then come side by side. Asking
costs as much as copying a row that is in memory, so it is done only while the disk is being read.
"""

import mmap
import resource
import time

from tokenloom.arrays import Int64s

_QUIET_SECONDS = 0.5  # after so long without a read from the disk, the data is taken to be in memory


class _DiskWatch:
    def __init__(self) -> None:
        self._reads, self._last_read_at = -1, 0.0

    def is_busy(self) -> bool:
        usage, now = resource.getrusage(resource.RUSAGE_SELF), time.monotonic()
        reads = usage.ru_inblock + usage.ru_majflt
        if reads != self._reads:
            self._reads, self._last_read_at = reads, now
        return now - self._last_read_at < _QUIET_SECONDS


_DISK = _DiskWatch()


def reads_reach_the_disk() -> bool:
    """Whether this process has lately had to fetch anything from a disk. True at first, when nothing is known."""
    return _DISK.is_busy()


def ask_for_pages(mapped: mmap.mmap, begins: Int64s, ends: Int64s) -> None:
    """Have the kernel start to read these ranges of bytes, and nothing round them."""
    filled = begins < ends
    firsts = begins[filled] - begins[filled] % mmap.PAGESIZE
    for first, length in sorted(zip(firsts.tolist(), (ends[filled] - firsts).tolist(), strict=True)):
        mapped.madvise(mmap.MADV_WILLNEED, first, length)
