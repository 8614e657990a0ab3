"""Where an image's thread-local variables lie, which gdb would ask libthread_db."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import TYPE_CHECKING

from ptcap.elf.file import SHT_RELA
from ptcap.elf.headers import HEADER, SEGMENT

if TYPE_CHECKING:
    from ptcap.debugger.images.libraries import Library
    from ptcap.elf import Elf

_PT_TLS, _R_TPOFF64 = 7, 18
_RELOCATION = struct.Struct("<QQq")  # Elf64_Rela


def of_program(elf: Elf) -> int | None:
    """Their distance from the thread pointer. The ABI puts the program's just below it."""
    table = HEADER.unpack(elf.data[: HEADER.size])[5]
    for number, header in enumerate(elf.program_headers):
        if header.type == _PT_TLS:
            at = table + number * SEGMENT.size
            alignment = SEGMENT.unpack(elf.data[at : at + SEGMENT.size])[-1] or 1
            return -header.memsz - -(header.vaddr + header.memsz) % alignment
    return None


def of_library(library: Library, read: Callable[[int, int], bytes]) -> int | None:
    """Only where that distance is fixed, as libc's is, and so the loader has written it down."""
    elf = library.file.elf
    for table in (elf.contents(section) for section in elf.sections if section.type == SHT_RELA):
        whole = table[: len(table) - len(table) % _RELOCATION.size]
        for slot, kind, addend in _RELOCATION.iter_unpack(whole):
            if kind == _R_TPOFF64:  # with no symbol, so the variable is its own
                distance = int.from_bytes(read(library.bias + slot, 8), "little", signed=True)
                return distance - addend if distance < 0 else None
    return None
