"""The two things that saving an image needs from ELF: its build-id and its segments.

This runs for every recording, and importing pyelftools takes longer than a whole short one.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from ptcap.reader.source import Source

PT_LOAD, PT_NOTE, SHT_NOTE, NT_GNU_BUILD_ID = 1, 4, 7, 3
MAX_NOTES = 1 << 16
MAX_NOTE_AREAS = 32
_NOTE = struct.Struct("<III")  # namesz, descsz, type


class Extent(NamedTuple):
    """A segment or a section."""

    type: int
    offset: int
    addr: int
    size: int


class _Class(NamedTuple):
    header: struct.Struct  # phoff, shoff, phentsize, phnum, shentsize, shnum
    segment: struct.Struct  # type, offset, vaddr, filesz
    section: struct.Struct  # type, addr, offset, size


_CLASSES = {
    b"\x7fELF\1\1": _Class(*map(struct.Struct, ("<28xII6xHHHH", "<III4xI", "<4xI4xIII"))),
    b"\x7fELF\2\1": _Class(*map(struct.Struct, ("<32xQQ6xHHHH", "<I4xQQ8xQ", "<4xI8xQQQ"))),
}


def _extents(file: Source, sections: bool) -> Iterator[Extent]:
    start = bytes(file.read(0, 64))
    layout = _CLASSES.get(start[:6])
    if not layout or len(start) < layout.header.size:
        return
    phoff, shoff, phentsize, phnum, shentsize, shnum = layout.header.unpack_from(start)
    entry = layout.section if sections else layout.segment
    offset, step, count = (shoff, shentsize, shnum) if sections else (phoff, phentsize, phnum)
    if not entry.size <= step <= 128:
        return
    table = file.read(offset, step * count)
    for at in range(0, len(table) - step + 1, step):
        kind, first, second, size = entry.unpack_from(table, at)
        yield Extent(kind, second, first, size) if sections else Extent(kind, first, second, size)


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
