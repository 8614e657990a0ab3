"""The areas in which threads keep their slots and their logs."""

from __future__ import annotations

import mmap
import queue
import struct
from collections.abc import Callable

from ptcap.capture.software.tracing.inject import Call
from ptcap.capture.software.translator._native import LOG_END, SLOT_INDEX, SLOT_OLD_MASK, SLOTS_SIZE
from ptcap.capture.software.translator.shared_memory import Shared

AREA_SIZE = 1 << 20

# A full log stops its thread, so a process that has filled so many gets a few larger areas.
# By then the stops have cost as much as the first use of those pages will.
_BUSY, _LARGE_AREAS, _LARGE_SIZE = 200, 3, 8 << 20
_SETUP = struct.Struct("<qQQQ24xQ")  # INDEX, TARGET, MASK_AT, CLOSED and IN_KERNEL


class LogArea:
    """`address` is that of the slots."""

    def __init__(self, start: int, memory: memoryview) -> None:
        self.size = len(memory) - SLOTS_SIZE + LOG_END  # of the log
        self.address = start + len(memory) - SLOTS_SIZE
        self.slots = memory[-SLOTS_SIZE:].cast("Q")
        self._memory = memory

    def __lt__(self, other: LogArea) -> bool:
        """The order in which to use them."""
        return self.size > other.size

    def prepare(self, *, gates_closed: bool) -> None:
        """Empty the log, for a thread that is about to enter the cache."""
        fields = (-self.size, 0, self.address + SLOT_OLD_MASK, gates_closed, 0)
        _SETUP.pack_into(self.slots, SLOT_INDEX, *fields)

    def entries(self) -> memoryview:
        return self._memory[: (self.slots[SLOT_INDEX // 8] + self.size) % 2**64]


class LogAreas:
    """The pool of areas. A full one is lent to the encoder, and its thread takes another."""

    def __init__(self, shared: Shared, start: int) -> None:
        """They fill `shared` from the offset `start`."""
        self._shared = shared
        self._free: queue.PriorityQueue[LogArea] = queue.PriorityQueue()
        self._views: list[mmap.mmap] = []
        self._total = self._held = self._filled = 0
        self._add(start, AREA_SIZE)

    @property
    def scarce(self) -> bool:
        """Whether too few are left for threads to run while the encoder works."""
        return self._total - self._held < 3

    @property
    def are_all_free(self) -> bool:
        return self._free.qsize() == self._total

    def double(self, call: Call) -> None:
        self._grow(call, self._total, AREA_SIZE)

    def has_just_become_busy(self) -> bool:
        is_busy = self._filled == _BUSY
        self._filled += is_busy
        return is_busy

    def erase(self) -> None:
        self._filled = 0
        for view in self._views:
            view.madvise(mmap.MADV_REMOVE)

    def add_large(self, call: Call) -> None:
        self._grow(call, _LARGE_AREAS, _LARGE_SIZE)

    def take(self) -> LogArea:
        """This waits for the encoder if it has all the others."""
        self._held += 1
        return self._free.get()

    def release(self, area: LogArea) -> Callable[[], None]:
        """The area's thread is done with it. It is free once the result has been called."""
        self._held -= 1
        self._filled += self._filled < _BUSY and len(area.entries()) > area.size // 2
        return lambda: self._free.put(area)

    def _grow(self, call: Call, count: int, size: int) -> None:
        start = self._shared.size
        self._shared.grow(call, start + count * size)
        self._add(start, size)

    def _add(self, start: int, size: int) -> None:
        self._views.append(self._shared.view(start))
        memory = memoryview(self._views[-1])
        for offset in range(0, len(memory), size):
            address = self._shared.address + start + offset
            self._free.put(LogArea(address, memory[offset : offset + size]))
            self._total += 1
