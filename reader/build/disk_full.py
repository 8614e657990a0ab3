"""Reading a recording on a full disk, by giving back its blocks as they are read."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import tempfile
from pathlib import Path

from ptcap.reader.build.split_recording import Recording
from ptcap.reader.files import Bytes
from ptcap.reader.perfdata.byte_source import FileSource

AHEAD = 4 << 20
BYTES_PER_ROW = 400  # of JSON, generously


class Consumed(FileSource):
    """A file that is moved into memory a few MiB ahead of its reader, and deleted in the end."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._files = contextlib.ExitStack()
        super().__init__(self._files.enter_context(path.open("r+b")).fileno())
        self.descriptor = None  # it will have holes
        self._consuming = False
        self._held = b""
        self._freed = 0  # where `_held` ends

    def make_room(self, directory: Path) -> None:
        """Start consuming, and set aside part of the space for the files that are written last."""
        self._consume(0)
        self._consuming = True
        self._path.unlink()
        with contextlib.suppress(OSError):
            ballast = self._files.enter_context(tempfile.TemporaryFile(dir=directory))  # noqa: SIM115
            os.posix_fallocate(ballast.fileno(), 0, min(len(self._held) // 2, 64 << 10))

    def read(self, offset: int, size: int) -> Bytes:
        if not self._consuming:
            return super().read(offset, size)
        while self._freed < min(self._size, offset + size + AHEAD):
            self._consume(offset)
        start = offset - (self._freed - len(self._held))
        return self._held[start : start + size]

    def _consume(self, keep_from: int) -> None:
        data = bytes(super().read(self._freed, AHEAD))
        try:
            with mmap.mmap(self._descriptor, len(data), offset=self._freed) as blocks:
                blocks.madvise(mmap.MADV_REMOVE)
        except OSError:  # the file system cannot make holes
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
        self._held = self._held[max(0, len(self._held) - (self._freed - keep_from)) :] + data
        self._freed += len(data)

    def close(self) -> None:
        self._files.close()


def room_for_images(directory: Path, recording: Recording) -> int:
    """The free space, less what the JSON files will need."""
    rows = len(recording.mapped) + len(recording.task_events) + len(recording.problems)
    rows += sum(2 + len(stream.segments) for stream in recording.streams)
    status = os.statvfs(directory)
    return status.f_bavail * status.f_frsize - BYTES_PER_ROW * rows - 8 * status.f_bsize
