"""Writes ELF files that have names for code, and no code."""

from __future__ import annotations

import os
import struct
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ptcap.elf.file import (
    ET_DYN,
    NT_GNU_BUILD_ID,
    SHF_ALLOC,
    SHF_EXECINSTR,
    SHT_NOBITS,
    SHT_NOTE,
    SHT_STRTAB,
    SHT_SYMTAB,
    STT_FUNC,
    Elf,
    Symbol,
)
from ptcap.elf.headers import HEADER, SECTION, file_header
from ptcap.text import printable

MOST_SECTIONS = 60_000

_SYMBOL = struct.Struct("<IBxHQQ")  # Elf64_Sym
_GLOBAL_FUNCTION = 0x10 | STT_FUNC


class Area(NamedTuple):
    """A section with no contents."""

    name: str
    address: int
    size: int
    flags: int = SHF_ALLOC | SHF_EXECINSTR


def symbol_file(areas: Sequence[Area], symbols: Iterable[Symbol], of: Elf | None = None) -> bytes:
    """A library, or the debug file `of` an image. A symbol in none of the areas is left out."""
    areas = sorted(areas, key=lambda area: area.address)[:MOST_SECTIONS]
    strings, table = bytearray(1), bytearray(_SYMBOL.size)

    def string(text: str) -> int:
        strings.extend(data := os.fsencode(printable(text)) + b"\0")
        return len(strings) - len(data)

    starts = [area.address for area in areas]
    for name, address, size, *_ in symbols:
        home = bisect_right(starts, address)
        if home and address - starts[home - 1] < areas[home - 1].size:
            table += _SYMBOL.pack(string(name), _GLOBAL_FUNCTION, home, address, size)
    identity = bytes.fromhex(of.build_id or "") if of else b""
    note = struct.pack("<III4s", 4, len(identity), NT_GNU_BUILD_ID, b"GNU") + identity
    note = note + bytes(-len(note) % 8) if identity else b""

    sections = [(0,) * 10]
    sections += [
        (string(n), SHT_NOBITS, flags, at, 0, size, 0, 0, 1, 0) for n, at, size, flags in areas
    ]
    names = [string(name) for name in (".note.gnu.build-id", ".symtab", ".strtab")]
    at, last = HEADER.size, len(sections) + 2
    sections.append((names[0], SHT_NOTE, 0, 0, at, len(note), 0, 0, 4, 0))
    sections.append((names[1], SHT_SYMTAB, 0, 0, at + len(note), len(table), last, 1, 8, 24))
    sections.append((names[2], SHT_STRTAB, 0, 0, at + len(note + table), len(strings), 0, 0, 1, 0))
    body = note + table + strings + bytes(-len(strings) % 8)
    entry = of.entry if of else 0  # gdb matches sections by their distance from it
    header = file_header(ET_DYN, entry=entry, sections=(at + len(body), len(sections)), names=last)
    return header + body + b"".join(SECTION.pack(*section) for section in sections)
