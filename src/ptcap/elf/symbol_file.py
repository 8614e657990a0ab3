"""Writes a debug file's symbol table as an ELF file of its own, which is a small part of it."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from ptcap.elf.file import BLOCK, SHT_NOBITS, SHT_NOTE, SHT_STRTAB, SHT_SYMTAB, Elf


def symbols_only(debug: Elf) -> Iterator[bytes]:
    """The pieces of the new file. Symbols number their sections, so those stay, but empty."""
    word = "Q" if debug.wide else "I"
    layout = struct.Struct(f"<II{word * 4}II{word * 2}")  # Elf_Shdr
    kept = (SHT_SYMTAB, SHT_STRTAB, SHT_NOTE)
    start = bytearray(debug.data[:64])
    table_at = struct.unpack_from(f"<{word}", start, 40 if debug.wide else 32)[0]
    table = debug.data[table_at : table_at + layout.size * len(debug.sections)]
    headers, parts, end = [], [], len(start) + len(table)
    for name, kind, flags, addr, offset, size, *rest in layout.iter_unpack(table):
        if kind in kept and offset + size <= len(debug.data) and end < len(debug.data):
            parts.append((offset, size))
            offset, end = end, end + size + -size % 8
        elif kind:
            kind, flags, offset = SHT_NOBITS, flags & 0xFF, 0
        headers.append(layout.pack(name, kind, flags, addr, offset, size, *rest))

    struct.pack_into(f"<{word * 2}", start, 32 if debug.wide else 28, 0, len(start))  # the tables
    struct.pack_into("<H", start, 56 if debug.wide else 44, 0)  # e_phnum
    yield bytes(start) + b"".join(headers)
    for offset, size in parts:
        for at in range(offset, offset + size, BLOCK):
            yield debug.data[at : min(at + BLOCK, offset + size)]
        yield bytes(-size % 8)
