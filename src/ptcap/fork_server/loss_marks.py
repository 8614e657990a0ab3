"""Tells AFL that a run lost trace, in the only way that it hears: as coverage that is new.

A fixed counter would be new only once. So each such input fills a counter that no run has touched.
It gets the same one each time, or AFL would call the program unstable. An edge that later has that
counter is still new to AFL, unless it too runs 128 times.
"""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import os
import signal
from collections.abc import Iterable

from ptcap.capture.forking import memory
from ptcap.errors import RecordingError
from ptcap.reader.files import open_regular

MOST_MARKS = 16384


class LossMarks:
    def __init__(
        self, touched: mmap.mmap | bytearray, arguments: Iterable[str], shared: memoryview
    ) -> None:
        """`touched` is not 0 where any run so far has had an edge.

        The input is in `shared` memory if there is any, or else in an argument's file or stdin.
        """
        self._touched, self._arguments, self._shared = touched, list(arguments), shared
        self._marks: dict[bytes, int] = {}

    def mark(self, bitmap: memoryview, status: int) -> None:
        """For the run that has just ended with this wait status."""
        # A hang often outgrows the trace, and AFL keeps no hang as a seed: they share one mark.
        digest = b"" if status == signal.SIGKILL else self._digest()
        if digest not in self._marks:
            start = int.from_bytes(digest, "little") % len(self._touched)
            if (index := self._touched.find(b"\0", start)) < 0:
                index = self._touched.find(b"\0", 0)
            if index < 0 or len(self._marks) == MOST_MARKS:
                raise RecordingError(
                    f"{len(self._marks):,} inputs have lost trace, and AFL can be told of no more",
                    remedy="on hardware, cover less code, raise `ulimit -Hl`, or pass --backend "
                    "software; in software, see the fork server's limits in the manual",
                )
            self._marks[digest], self._touched[index] = index, 1
        bitmap[self._marks[digest]] = 255

    def _digest(self) -> bytes:
        """AFL does not say which argument is the input, but the others stay as they are."""
        digest = hashlib.blake2b(digest_size=16)
        if self._shared:
            digest.update(self._shared[: 4 + int.from_bytes(self._shared[:4], "little")])
            return digest.digest()
        names = (name for word in self._arguments for name in (word, word.partition("=")[2]))
        for name in ("/proc/self/fd/0", *names):
            with contextlib.suppress(OSError), open_regular(name) as file:
                digest.update(os.pread(file.fileno(), memory.LARGEST_INPUT, 0))
        return digest.digest()
