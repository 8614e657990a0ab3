"""Memory that both the tracer and one traced process have mapped."""

from __future__ import annotations

import errno
import fcntl
import io
import mmap
import os

from ptcap.capture.software.tracing.inject import Call
from ptcap.capture.software.tracing.syscalls import MADVISE, MREMAP


class Shared:
    """A memfd, for the process to have at `where`. It never moves, and forks lack it."""

    def __init__(self, path: str, where: range, last_part: int = 0) -> None:
        """`last_part` is the offset of the last of the mappings that the process has of it."""
        self.address, self.size = where.start, len(where)
        self._last_part = last_part
        self._file = io.FileIO(path, "r+")
        self._file.truncate(self.size)

    @property
    def span(self) -> range:
        return range(self.address, self.address + self.size)

    @property
    def descriptor(self) -> int:
        return self._file.fileno()

    def is_ours_alone(self) -> bool:
        """Whether nobody who opened it by a path still has it open or mapped, as a lease tells."""
        try:
            fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except OSError:
            return False
        fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        return True

    def view(self, offset: int = 0, size: int = 0) -> mmap.mmap:
        """Our own mapping, by default to the present end."""
        try:
            return mmap.mmap(self.descriptor, size or self.size - offset, offset=offset)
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


def our_own(where: range, last_part: int = 0) -> Shared:
    descriptor = os.memfd_create("ptcap")
    try:
        return Shared(f"/proc/self/fd/{descriptor}", where, last_part)
    finally:
        os.close(descriptor)
