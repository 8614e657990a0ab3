"""A perf.data in any of its containers, read lazily."""

from __future__ import annotations

import contextlib
import io
import mmap
import os
import re
import stat
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from ptcap.errors import FormatError, UsageError
from ptcap.reader.files import StrPath, open_regular
from ptcap.reader.perfdata.attrs import ATTR_SIZE_VER0, Attr, AttrIndex, parse_attr
from ptcap.reader.perfdata.byte_source import (
    MAX_HEADERS,
    ByteSource,
    FileSource,
    Readable,
    StreamSource,
    UnpackedSource,
    unpacked,
)
from ptcap.reader.perfdata.features import Feature, Features
from ptcap.reader.perfdata.framing import (
    DAMAGED,
    HEADER,
    U32,
    U64,
    Frame,
    Keep,
    RecordType,
    Shortcut,
    Walk,
    type_table,
)
from ptcap.reader.perfdata.records import Record, parse
from ptcap.units import format_size

Input = StrPath | bytes | bytearray | memoryview | mmap.mmap | Readable

MAGIC = b"PERFILE2"
PIPE_HEADER = struct.Struct("<8sQ")
# struct perf_file_header: magic, size, attr_size, attrs, data, event_types, adds_features
FILE_HEADER = struct.Struct("<8sQQQQQQ16x32s")
SECTION = struct.Struct("<QQ")  # struct perf_file_section: offset, size
MAX_ATTRS = 65536

_NOT_PERF_DATA = {
    b"2ELIFREP": "a perf.data from a big-endian machine, which cannot have recorded Intel PT",
    b"PERFFILE": "a perf.data in the format that perf left in 2012, before Intel PT",
    b"ELIFFREP": "a perf.data in the format that perf left in 2012, before Intel PT",
    b"\x7fELF": "an ELF file, not a perf.data",
    b"PK\3\4": "a zip archive, not a perf.data",
    b"version https://git-lfs": "a Git LFS pointer, not the perf.data that it stands for",
}
_PIPE_TYPES = (RecordType.ATTR, RecordType.FEATURE)


class PerfData:
    """A perf.data: a file, a pipe stream or a directory, compressed for transport or not.

        with PerfData("perf.data") as data:
            for record in data.records(RecordType.MMAP2):
                print(record.pid, hex(record.addr), record.filename)

    `source` is a path, a buffer or a binary file object. A file object, a FIFO and a compressed
    file are streams: their records can be read once, and `features` may be empty until then.

    Attrs of any size and 32-bit recorders are read, and unknown records and features are kept.
    Names are decoded with `os.fsdecode`.
    """

    def __init__(self, source: Input | ByteSource) -> None:
        self.name = "the input"
        self.features = Features()
        self.cut: str | None = None
        """How the recording stops short, if it does. Known for sure once its records are read."""
        self._attr_index = AttrIndex()
        self._files = contextlib.ExitStack()
        self._path: Path | None = None
        self._walk: Walk | None = None
        self._pipe = self._closed = False
        self._start, self._end = PIPE_HEADER.size, None  # type: int, int | None
        self._feature_bits = 0
        self._header_bytes = 0
        self._seen_to = 0  # ATTR and FEATURE records before this offset have been taken in
        with self._files:
            self._packed = self._open(source)
            self._source = unpacked(self._packed)
            self._read_header()
            self._files = self._files.pop_all()

    def __enter__(self) -> PerfData:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the files that were opened. Records that were read stay valid."""
        self._closed = True
        self._files.close()

    @property
    def attrs(self) -> list[Attr]:
        """The events that were recorded."""
        return self._attr_index.attrs

    def records(self, *types: int) -> Iterator[Record]:
        """The whole records of the given types, or of all, in file order.

        That is not time order. The ATTR and FEATURE records of a pipe stream are not listed: they
        fill `attrs` and `features`.
        """
        self._require_open()
        for frame in self._frames(types or None):
            if types and frame.type not in types:
                continue
            record = parse(frame, self._attr_index)
            if frame.payload:
                frame.payload.skip()
                if frame.payload.received < frame.payload.size:
                    continue
            yield record
            self._require_open()

    def _require_open(self) -> None:
        if self._closed:  # its descriptor may be another file's by now
            raise UsageError(f"{self.name} is closed", remedy="read its records before closing it")

    def _frames(
        self,
        types: Iterable[int] | None,
        keep: Keep | None = None,
        shortcut: Shortcut | None = None,
    ) -> Iterator[Frame]:
        """The records of `types` and those with payloads, unparsed. `keep` gets the others."""
        if self._walk and self._source.size is None:
            raise UsageError(
                f"{self.name} is a stream, and has been read", remedy="open it again to reread it"
            )
        wanted = type_table(None if types is None else (*types, *_PIPE_TYPES))
        self._source.begin_records()
        self._walk = walk = Walk(self._source, self._start, self._end, wanted, keep, shortcut)
        for frame in walk:
            if frame.type in _PIPE_TYPES:
                self._take_in(frame)
            else:
                yield frame
        self.cut = walk.cut or self.cut
        if self._source.size is None and not self.cut:
            self._read_features()
        if isinstance(self._source, UnpackedSource):
            self._source.drain()
            if self._source.was_cut and not self.cut:
                self.cut = "its compressed form was cut"
        for part in self._parts():
            try:
                file = open_regular(part)
            except OSError as error:
                raise FormatError(f"cannot read {part}: {error.strerror}", remedy=DAMAGED) from None
            with file:
                walk = Walk(FileSource(file.fileno()), 0, None, wanted, keep)
                yield from (frame for frame in walk if frame.type not in _PIPE_TYPES)
            if walk.cut and not self.cut:
                self.cut = f"in {part.name}, {walk.cut}"

    def _progress(self) -> tuple[int, int | None]:
        """How many bytes of the input have been read, and how many it has."""
        if isinstance(self._source, UnpackedSource):
            return self._source.packed.position, self._packed.size
        return self._walk.position if self._walk else 0, self._source.size

    def _parts(self) -> list[Path]:
        """The files of bare records that `perf record --threads` writes beside `data`."""
        if not self._path or self._path.name != "data":
            return []
        if not self._feature_bits >> Feature.DIR_FORMAT & 1:
            return []
        parts = [p for p in self._path.parent.iterdir() if re.fullmatch(r"data\.[0-9]+", p.name)]
        return sorted(parts, key=lambda part: int(part.suffix[1:]))

    def _open(self, source: Input | ByteSource) -> ByteSource:
        if isinstance(source, ByteSource):
            return source
        if isinstance(source, bytes | bytearray | memoryview | mmap.mmap):
            return ByteSource(memoryview(source).cast("B"))
        if isinstance(source, io.TextIOBase):
            raise UsageError("the input is open as text", remedy="open it with mode 'rb'")
        if not isinstance(source, str | os.PathLike):
            return StreamSource(source.read)
        path = Path(source)
        self.name = str(path)
        try:
            if path.is_dir():
                path = _data_in(path)
            file = self._files.enter_context(io.FileIO(path))
        except OSError as error:
            raise FormatError(
                f"cannot read {path}: {error.strerror}",
                remedy="perf keeps a recording private to the user who made it: change its owner"
                if isinstance(error, PermissionError)
                else "name the file that `perf record` wrote",
            ) from None
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return StreamSource(file.read)
        self._path = path
        return FileSource(file.fileno())

    def _read_header(self) -> None:
        start = bytes(self._source.read(0, FILE_HEADER.size))
        if not start.startswith(MAGIC):
            raise self._not_perf_data(start)
        size = PIPE_HEADER.unpack(self._section("header", 0, PIPE_HEADER.size))[1]
        if size == PIPE_HEADER.size:
            self._read_pipe_header()
            return
        if size < FILE_HEADER.size:
            raise _bad_header(8, f"its size as {size}, neither 16 (pipe) nor 104 (file)")
        _, _, entry_size, attrs_at, attrs_size, self._start, data_size, bits = FILE_HEADER.unpack(
            self._section("header", 0, FILE_HEADER.size)
        )
        if self._start < FILE_HEADER.size:
            raise _bad_header(40, f"the data's offset as {self._start}, inside the header")
        self._feature_bits = int.from_bytes(bits, "little")
        self._read_attrs(entry_size, attrs_at, attrs_size)
        self._header_bytes = 0
        if not data_size:
            self.cut = "it was never closed"
            return
        self._end = self._start + data_size
        if self._source.size is not None:
            self._read_features()

    def _not_perf_data(self, start: bytes) -> FormatError:
        remedy = "name the file that `perf record` wrote"
        what = f"not a perf.data: it starts with {start[:8]!r}, not {MAGIC!r}"
        if isinstance(self._source, UnpackedSource) and self._source.was_cut and len(start) < 8:
            what, remedy = "compressed, and cut before anything can be read", "copy all of it"
        elif MAGIC.startswith(start):
            what = f"only {len(start)} bytes long" if start else "empty"
            remedy = "perf wrote nothing more: see what it printed, and record again"
        elif start.startswith(b"\x02\x82" * 4):
            what, remedy = "raw Intel PT, not a perf.data", "read it with `ptcap.extract`"
        elif other := other_format(self._source):
            what, remedy = other, "unpack it, and name the trace" if "archive" in other else remedy
        return FormatError(f"{self.name} is {what}", remedy=remedy, offset=0)

    def _count_header(self, what: str, offset: int, size: int) -> None:
        self._header_bytes += size
        if self._header_bytes > MAX_HEADERS:
            raise FormatError(
                f"the {what} at byte {offset:,} claims {size:,} bytes, which takes the header "
                f"past its limit of {format_size(MAX_HEADERS)}",
                remedy=DAMAGED,
                offset=offset,
            )

    def _section(self, what: str, offset: int, size: int) -> bytes:
        self._count_header(what, offset, size)
        data = bytes(self._source.read(offset, size)) if size else b""
        if len(data) < size:
            raise FormatError(
                f"the {what} at byte {offset:,} needs {size:,} bytes, {len(data):,} remain",
                remedy=DAMAGED,
                offset=offset,
            )
        return data

    def _read_attrs(self, entry_size: int, offset: int, size: int) -> None:
        if entry_size < ATTR_SIZE_VER0 + SECTION.size or size % entry_size:
            raise _bad_header(16, f"{size:,} bytes of attrs in entries of {entry_size:,}")
        table = self._section("attr table", offset, size)
        for end in range(entry_size, size + 1, entry_size):
            ids = self._section("id list", *SECTION.unpack_from(table, end - SECTION.size))
            self._add_attr(table[end - entry_size : end - SECTION.size], ids, offset)

    def _add_attr(self, raw: bytes, ids: bytes, offset: int) -> None:
        if len(self.attrs) == MAX_ATTRS:
            raise _bad_header(offset, f"more than {MAX_ATTRS:,} events")
        self._attr_index.add(parse_attr(raw, ids))

    def _read_features(self) -> None:
        """Take the sections that are there. A full disk leaves a file without its last ones."""
        if self._end is None:
            return
        features = [bit for bit in range(256) if self._feature_bits >> bit & 1]
        table = self._source.read(self._end, SECTION.size * len(features))
        if len(table) < SECTION.size * len(features):
            self.cut = f"it ends before its table of features at byte {self._end:,} does"
            return
        for (offset, size), feature in sorted(
            zip(SECTION.iter_unpack(table), features, strict=True)
        ):
            if feature == Feature.AUXTRACE:  # an index, which grows with the trace
                offset, size = offset + size - min(size, 1), min(size, 1)
            self._count_header(f"section of feature {feature}", offset, size)
            data = bytes(self._source.read(offset, size)) if size else b""
            if len(data) < size:
                self.cut = f"it ends before the section of feature {feature} does"
            elif feature != Feature.AUXTRACE:
                self.features._add(feature, data, offset)

    def _read_pipe_header(self) -> None:
        """Take in the ATTR and FEATURE records with which a pipe stream starts."""
        self._pipe = True
        while len(header := self._source.read(self._start, HEADER.size)) == HEADER.size:
            kind, misc, size = HEADER.unpack(header)
            if kind not in _PIPE_TYPES or size < HEADER.size:
                return
            data = bytes(self._source.read(self._start, size))
            if len(data) < size:
                return
            self._take_in(Frame(kind, misc, data, self._start))
            self._start += size

    def _take_in(self, frame: Frame) -> None:
        if not self._pipe or frame.offset < self._seen_to:
            return
        self._seen_to = frame.offset + 1
        self._count_header("record", frame.offset, len(frame.data))
        if frame.type == RecordType.FEATURE:
            start = HEADER.size + U64.size
            self.features._add(frame.unpack(U64)[0], frame.data[start:], frame.offset + start)
            return
        end = HEADER.size + max(frame.unpack(U32, HEADER.size + 4)[0], ATTR_SIZE_VER0)
        if end > len(frame.data):
            raise frame.too_short(end)
        self._add_attr(frame.data[HEADER.size : end], frame.data[end:], frame.offset)


def _data_in(directory: Path) -> Path:
    if (directory / "data").is_file():
        return directory / "data"
    if (directory / "session.json").exists():
        raise FormatError(f"{directory} is a session already", remedy="see `ptcap info`")
    raise FormatError(
        f"{directory} is a directory with no `data` file", remedy="name the trace itself"
    )


def _bad_header(offset: int, claim: str) -> FormatError:
    return FormatError(
        f"at byte {offset:,} the header gives {claim}", remedy=DAMAGED, offset=offset
    )


def other_format(source: ByteSource) -> str | None:
    """What an input is, if it is well known and holds no trace that can be read."""
    start = bytes(source.read(0, 262))
    if start[257:] == b"ustar":
        return "a tar archive, not a perf.data"
    return next((name for key, name in _NOT_PERF_DATA.items() if start.startswith(key)), None)
