"""Opening files that may be anything, and writing files whose checksums are kept."""

from __future__ import annotations

import errno
import fcntl
import io
import os
import stat
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from zlib_ng import zlib_ng  # its CRC-32 is about ten times as fast as zlib's

from ptcap.reader import _native
from ptcap.reader.page_cache import DropBehind

Bytes = bytes | memoryview
StrPath = str | os.PathLike[str]

BLOCK = 256 << 10  # stays in the CPU's cache between being read, summed and written
SHARED_BLOCK = 4096  # the unit in which XFS, Btrfs and their like share data between files
RESERVE_FROM = 4 << 20
MAX_RESERVED = 64 << 20
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_FICLONERANGE, _CLONE_RANGE = 0x4020940D, struct.Struct("<qQQQ")


class Checksum(NamedTuple):
    """A file's length and CRC-32."""

    size: int = 0
    crc32: int = 0


def open_regular(path: StrPath) -> io.FileIO:
    """Open a regular file. A FIFO or a device is refused unopened, as opening one has effects."""
    if stat.S_ISREG(os.stat(path).st_mode):
        file = io.FileIO(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY))
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return file
        file.close()
    raise OSError(errno.EINVAL, "Not a regular file", os.fspath(path))


def view_of(descriptor: int) -> memoryview:
    """A zero-copy view of a whole file. It stays valid after the file is closed or deleted."""
    size = os.fstat(descriptor).st_size
    return _native.map_file(descriptor, size) if size else memoryview(b"")


def blocks_of(descriptor: int, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    """A file's bytes in pieces. By default they end where the file ends now."""
    end = os.fstat(descriptor).st_size if end is None else end
    while start < end and (block := os.pread(descriptor, min(BLOCK, end - start), start)):
        yield block
        start += len(block)


def data_in(descriptor: int) -> Iterator[range]:
    """The parts of a file that are not holes. Saved code can have gigabytes of those."""
    status = os.fstat(descriptor)
    if status.st_blocks * 512 >= status.st_size:
        yield range(status.st_size)
        return
    end = 0
    while end < status.st_size:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # a hole reaches the end
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield range(start, end)


def _after_zeros(crc32: int, count: int) -> int:
    """The CRC once `count` zeros have followed. Without its two inversions, a CRC is linear."""
    return zlib_ng.crc32_combine(crc32 ^ 0xFFFFFFFF, 0xFFFFFFFF, count) if count else crc32


def checksum_of(path: Path) -> Checksum:
    """Read a file for its checksum."""
    at = crc32 = 0
    with open_regular(path) as file:
        size = os.fstat(file.fileno()).st_size
        for part in data_in(file.fileno()):
            crc32, at = _after_zeros(crc32, part.start - at), part.stop
            for block in blocks_of(file.fileno(), part.start, part.stop):
                crc32 = zlib_ng.crc32(block, crc32)
    return Checksum(size, _after_zeros(crc32, max(size - at, 0)))


def copy_regular(source: StrPath, copy: StrPath) -> None:
    """Copy a regular file to a new name, keeping its holes and who may read it."""
    with open_regular(source) as file:
        status = os.fstat(file.fileno())
        mode = status.st_mode & 0o666 | 0o600
        with open(copy, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as output:
            for part in data_in(file.fileno()):
                output.seek(part.start)
                output.writelines(blocks_of(file.fileno(), part.start, part.stop))
            output.truncate(status.st_size)


class NewFile:
    """A file written from start to end. Writing after `close` opens it again."""

    def __init__(self, path: Path, mode: int = 0o666, *, stays_cached: bool = True) -> None:
        self.path = path
        self._behind = None if stays_cached else DropBehind()
        self.size = 0
        self._crc32 = 0
        self._shared: list[range] | None = []  # ahead of `size`; None once sharing has failed
        self._reserved = RESERVE_FROM
        self._descriptor: int | None = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)

    def __enter__(self) -> NewFile:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def checksum(self) -> Checksum:
        return Checksum(self.size, self._crc32)

    def write(self, data: Bytes) -> None:
        """Append `data`. If the disk fills, the checksum covers the part that was written."""
        descriptor = self._open()
        if self.size > self._reserved and not self._shared:
            self._reserve(descriptor)
        while data:
            written = self._put(descriptor, data)
            self._crc32 = zlib_ng.crc32(data[:written], self._crc32)
            self.size += written
            data = data[written:]
        if self._behind:
            self._behind.written(descriptor, self.size)

    def share(self, source: int, start: int, size: int, offset: int) -> None:
        """The bytes that will be written at `offset` stand in another file, from `start`.

        If the file system can, they are not stored again. Calls must come in order of `offset`.
        """
        skipped = -offset % SHARED_BLOCK
        start, offset, size = start + skipped, offset + skipped, size - skipped & -SHARED_BLOCK
        if self._shared is not None and size > 0 and not start % SHARED_BLOCK:
            try:
                fcntl.ioctl(
                    self._open(), _FICLONERANGE, _CLONE_RANGE.pack(source, start, size, offset)
                )
                self._shared.append(range(offset, offset + size))
            except OSError:
                self._shared = self._shared or None

    def _open(self) -> int:
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_WRONLY)
        return self._descriptor

    def _put(self, descriptor: int, data: Bytes) -> int:
        """Store the start of `data`, and return how much that is."""
        if not self._shared:
            return os.pwrite(descriptor, data, self.size)
        shared = self._shared[0]
        if self.size < shared.start:
            return os.pwrite(descriptor, data[: shared.start - self.size], self.size)
        if self.size + len(data) >= shared.stop:
            del self._shared[0]
        return min(len(data), shared.stop - self.size)

    def _reserve(self, descriptor: int) -> None:
        """Allocate ahead, which makes writing to ext4 a third faster, unless space is short."""
        ahead = min(self.size, MAX_RESERVED)
        self._reserved = self.size + ahead
        disk = os.fstatvfs(descriptor)
        if disk.f_bavail * disk.f_frsize > 64 * ahead:
            _native.reserve(descriptor, self.size, ahead)

    def fill_in(self, start: bytes) -> None:
        """Replace the zeros with which the file was begun."""
        assert self._descriptor is not None
        os.pwrite(self._descriptor, start, 0)
        change = zlib_ng.crc32(start) ^ zlib_ng.crc32(bytes(len(start)))
        self._crc32 = zlib_ng.crc32_combine(change, self._crc32, self.size - len(start))

    def rewind(self, earlier: Checksum) -> None:
        """Drop what was written since the file had this checksum."""
        os.truncate(self.path, earlier.size)
        self.size, self._crc32 = earlier
        self._shared = None

    def keep(self, start: int, size: int) -> None:
        """Drop all but these bytes of a closed file, without needing any more space."""
        with self.path.open("r+b", buffering=0) as file:
            for block in blocks_of(file.fileno(), start, start + size) if start else ():
                file.write(block)
            file.truncate(size)
        self.size, self._crc32 = checksum_of(self.path)

    def close(self) -> None:
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            try:
                if self._reserved > RESERVE_FROM:
                    os.ftruncate(descriptor, self.size)  # gives back what was not used
            finally:
                os.close(descriptor)
