"""Memory that both the tracer and one traced process have mapped, and the threads' areas in it."""

from __future__ import annotations

import errno
import mmap
import os
import queue
import struct
from collections.abc import Callable

from ptcap.capture.software.tracing.inject import Call
from ptcap.capture.software.tracing.syscalls import (
    CLOSE,
    MADVISE,
    MEMFD_CREATE,
    MMAP,
    MREMAP,
    MUNMAP,
)
from ptcap.capture.software.translator._native import (
    AREA_SIZE,
    LOG_END,
    LOG_START,
    SLOT_INDEX,
    SLOT_OLD_MASK,
)

EXECUTABLE, _WRITABLE = mmap.PROT_READ | mmap.PROT_EXEC, mmap.PROT_READ | mmap.PROT_WRITE
_MAP_FIXED = 0x10
_SETUP = struct.Struct("<qQQQ24xQ")  # INDEX, TARGET, MASK_AT, CLOSED and IN_KERNEL


def map_at(call: Call, where: range, prot: int, flags: int, descriptor: int) -> None:
    """Have the process map a file just there. Raises FileExistsError if something else is."""
    address = call(MMAP, where.start, len(where), prot, flags, descriptor, 0)
    if address != where.start:
        call(MUNMAP, address, len(where))
        raise FileExistsError(errno.EEXIST, "its addresses are taken")


class Shared:
    """A memfd that the process has mapped. It never moves, and forks lack it."""

    def __init__(self, call: Call, tid: int, no_name: int, where: range, code_size: int) -> None:
        """`no_name` is the address of a zero byte. Past `code_size`, the process writes to it."""
        self.address, self.size = where.start, len(where)
        self._last_part = 0 if code_size == self.size else code_size
        theirs = call(MEMFD_CREATE, no_name, os.MFD_CLOEXEC)
        try:
            self._file = open(f"/proc/{tid}/fd/{theirs}", "r+b", buffering=0)  # noqa: SIM115
            self._file.truncate(self.size)
            map_at(
                call, where, _WRITABLE if self._last_part else EXECUTABLE, mmap.MAP_SHARED, theirs
            )
            if self._last_part:
                call(
                    MMAP,
                    self.address,
                    code_size,
                    EXECUTABLE,
                    mmap.MAP_SHARED | _MAP_FIXED,
                    theirs,
                    0,
                )
            call(MADVISE, self.address, self.size, mmap.MADV_DONTFORK)
        finally:
            call(CLOSE, theirs)

    @property
    def span(self) -> range:
        return range(self.address, self.address + self.size)

    def view(self, offset: int = 0, size: int = 0) -> mmap.mmap:
        """Our own mapping, by default to the present end."""
        try:
            return mmap.mmap(self._file.fileno(), size or self.size - offset, offset=offset)
        except OSError as error:  # this is our own lack, and no reason to single-step the process
            raise MemoryError if error.errno == errno.ENOMEM else error from None

    def grow(self, call: Call, size: int) -> None:
        self._file.truncate(size)
        start = self._last_part
        call(MREMAP, self.address + start, self.size - start, size - start, 0)
        call(MADVISE, self.address, size, mmap.MADV_DONTFORK)
        self._last_part, self.size = self.size, size  # which gVisor keeps as a mapping apart

    def close(self) -> None:
        self._file.close()


class LogArea:
    """One thread's slots and log."""

    def __init__(self, address: int, memory: memoryview) -> None:
        self.address = address
        self.slots = memory[:LOG_START].cast("Q")
        self._memory = memory

    def prepare(self, *, gates_closed: bool) -> None:
        """Empty the log, for a thread that is about to enter the cache."""
        fields = (LOG_START - LOG_END, 0, self.address + SLOT_OLD_MASK, gates_closed, 0)
        _SETUP.pack_into(self._memory, SLOT_INDEX, *fields)

    def entries(self) -> memoryview:
        return self._memory[LOG_START : (self.slots[SLOT_INDEX // 8] + LOG_END) % 2**64]


class LogAreas:
    """The pool of areas. A full one is lent to the encoder, and its thread takes another."""

    def __init__(self, shared: Shared, start: int) -> None:
        """They fill `shared` from the offset `start`."""
        self._shared, self._start = shared, start
        self._free: queue.SimpleQueue[LogArea] = queue.SimpleQueue()
        self._total = self._held = 0
        self._add_new()

    @property
    def scarce(self) -> bool:
        """Whether too few are left for threads to run while the encoder works."""
        return self._total - self._held < 3

    def double(self, call: Call) -> None:
        self._shared.grow(call, self._start + 2 * self._total * AREA_SIZE)
        self._add_new()

    def take(self) -> LogArea:
        """This waits for the encoder if it has all the others."""
        self._held += 1
        return self._free.get()

    def release(self, area: LogArea) -> Callable[[], None]:
        """The area's thread is done with it. It is free once the result has been called."""
        self._held -= 1
        return lambda: self._free.put(area)

    def _add_new(self) -> None:
        start = self._start + self._total * AREA_SIZE
        memory = memoryview(self._shared.view(start))
        for offset in range(0, len(memory), AREA_SIZE):
            address = self._shared.address + start + offset
            self._free.put(LogArea(address, memory[offset : offset + AREA_SIZE]))
            self._total += 1
