"""A process's home: the routines that its units share, and the tables that those read."""

from __future__ import annotations

import struct

from ptcap.capture.software.tracing.syscalls import GATES
from ptcap.capture.software.translator import _native as layout
from ptcap.capture.software.translator.log_areas import AREA_SIZE, LogAreas
from ptcap.capture.software.translator.shared_memory import Shared

FIRST_SIZE = layout.HOME_SIZE + 4 * AREA_SIZE
FIRST_PAGE = layout.ROUTINES.ljust(layout.HOME_GATES, b"\0") + GATES  # as far as it is used

_UNIT_HEADER = struct.Struct("<5Q")
_ZEROS = memoryview(bytes(layout.HOME_SIZE))


class Home:
    """Running threads read these tables, so each word is changed whole, and in a safe order."""

    def __init__(self, shared: Shared, private_unit: int) -> None:
        self.shared, self.address = shared, shared.address
        self.areas = LogAreas(shared, layout.HOME_SIZE)
        self._bytes = memory = memoryview(shared.view(0, layout.HOME_SIZE))
        self._words = memory.cast("Q")
        self._table = memory[layout.HOME_TABLE :].cast("i")
        self._guards: list[range] = []
        memory[: len(FIRST_PAGE)] = FIRST_PAGE
        self._words[layout.HOME_PRIVATE // 8] = self._private_unit = private_unit

    def erase(self) -> None:
        """For another process, which will have the first page in memory of its own."""
        self._bytes[:] = _ZEROS
        self._words[layout.HOME_PRIVATE // 8] = self._private_unit
        self._guards.clear()
        self.areas.erase()

    def unit_header(self, base: int) -> bytes:
        """How a unit starts in this process."""
        routines = (self.address + layout.ROUTINES_TRAP, self.address + layout.ROUTINES_SYSTEM_CALL)
        return _UNIT_HEADER.pack(base, -base % 2**64, self.address, *routines)

    def scratch(self, text: bytes) -> int:
        """The address of a copy of `text`."""
        self._bytes[layout.HOME_SCRATCH : layout.HOME_SCRATCH + len(text)] = text
        return self.address + layout.HOME_SCRATCH

    def list_unit(self, index: int, code: range, unit: int) -> None:
        """Have branches into `code` look in the unit at that address."""
        at = layout.HOME_DIRECTORY // 8 + 3 * index
        self._words[at + 1] = 0
        self._words[at] = code.start
        self._words[at + 1] = len(code)
        self._words[at + 2] = unit

    def await_return(self, table: int, address: int) -> None:
        """Have returns to `address` log a result, by the recipe that has this number."""
        self._bytes[layout.HOME_AWAITED + (table - 1) * layout.AWAITED_SIZE + address % 2**16] = 1

    def forget_landing(self, target: int) -> None:
        self._table[target & 0xFFFF] = 0

    def forget_landings(self) -> None:
        self._bytes[layout.HOME_TABLE :] = _ZEROS[layout.HOME_TABLE :]

    def guard(self, start: int, end: int) -> None:
        """Have every system call that changes the mappings of this range trap, from now on."""

        def distance(index: int) -> int:
            return max(self._guards[index].start - end, start - self._guards[index].stop)

        index = min(range(len(self._guards)), key=distance, default=0)
        if self._guards and (distance(index) <= 0 or len(self._guards) == layout.MOST_GUARDS):
            nearest = self._guards[index]
            self._guards[index] = range(min(start, nearest.start), max(end, nearest.stop))
        else:
            index = len(self._guards)
            self._guards.append(range(start, end))
        at = layout.HOME_GUARDS // 8 + 2 * index
        self._words[at] = self._guards[index].start
        self._words[at + 1] = min(self._guards[index].stop, 2**64 - 1)
        self._words[layout.HOME_GUARD_COUNT // 8] = len(self._guards)

    def inherit_guards(self, parent: Home) -> None:
        for guard in parent._guards:
            self.guard(guard.start, guard.stop)
