"""Tells AFL that a run lost trace, in the only way that it hears: as coverage that is new.

A fixed counter would be new only once. So each such input gets a mark of its own, in counters
beyond those of the edges. It gets the same one each time, or AFL would call the program unstable.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import signal
from collections.abc import Iterable

from ptcap.capture.forking import memory
from ptcap.errors import RecordingError
from ptcap.reader.files import open_regular

COUNTERS = 4096
_CLASSES = 1, 2, 3, 4, 8, 16, 32, 128  # a count from each of AFL's
_MARKS = COUNTERS * len(_CLASSES)


class LossMarks:
    def __init__(self, counters: memoryview, arguments: Iterable[str], shared: memoryview) -> None:
        """The input is in `shared` memory if there is any, else in an argument's file or stdin."""
        self._counters, self._arguments, self._shared = counters, list(arguments), shared
        self._marks: dict[bytes, int] = {}
        self._taken: set[int] = set()

    def mark(self, status: int) -> None:
        """For the run that has just ended with this wait status."""
        # A hang often outgrows the trace, and AFL keeps no hang as a seed.
        number = 0 if status == signal.SIGKILL else self._number_of(self._digest())
        self._counters[number % COUNTERS] = _CLASSES[number // COUNTERS]

    def _number_of(self, digest: bytes) -> int:
        if digest not in self._marks:
            if len(self._marks) == _MARKS - 1:
                raise RecordingError(
                    f"{_MARKS - 1:,} inputs have lost trace, and AFL can be told of no more",
                    remedy="cover less code, raise `ulimit -l`, or pass --backend software",
                )
            number = int.from_bytes(digest, "little") % _MARKS
            while not number or number in self._taken:
                number = (number + 1) % _MARKS
            self._marks[digest] = number
            self._taken.add(number)
        return self._marks[digest]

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
