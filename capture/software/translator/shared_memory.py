"""Memory that both the tracer and a traced process have mapped."""

from __future__ import annotations

import mmap
import os
import queue
import struct
from collections.abc import Callable

from ptcap.capture.software.tracing.inject import Call
from ptcap.capture.software.translator import layout

_MMAP, _MUNMAP, _CLOSE, _MREMAP, _MADVISE, _MEMFD_CREATE = 9, 11, 3, 25, 28, 319
_MAP_FIXED = 0x10
_SETUP = struct.Struct("<qQQQ")  # INDEX, TARGET, OLD_MASK_ADDRESS, GATE


class Shared:
    """A memfd that the process has mapped at `address`. It never moves, and forks lack it."""

    def __init__(
        self, call: Call, tid: int, no_name: int, where: range, prot: int, *, replace: bool
    ) -> None:
        """`no_name` is the address of a zero byte. `where` is a wish, unless we `replace` it."""
        self.size = len(where)
        theirs = call(_MEMFD_CREATE, no_name, os.MFD_CLOEXEC)
        try:
            self._file = open(f"/proc/{tid}/fd/{theirs}", "r+b", buffering=0)  # noqa: SIM115
            self._file.truncate(self.size)
            flags = mmap.MAP_SHARED | _MAP_FIXED * replace
            self.address = call(_MMAP, where.start, self.size, prot, flags, theirs, 0)
            call(_MADVISE, self.address, self.size, mmap.MADV_DONTFORK)
        finally:
            call(_CLOSE, theirs)

    @property
    def span(self) -> range:
        return range(self.address, self.address + self.size)

    def view(self, offset: int = 0) -> mmap.mmap:
        """Our own mapping, from `offset` to the present end."""
        return mmap.mmap(self._file.fileno(), self.size - offset, offset=offset)

    def write(self, data: memoryview) -> None:
        """Fill the start, sooner than the page faults of a view could."""
        os.pwrite(self._file.fileno(), data, 0)

    def double(self, call: Call) -> None:
        self._file.truncate(2 * self.size)
        call(_MREMAP, self.address, self.size, 2 * self.size, 0)
        self.size *= 2

    def unmap(self, call: Call) -> None:
        call(_MUNMAP, self.address, self.size)

    def close(self) -> None:
        self._file.close()


class LogArea:
    """One thread's slots and log."""

    def __init__(self, address: int, memory: memoryview) -> None:
        self.address = address
        self.slots = memory[: layout.LOG].cast("Q")
        self._memory = memory

    def prepare(self, gate: int) -> None:
        """Empty the log, for a thread that is about to enter the cache."""
        empty = layout.LOG - layout.LOG_END
        _SETUP.pack_into(self._memory, layout.INDEX, empty, 0, self.address + layout.OLD_MASK, gate)

    def entries(self) -> memoryview:
        return self._memory[layout.LOG : (self.slots[layout.INDEX // 8] + layout.LOG_END) % 2**64]


class LogAreas:
    """The pool of areas. A full one is lent to the encoder, and its thread takes another."""

    def __init__(self, shared: Shared) -> None:
        self.shared = shared
        self._free: queue.SimpleQueue[LogArea] = queue.SimpleQueue()
        self._total = self._held = 0
        self.add_new()

    @property
    def scarce(self) -> bool:
        """Whether too few are left for threads to run while the encoder works."""
        return self._total - self._held < 3

    def add_new(self) -> None:
        """Take in what `shared` has grown by."""
        start = self._total * layout.AREA_SIZE
        memory = memoryview(self.shared.view(start))
        for offset in range(0, len(memory), layout.AREA_SIZE):
            address = self.shared.address + start + offset
            self._free.put(LogArea(address, memory[offset : offset + layout.AREA_SIZE]))
            self._total += 1

    def take(self) -> LogArea:
        """This waits for the encoder if it has all the others."""
        self._held += 1
        return self._free.get()

    def release(self, area: LogArea) -> Callable[[], None]:
        """The area's thread is done with it. It is free once the result has been called."""
        self._held -= 1
        return lambda: self._free.put(area)
