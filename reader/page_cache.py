"""Keeps a large file from filling the page cache as it is written.

The writes then use the same few pages again. In a virtual machine, fresh ones can cost eight times
as much, and anywhere they push out the files of the program that is being recorded.
"""

import contextlib
import os
import time

_KEPT, _STEP, _WINDOW = 8 << 20, 4 << 20, 32 << 20
_LONG_WAIT, _REST = 0.02, 20  # seconds; and for how many times as long the disk is then spared


class DropBehind:
    def __init__(self) -> None:
        self._due = _KEPT + _STEP
        self._resting_until = 0.0

    def written(self, descriptor: int, size: int) -> None:
        """One piece of advice sends new pages to the disk, and a later one frees them."""
        if size < self._due or (before := time.monotonic()) < self._resting_until:
            return
        self._due, start = size + _STEP, max(_KEPT, size - _WINDOW)
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, start, size - start, os.POSIX_FADV_DONTNEED)
        if (waited := time.monotonic() - before) > _LONG_WAIT:  # it must not set the pace
            self._resting_until = before + _REST * waited
