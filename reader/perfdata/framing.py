"""Cutting a run of bytes into records, those inside compressed data included."""

from __future__ import annotations

import enum
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ptcap.errors import FormatError
from ptcap.reader._native import skip_records
from ptcap.reader.files import BLOCK, Bytes
from ptcap.reader.perfdata.byte_source import ByteSource, check_expansion, zstd

HEADER = struct.Struct("<IHH")  # struct perf_event_header: type, misc, size
U32 = struct.Struct("<I")
U64 = struct.Struct("<Q")

LAST_TYPE = 0xFFFF  # simpleperf's own types start at 0x8000
MAX_PAYLOAD = 1 << 40
MAX_TEXT = 64 << 10
FIRST_READ = 2048
DAMAGED = "copy the file again, or record again"


class RecordType(enum.IntEnum):
    """enum perf_event_type, and from 64 up enum perf_user_event_type."""

    MMAP = 1
    LOST = 2
    COMM = 3
    EXIT = 4
    FORK = 7
    SAMPLE = 9
    MMAP2 = 10
    AUX = 11
    ITRACE_START = 12
    LOST_SAMPLES = 13
    SWITCH = 14
    SWITCH_CPU_WIDE = 15
    KSYMBOL = 17
    TEXT_POKE = 20
    ATTR = 64
    TRACING_DATA = 66
    BUILD_ID = 67
    FINISHED_ROUND = 68
    ID_INDEX = 69
    AUXTRACE_INFO = 70
    AUXTRACE = 71
    AUXTRACE_ERROR = 72
    TIME_CONV = 79
    FEATURE = 80
    COMPRESSED = 81
    FINISHED_INIT = 82
    COMPRESSED2 = 83


# The records that are followed by bytes which their size does not count, and that length's field.
_PAYLOADS: dict[int, struct.Struct] = {RecordType.AUXTRACE: U64, RecordType.TRACING_DATA: U32}
_COMPRESSED = frozenset({RecordType.COMPRESSED, RecordType.COMPRESSED2})

Keep = Callable[[Bytes], None]
# Given a descriptor, two offsets and the wanted types, it handles some records and says how far.
Shortcut = Callable[[int, int, int, bytes], int]


class Frame(NamedTuple):
    """One record's bytes, header included. Compressed records share their wrapper's offset."""

    type: int
    misc: int
    data: bytes
    offset: int
    payload: Payload | None = None

    def unpack(self, layout: struct.Struct, at: int = HEADER.size) -> tuple[Any, ...]:
        """The fields at `at`, which must lie within the record."""
        if at + layout.size > len(self.data):
            raise self.too_short(at + layout.size)
        return layout.unpack_from(self.data, at)

    def too_short(self, needed: int) -> FormatError:
        return self.damaged(f"needs {needed:,} bytes, but its size is {len(self.data):,}")

    def damaged(self, fault: str) -> FormatError:
        return _damaged(self.type, self.offset, fault)


def _describe(kind: int, offset: int) -> str:
    try:
        return f"the {RecordType(kind).name} record at byte {offset:,}"
    except ValueError:
        return f"the record of type {kind} at byte {offset:,}"


def _damaged(kind: int, offset: int, fault: str) -> FormatError:
    return FormatError(f"{_describe(kind, offset)} {fault}", remedy=DAMAGED, offset=offset)


def type_table(types: Iterable[int] | None) -> bytes:
    """The flags with which a walk stops at `types`, or at every type."""
    if types is None:
        return b"\1" * 256
    table = bytearray(256)
    for kind in (*types, *_PAYLOADS, *_COMPRESSED):
        table[min(kind, 255)] = 1
    return bytes(table)


class _Window:
    """Bytes that have been read but not yet handed out."""

    def __init__(self, wanted: bytes, keep: Keep | None) -> None:
        self.data = b""
        self.at = 0
        self._wanted = wanted
        self._keep = keep

    def __len__(self) -> int:
        return len(self.data) - self.at

    def add(self, data: Bytes) -> None:
        self.data = self.data[self.at :] + data
        self.at = 0

    def take(self, size: int) -> bytes:
        data = self.data[self.at : self.at + size]
        self.at += len(data)
        return data

    def next_header(self) -> tuple[int, int, int] | None:
        """Pass over the records that are not wanted, and give the header that follows them."""
        start, self.at = self.at, skip_records(self.data, self.at, self._wanted)
        if self._keep and self.at > start:
            self._keep(memoryview(self.data)[start : self.at])
        if self.at + HEADER.size > len(self.data):
            return None
        return HEADER.unpack_from(self.data, self.at)


class Payload:
    """The bytes after an AUXTRACE record. They can be read until the next record is asked for."""

    def __init__(self, source: ByteSource, offset: int, size: int, start: bytes) -> None:
        self.size = size
        self.received = len(start)
        self._source = source
        self._offset = offset
        self._start = start

    @property
    def place(self) -> tuple[int, int] | None:
        """The descriptor of a file that holds all the bytes, and their offset in it."""
        descriptor, end = self._source.descriptor, self._source.size or 0
        is_whole = self._offset + self.size <= end
        return (descriptor, self._offset) if descriptor is not None and is_whole else None

    def blocks(self) -> Iterator[Bytes]:
        """The bytes in pieces. They add up to less than `size` where the input was cut."""
        if self._source.size is not None and self.received < self.size:
            self.received = 0  # reading the start again costs less than writing it apart
        elif self._start:
            yield self._start
        while size := min(BLOCK, self.size - self.received):
            block = self._source.read(self._offset + self.received, size)
            if not block:
                return
            self.received += len(block)
            yield block

    def read(self) -> memoryview:
        """The bytes at once, without a copy unless the input is a stream."""
        if self._source.size is None:
            return memoryview(b"".join(self.blocks()))
        return self._source.view()[self._offset : self._offset + self.size]

    def skip(self) -> None:
        if self._source.size is not None:
            self.received = min(self.size, self._source.size - self._offset)
        elif self.received < self.size:
            for _ in self.blocks():
                pass


class _Inflater:
    """The COMPRESSED records of one file: a single zstd stream, cut anywhere."""

    def __init__(self, wanted: bytes, keep: Keep | None) -> None:
        self.window = _Window(wanted, keep)
        self._zstd = zstd().ZstdDecompressor()
        self._packed = self._unpacked = 0

    def frames(self, wrapper: Frame) -> Iterator[Frame]:
        window = self.window
        for block in self._blocks(wrapper):
            window.add(block)
            while header := window.next_header():
                kind, misc, size = header
                if size < HEADER.size or kind > LAST_TYPE or kind in (*_PAYLOADS, *_COMPRESSED):
                    raise wrapper.damaged(f"holds a record of type {kind} and size {size}")
                if size > len(window):
                    break
                yield Frame(kind, misc, window.take(size), wrapper.offset)

    def _blocks(self, wrapper: Frame) -> Iterator[bytes]:
        data = wrapper.data[HEADER.size :]
        if wrapper.type == RecordType.COMPRESSED2:
            (size,) = wrapper.unpack(U64)
            if U64.size + size > len(data):
                raise wrapper.too_short(HEADER.size + U64.size + size)
            data = data[U64.size : U64.size + size]
        self._packed += len(data)
        while True:
            try:
                block = self._zstd.decompress(data, BLOCK)
            except zstd().ZstdError as error:
                raise wrapper.damaged(f"does not decompress: {error}") from None
            self._unpacked += len(block)
            check_expansion(self._packed, self._unpacked, wrapper.offset, "record without -z")
            yield block
            data = b""
            if self._zstd.eof:
                data, self._zstd = self._zstd.unused_data, zstd().ZstdDecompressor()
            if not data and not block:
                return


class Walk:
    """One pass over the records from `start` to `end`, or to the end of the input.

    It yields the `wanted` records, and gives each run of the others to `keep`. What follows a
    payload in a file is offered to `shortcut` first. When the pass is over, `cut` says how the
    input stopped short, if it did.
    """

    def __init__(
        self,
        source: ByteSource,
        start: int,
        end: int | None,
        wanted: bytes,
        keep: Keep | None = None,
        shortcut: Shortcut | None = None,
    ) -> None:
        self.cut: str | None = None
        self.position = start  # of the byte after the window
        self._source = source
        self._end = end
        self._wanted = wanted
        self._keep = keep
        self._shortcut = shortcut
        self._window = _Window(wanted, keep)
        self._step = FIRST_READ

    def __iter__(self) -> Iterator[Frame]:
        window, inflater = self._window, None
        while not self.cut:
            header = window.next_header()
            offset = self.position - len(window)
            if header and (header[2] < HEADER.size or header[0] > LAST_TYPE):
                self._expect_text(offset, header)
            elif not header or header[2] > len(window):
                if not self._fill():
                    self._check_end(offset, header)
                    break
            else:
                kind, misc, size = header
                frame = Frame(kind, misc, window.take(size), offset)
                if kind in _PAYLOADS:
                    yield from self._with_payload(frame)
                elif kind in _COMPRESSED:
                    inflater = inflater or _Inflater(self._wanted, self._keep)
                    yield from inflater.frames(frame)
                else:
                    yield frame
        if inflater and len(inflater.window) and not self.cut:
            self.cut = "its compressed data ends inside a record"

    def _fill(self) -> bool:
        before = self.position
        end = before + self._step if self._end is None else min(before + self._step, self._end)
        if self._source.size is not None:  # reading a record's start again saves joining it on
            self.position -= len(self._window.take(len(self._window)))
        data = self._source.read(self.position, end - self.position)
        self._window.add(data)
        self.position += len(data)
        self._step = min(self._step * 2, BLOCK)
        return self.position > before

    def _with_payload(self, frame: Frame) -> Iterator[Frame]:
        (size,) = frame.unpack(_PAYLOADS[frame.type])
        offset = frame.offset + len(frame.data)
        if self._end is not None and offset + size > self._end:
            raise frame.damaged(f"needs {size:,} bytes, {self._end - offset:,} remain in the data")
        if size > MAX_PAYLOAD:
            raise frame.damaged(f"claims {size:,} bytes, more than any buffer holds")
        payload = Payload(self._source, offset, size, self._window.take(size))
        yield Frame(frame.type, frame.misc, frame.data, frame.offset, payload)
        payload.skip()
        if payload.received < size:
            record = _describe(frame.type, frame.offset)
            self.cut = f"{record} needs {size:,} bytes, {payload.received:,} remain"
        if offset + size > self.position:
            self.position = offset + size
            self._step = FIRST_READ  # another payload is likely to follow soon
            self._take_shortcut()

    def _take_shortcut(self) -> None:
        descriptor, size = self._source.descriptor, self._source.size
        if self._shortcut and descriptor is not None and size is not None:
            end, before = min(size, self._end or size), -1
            while before < self.position < end:
                before = self.position
                self.position = self._shortcut(descriptor, before, end, self._wanted)

    def _check_end(self, offset: int, header: tuple[int, int, int] | None) -> None:
        remain = len(self._window)
        kind, _, size = header or (0, 0, HEADER.size)
        what = _describe(kind, offset) if header else f"the record at byte {offset:,}"
        fault = f"{what} needs {size:,} bytes, {remain:,} remain"
        if remain and self.position == self._end:
            raise FormatError(f"{fault} in the data", remedy=DAMAGED, offset=offset)
        if remain:
            self.cut = fault
        elif self._end is not None and self.position < self._end:
            self.cut = f"it ends at byte {offset:,}, and its data should reach {self._end:,}"

    def _expect_text(self, offset: int, header: tuple[int, int, int]) -> None:
        """Accept bytes that are no record only as perf's closing words, caught by `2>&1`."""
        while self._end is None and len(self._window) <= MAX_TEXT and self._fill():
            pass
        rest = self._window.take(MAX_TEXT + 1)
        words = "".join(rest[:MAX_TEXT].decode(errors="replace").split())
        if self._end is None and len(rest) <= MAX_TEXT and words.isprintable():
            self.cut = f"it ends with text at byte {offset:,}"
            return
        kind, _, size = header
        if size < HEADER.size:
            raise _damaged(
                kind, offset, f"has size {size}, less than its {HEADER.size}-byte header"
            )
        raise FormatError(
            f"byte {offset:,} should start a record, but has type {kind:#x} and size {size:,}",
            remedy=DAMAGED if self._end else f"keep other output out of the stream, or {DAMAGED}",
            offset=offset,
        )
