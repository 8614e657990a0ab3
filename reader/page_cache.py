"""Keeps a large file from filling the page cache as it is written.

The writes then use the same few pages again. In a virtual machine, fresh ones can cost eight times
as much, and anywhere they push out the files of the program that is being recorded.
"""

import contextlib
import os
import time

_KEPT, _STEP, _WINDOW = 8 << 20, 4 << 20, 32 << 20
_REST = 10  # times as long as a wait for the disk, for which that is then spared


class DropBehind:
    def __init__(self) -> None:
        self._due = _KEPT + _STEP
        self._resting_until = 0.0

    def written(self, descriptor: int, size: int) -> None:
        """One piece of advice sends new pages to the disk, and a later one frees them."""
        if size < self._due or (before := time.monotonic()) < self._resting_until:
            return
        self._due, start = size + _STEP, max(_KEPT, size - _WINDOW)
        worked = time.thread_time()
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, start, size - start, os.POSIX_FADV_DONTNEED)
        worked, after = time.thread_time() - worked, time.monotonic()
        self._resting_until = after + _REST * (after - before - worked)  # it must not set the pace
