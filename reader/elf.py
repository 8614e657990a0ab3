"""The two things that saving an image needs from ELF: its build-id and its segments.

This runs for every recording, and importing pyelftools takes longer than a whole short one.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from ptcap.reader.perfdata.byte_source import Source

PT_LOAD, PT_NOTE, PF_X, SHT_NOTE, NT_GNU_BUILD_ID = 1, 4, 1, 7, 3
MAX_NOTES = 1 << 16
MAX_NOTE_AREAS = 32
_NOTE = struct.Struct("<III")  # namesz, descsz, type


class Extent(NamedTuple):
    """A segment or a section."""

    type: int
    offset: int
    addr: int
    size: int
    flags: int

    @property
    def executable(self) -> bool:
        """Of a segment."""
        return bool(self.flags & PF_X)


class _Table(NamedTuple):
    """How the file header locates a table, and where an entry has the fields of an Extent."""

    place: struct.Struct  # offset, entry size, count
    entry: struct.Struct
    order: tuple[int, ...]


def _table(place: str, entry: str, *order: int) -> _Table:
    return _Table(struct.Struct(place), struct.Struct(entry), order)


# The program headers and the section headers, for ELF32 and ELF64.
_TABLES = {
    b"\x7fELF\1\1": (
        _table("<28xI10xHH", "<III4xI4xI", 0, 1, 2, 3, 4),
        _table("<32xI10xHH", "<4xIIIII", 0, 3, 2, 4, 1),
    ),
    b"\x7fELF\2\1": (
        _table("<32xQ14xHH", "<IIQQ8xQ", 0, 2, 3, 4, 1),
        _table("<40xQ10xHH", "<4xIQQQQ", 0, 3, 2, 4, 1),
    ),
}


def _extents(file: Source, sections: bool) -> Iterator[Extent]:
    header = bytes(file.read(0, 64))
    if len(header) < 64 or header[:6] not in _TABLES:
        return
    place, entry, order = _TABLES[header[:6]][sections]
    offset, step, count = place.unpack_from(header)
    if entry.size <= step <= 128:
        table = file.read(offset, step * count)
        for at in range(0, len(table) - step + 1, step):
            fields = entry.unpack_from(table, at)
            yield Extent._make(fields[index] for index in order)


def loaded_segments(file: Source) -> list[Extent]:
    """Empty for a file that is not ELF."""
    return [segment for segment in _extents(file, sections=False) if segment.type == PT_LOAD]


def build_id_of(file: Source) -> str | None:
    """In hex. None for a file that has none, or is not ELF."""
    for sections, kind in ((False, PT_NOTE), (True, SHT_NOTE)):
        areas = [extent for extent in _extents(file, sections) if extent.type == kind]
        for area in areas[:MAX_NOTE_AREAS]:
            notes, at = bytes(file.read(area.offset, min(area.size, MAX_NOTES))), 0
            while at + _NOTE.size <= len(notes):
                name_size, size, note_type = _NOTE.unpack_from(notes, at)
                name_at = at + _NOTE.size
                start = name_at + (name_size + 3 & ~3)
                if note_type == NT_GNU_BUILD_ID and notes[name_at:start] == b"GNU\0":
                    return notes[start : start + size].hex() or None
                at = start + (size + 3 & ~3)
    return None


def same_build(first: str | None, second: str | None) -> bool:
    """Compare build-ids as perf keeps them: cut or padded to 20 bytes."""
    return bool(first and second and first[:40].ljust(40, "0") == second[:40].ljust(40, "0"))
