"""Memory that both the tracer and one traced process have mapped."""

from __future__ import annotations

import errno
import mmap
import os

from ptcap.capture.software.tracing.inject import Call
from ptcap.capture.software.tracing.syscalls import (
    CLOSE,
    MADVISE,
    MEMFD_CREATE,
    MMAP,
    MREMAP,
    MUNMAP,
)

EXECUTABLE, _WRITABLE = mmap.PROT_READ | mmap.PROT_EXEC, mmap.PROT_READ | mmap.PROT_WRITE
_MAP_FIXED = 0x10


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
