"""The headers of the x86-64 ELF files that ptcap writes."""

from __future__ import annotations

import struct

_EM_X86_64 = 62

HEADER = struct.Struct("<16sHHIQQQIHHHHHH")  # Elf64_Ehdr
SEGMENT = struct.Struct("<IIQQQQQQ")  # Elf64_Phdr
SECTION = struct.Struct("<IIQQQQIIQQ")  # Elf64_Shdr


def file_header(
    kind: int,
    *,
    entry: int = 0,
    segments: tuple[int, int] = (0, 0),
    sections: tuple[int, int] = (0, 0),
    names: int = 0,
) -> bytes:
    """Each table is an offset and a count. `names` numbers the section that names the others."""
    (phoff, phnum), (shoff, shnum) = segments, sections
    start = b"\x7fELF\2\1\1", kind, _EM_X86_64, 1, entry, phoff, shoff, 0, HEADER.size
    sizes = SEGMENT.size if phoff else 0, phnum, SECTION.size if shoff else 0, shnum
    return HEADER.pack(*start, *sizes, names)
