"""Functions that no symbol table lists: PLT stubs, and those known only to the unwinder."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping

from ptcap.elf.file import PT_GNU_EH_FRAME, Elf, Symbol

PLT_SECTIONS = (".plt", ".plt.sec", ".plt.got", ".iplt")
# Version 1, with the encodings that GNU ld, gold, lld and mold all write: a sorted table of
# 32-bit distances from the header.
EH_FRAME_HEADER = b"\x01\x1b\x03\x3b"


def plt_stubs(elf: Elf, ifuncs: Mapping[int, str]) -> Iterator[Symbol]:
    """Each stub, named after the GOT slot that it jumps through. `ifuncs` is by address."""
    sections = [section for section in elf.sections if section.name in PLT_SECTIONS]
    slots = elf.imports() if sections else {}
    got = elf.section(".got.plt") or elf.section(".got")
    for section in sections:
        code = elf.contents(section)
        size = 8 if section.entsize == 8 or code[6:10] == b"\x66\x90\xff\x25" else 16
        for start in range(0, len(code) - size + 1, size):
            slot = _slot(
                code[start : start + size], section.addr + start, elf, got.addr if got else 0
            )
            target = slots.get(slot, "")
            name = ifuncs.get(target, "") if isinstance(target, int) else target
            yield Symbol(f"{name or 'stub'}@plt", section.addr + start, size, local=True)


def _slot(stub: bytes, address: int, elf: Elf, got: int) -> int:
    # jmp *disp(%rip), or in 32-bit code jmp *address and jmp *disp(%ebx)
    for opcode in (b"\xff\x25", b"\xff\xa3"):
        at = stub.find(opcode, 0, len(stub) - 4)
        if at >= 0:
            distance = int.from_bytes(stub[at + 2 : at + 6], "little", signed=True)
            return distance + (address + at + 6 if elf.wide else got if opcode[1] == 0xA3 else 0)
    return -1


def unwound_ranges(elf: Elf) -> Iterator[tuple[int, int]]:
    """The address and size of each function in .eh_frame, which stripping leaves in place."""
    for header in elf.program_headers:
        index = (
            elf.data[header.offset : header.offset + header.filesz]
            if header.type == PT_GNU_EH_FRAME
            else b""
        )
        if not index.startswith(EH_FRAME_HEADER):
            continue
        rows = index[12 : 12 + 8 * int.from_bytes(index[8:12], "little")]
        for start, entry in struct.iter_unpack("<ii", rows[: len(rows) & ~7]):
            at = header.offset + entry + 12  # the entry's length, CIE and start come first
            yield header.vaddr + start, int.from_bytes(elf.data[at : at + 4], "little")
