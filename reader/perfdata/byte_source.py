"""Where a recording's bytes come from: a file, a buffer or a stream, compressed or not."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Protocol

from ptcap.errors import FormatError
from ptcap.reader.files import BLOCK, Bytes, view_of
from ptcap.units import format_size

MAX_HEADERS = 64 << 20  # of attrs and ids, and again of feature sections
FREE_EXPANSION = 256 << 20
MAX_EXPANSION = 2000  # bytes out for each byte in, beyond FREE_EXPANSION


class Readable(Protocol):
    """A binary file object."""

    def read(self, size: int, /) -> bytes: ...


class ByteSource:
    """Bytes by offset, from memory."""

    size: int | None  # None for a stream, which can only be read forwards, once
    descriptor: int | None = None  # where the bytes may be read past this object

    def __init__(self, buffer: memoryview) -> None:
        self._buffer = buffer
        self.size = len(buffer)

    def read(self, offset: int, size: int) -> Bytes:
        """`size` bytes, or fewer where the input ends."""
        return self._buffer[offset : offset + size]

    def view(self) -> memoryview:
        """All of an input that has a size, without a copy."""
        return self._buffer

    def begin_records(self) -> None:
        """Be told that reading goes only forwards from here."""


class FileSource(ByteSource):
    """A regular file. It is read, not mapped, so that its pages do not count as our memory."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = self._descriptor = descriptor
        self._view: memoryview | None = None
        self.size = self._size = os.fstat(descriptor).st_size

    def read(self, offset: int, size: int) -> Bytes:
        size = min(size, self._size - offset)
        return os.pread(self._descriptor, size, offset) if size > 0 else b""

    def view(self) -> memoryview:
        if self._view is None:
            self._view = view_of(self._descriptor)
        return self._view


class StreamSource(ByteSource):
    """A pipe or a decompressor. What precedes the records is kept, to be read in any order."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self.size = None
        self.position = 0
        self._read = read
        self._head = bytearray()
        self._in_head = True

    def begin_records(self) -> None:
        self._in_head = False

    def read(self, offset: int, size: int) -> Bytes:
        end = offset + size
        if self._in_head:
            if end > MAX_HEADERS:
                raise FormatError(
                    f"the header reaches byte {end:,}, and a stream's must lie within its first "
                    f"{format_size(MAX_HEADERS)}",
                    remedy="save the recording as an uncompressed file first",
                    offset=offset,
                )
            self._head += self._next(end - self.position)
        if end <= len(self._head) or self._in_head:
            return bytes(self._head[offset:end])
        kept = bytes(self._head[offset:])
        offset += len(kept)
        if offset < self.position:
            raise FormatError(
                f"byte {offset:,} is needed after the stream has reached byte {self.position:,}",
                remedy="save the recording as an uncompressed file first",
                offset=offset,
            )
        while self.position < offset and self._next(min(BLOCK, offset - self.position)):
            pass
        return kept + self._next(end - offset)

    def _next(self, size: int) -> bytes:
        pieces = []
        while size > 0 and (piece := self._read(min(size, BLOCK))):
            pieces.append(piece)
            size -= len(piece)
            self.position += len(piece)
        return b"".join(pieces)


def zstd() -> ModuleType:
    """The zstd module, imported when first needed."""
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd


def check_expansion(packed: int, unpacked: int, offset: int, remedy: str) -> None:
    """Refuse data that expands further than any recording does."""
    if unpacked > FREE_EXPANSION + MAX_EXPANSION * packed:
        raise FormatError(
            f"{format_size(packed)} of compressed data expands to over {format_size(unpacked)}; "
            f"the limit is {format_size(FREE_EXPANSION)} plus {MAX_EXPANSION:,} times its size",
            remedy=remedy,
            offset=offset,
        )


class _Packed(io.RawIOBase):
    """A source as the file object that a decompressor reads."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self.position = 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        data = bytes(self._source.read(self.position, size))
        self.position += len(data)
        return data


TRANSPORTS = {
    b"\x1f\x8b": "gzip",
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"BZh": "bzip2",
}


class UnpackedSource(StreamSource):
    """A whole perf.data that was compressed for transport."""

    def __init__(self, source: ByteSource, transport: str) -> None:
        super().__init__(self._unpack)
        source.begin_records()
        self.packed = _Packed(source)
        self.was_cut = False
        self._transport = transport
        self._errors: tuple[type[Exception], ...] = (OSError, zlib.error)
        self._file: io.BufferedIOBase
        if transport == "gzip":
            import gzip

            self._file = gzip.GzipFile(fileobj=self.packed, mode="rb")
        elif transport == "xz":
            import lzma

            self._file = lzma.LZMAFile(self.packed)  # type: ignore[arg-type]  # noqa: SIM115
            self._errors += (lzma.LZMAError, MemoryError)
        elif transport == "bzip2":
            import bz2

            self._file = bz2.BZ2File(self.packed)
        else:
            self._file = zstd().ZstdFile(self.packed)
            self._errors += (zstd().ZstdError,)

    def drain(self) -> None:
        """Read to the end, where the compressor's own checksum is."""
        while self._next(BLOCK):
            pass

    def _unpack(self, size: int) -> bytes:
        at = self.packed.position
        check_expansion(at, self.position, at, "decompress it first, if it is sound")
        try:
            with contextlib.suppress(EOFError):
                return self._file.read1(size)
        except self._errors as error:
            raise FormatError(
                f"the {self._transport} data is damaged before byte {self.packed.position:,}: "
                f"{error}",
                remedy="copy the file again",
                offset=at,
            ) from None
        self.was_cut = True
        return b""


def unpacked(source: ByteSource) -> ByteSource:
    """`source`, seen through its transport compression if it has any."""
    start = bytes(source.read(0, 8))
    for magic, transport in TRANSPORTS.items():
        if start.startswith(magic):
            return UnpackedSource(source, transport)
    return source
