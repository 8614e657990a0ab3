"""The functions in Go's own table, pclntab, which its runtime needs and stripping leaves."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from ptcap.elf.file import Elf, Symbol, string_at

# The magic numbers of the table's layouts, by the release that brought each.
GO_1_2, GO_1_16, GO_1_18, GO_1_20 = 0xFFFFFFFB, 0xFFFFFFFA, 0xFFFFFFF0, 0xFFFFFFF1
_MARKS = (".note.go.buildid", ".go.buildinfo", ".gopclntab")
_TEXT_IN_MODULE = 22  # the word of runtime.moduledata that has the start of the code


def go_functions(elf: Elf) -> list[Symbol]:
    """Empty unless Go made the file."""
    if not any(elf.section(name) for name in _MARKS):
        return []
    for address, table in _tables(elf):
        try:
            symbols = list(_read(elf, address, table))
        except (struct.error, OverflowError, ValueError):
            continue
        if symbols and all(s.size >= 0 and _is_code(elf, s.address) for s in symbols):
            return [symbol for symbol in symbols if symbol.size]
    return []


def _tables(elf: Elf) -> Iterator[tuple[int, bytes]]:
    """What starts like the table. A system linker leaves it no section of its own."""
    homes = [s for s in elf.sections if s.name.endswith("gopclntab")]
    for section in homes or [s for s in elf.sections if s.name in (".data.rel.ro", ".rodata")]:
        data = elf.contents(section)
        for magic in (GO_1_20, GO_1_18, GO_1_16, GO_1_2):
            start, at = struct.pack("<I2xBB", magic, 1, 8 if elf.wide else 4), -1
            for _ in range(16):
                if (at := data.find(start, at + 1)) < 0:
                    break
                yield section.addr + at, data[at:]


def _read(elf: Elf, address: int, table: bytes) -> Iterator[Symbol]:
    word, size = ("Q", 8) if elf.wide else ("I", 4)
    magic, count, *header = struct.unpack_from(f"<I4x8{word}", table)
    if magic == GO_1_2:
        text, names, functions, listed = 0, 0, 0, 8 + size
    elif magic == GO_1_16:
        text, names, functions, listed = 0, header[1], header[5], header[5]
    else:
        text, names, functions, listed = _text(elf, address, size), header[2], header[6], header[6]
        word, size = "I", 4
    # An address and the offset of a record for each function, and then where the last one ends.
    rows = struct.unpack_from(f"<{2 * min(count, len(table)) + 1}{word}", table, listed)
    for start, record, end in zip(rows[::2], rows[1::2], rows[2::2], strict=False):
        (name,) = struct.unpack_from("<I", table, functions + record + size)
        yield Symbol(string_at(table, names + name), text + start, end - start)


def _text(elf: Elf, table: int, size: int) -> int:
    """What the table's addresses count from. Since Go 1.26 only the module's data has it."""
    module = elf.section(".go.module")
    place = module.addr + _TEXT_IN_MODULE * size if module else table + 8 + 2 * size
    return elf.pointer_at(place)


def _is_code(elf: Elf, address: int) -> bool:
    return any(s.executable and 0 <= address - s.vaddr <= s.memsz for s in elf.segments)
