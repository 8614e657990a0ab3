"""A full disk: giving back a recording's blocks as they are read, and making room for images."""

from __future__ import annotations

import contextlib
import errno
import math
import mmap
import os
import tempfile
from pathlib import Path

from ptcap.reader.build.split_recording import SplitRecording
from ptcap.reader.build.streams import CONTINUOUS, StreamWriter
from ptcap.reader.files import Bytes
from ptcap.reader.perfdata.byte_source import FileSource
from ptcap.reader.problems import FREE_SPACE, Problem
from ptcap.reader.session import layout
from ptcap.units import format_size

AHEAD = 4 << 20
BYTES_PER_ROW = 400  # of JSON, generously
LEAST_SHARE = 0.1  # of the trace, which stays even if an image must go
SMALLEST_CUT = 0.01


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


class Room:
    """The space that images may take. Trace decodes only with them, so most of it gives way."""

    def __init__(self, directory: Path, recording: SplitRecording) -> None:
        self._directory = directory
        self._recording = recording
        self._sizes = {stream: stream.file.size for stream in recording.streams}
        self._mappings = len(recording.mapped)
        self._share = 1.0  # of each stream that is still there

    def make(self, size: int) -> bool:
        """Whether `size` more bytes fit, if need be in place of some trace."""
        total = sum(self._sizes.values())
        while (lacking := size - self._free()) > 0:
            share = self._share - max(lacking / total, SMALLEST_CUT)
            if share < LEAST_SHARE:
                return False
            self._share = share
            for stream, whole in self._sizes.items():
                _shorten(stream, math.ceil(whole * share))
        return True

    def problems(self) -> list[Problem]:
        dropped = sum(size - stream.file.size for stream, size in self._sizes.items())
        message = f"{format_size(dropped)} of trace gave way to the code that decodes the rest"
        return [Problem("size-limit", message, remedy=FREE_SPACE)] if dropped else []

    def _free(self) -> int:
        """Less what the JSON files will need."""
        recording, status = self._recording, os.statvfs(self._directory)
        rows = self._mappings + len(recording.task_events) + len(recording.problems)
        rows += sum(2 + len(stream.segments) for stream in recording.streams)
        return status.f_bavail * status.f_frsize - BYTES_PER_ROW * rows - 8 * status.f_bsize


def _shorten(stream: StreamWriter, size: int) -> None:
    """Keep the start of a full trace, and the end of snapshots and samples."""
    is_full = all(segment.kind == CONTINUOUS for segment in stream.segments)
    skipped = 0 if is_full else stream.file.size - size
    stream.file.keep(skipped, size)
    if skipped:  # they go by offsets, which have moved
        for suffix in layout.BESIDE:
            stream.file.path.with_suffix(suffix).unlink(missing_ok=True)
    segments = []
    for segment in stream.segments:
        start, end = max(segment.offset - skipped, 0), min(segment.end - skipped, size)
        if start < end:
            new = min(max(segment.new_offset - skipped, start), end)
            segments.append(segment._replace(offset=start, size=end - start, new_offset=new))
    if skipped and segments:
        segments[0] = segments[0]._replace(new_offset=0, continues=False)
    stream.segments = segments
