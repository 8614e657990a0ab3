"""What the engines tell the encoder: each thread's log of the paths that it took.

A path is a stretch of code with one way through it: some conditional branches that are not
taken, and an ending. A log entry is a path's 32-bit id. Unless the path is DIRECT, 64 bits
follow: the target for INDIRECT and RETURN, and a TSC for the others.
"""

from __future__ import annotations

import struct
from collections.abc import Callable

from ptcap.capture.host._native import read_tsc

DIRECT = 0  # goes on at `next`
INDIRECT = 1
RETURN = 2
KERNEL = 3  # ends in an instruction that enters the kernel
RESUME = 4  # comes back from the kernel, at `next`
INTERRUPT = 5  # is taken into the kernel, where the path before it led

_PATH = struct.Struct("<QQQBBB5x")  # struct path: next, pushed, born, kind, branches, taken
_ENTRY = struct.Struct("<I")
_LONG_ENTRY = struct.Struct("<IQ")
_BATCH = 1 << 16

Entries = bytes | bytearray | memoryview


class Paths:
    """Numbers the paths of a recording, and holds the new ones until the encoder takes them."""

    def __init__(self) -> None:
        self.new = bytearray()  # the translator appends to this too
        self.first_new = 0
        self._known: dict[tuple[int, ...], int] = {}

    def find(self, *fields: int) -> int:
        """The id of the path with these fields, which are those of `_PATH`."""
        if (path := self._known.get(fields)) is None:
            path = self._known[fields] = self.first_new + len(self.new) // _PATH.size
            self.new += _PATH.pack(*fields)
        return path

    def take_new(self) -> bytes:
        new = bytes(self.new)
        self.new.clear()
        self.first_new += len(new) // _PATH.size
        return new


class Log:
    """One thread's entries, on their way to `send`."""

    def __init__(
        self, paths: Paths, send: Callable[[Entries, Callable[[], None] | None], None]
    ) -> None:
        self.running = False  # whether the last entry leaves the thread in user mode
        self._paths = paths
        self._send = send
        self._entries = bytearray()

    def extend(self, entries: Entries) -> None:
        self._entries += entries
        if len(self._entries) >= _BATCH:
            self.flush()

    def lend(self, entries: memoryview, give_back: Callable[[], None]) -> None:
        """Pass on many entries with no copy. `give_back` is called from the encoder's thread."""
        self.flush()
        self._send(entries, give_back)

    def flush(self) -> None:
        if self._entries:
            entries, self._entries = self._entries, bytearray()
            self._send(entries, None)

    def took(self, path: int, payload: int | None = None) -> None:
        self.extend(_ENTRY.pack(path) if payload is None else _LONG_ENTRY.pack(path, payload))

    def reached(
        self, ip: int, born: int, branches: int = 0, taken: int = 0, pushed: int = 0
    ) -> None:
        self.took(self._paths.find(ip, pushed, born, DIRECT, branches, taken))

    def jumped(self, ip: int, born: int, kind: int, pushed: int = 0) -> None:
        self.took(self._paths.find(0, pushed, born, kind, 0, 0), ip)

    def resume(self, ip: int) -> None:
        if not self.running:
            self.running = True
            self.took(self._paths.find(ip, 0, 0, RESUME, 0, 0), read_tsc())

    def enter_kernel(self, born: int) -> None:
        self._stop(KERNEL, born)

    def interrupt(self) -> None:
        self._stop(INTERRUPT, 0)

    def _stop(self, kind: int, born: int) -> None:
        if self.running:
            self.running = False
            self.took(self._paths.find(0, 0, born, kind, 0, 0), read_tsc())
