"""Functions that no symbol table lists: PLT stubs, and those known only to the unwinder."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator, Mapping

from ptcap.elf.file import PT_GNU_EH_FRAME, Elf, Symbol

PLT_SECTIONS = (".plt", ".plt.sec", ".plt.got", ".iplt")
# Version 1, with the encodings that GNU ld, gold, lld and mold all write: a sorted table of
# 32-bit distances from the header.
EH_FRAME_HEADER = b"\x01\x1b\x03\x3b"
# DW_EH_PE_*: the low bits of an encoding give a format, and the high bits what it is relative to.
_ULEB128, _SLEB128, _PC_RELATIVE = 0x01, 0x09, 0x10
_FORMATS = {2: "<H", 3: "<I", 4: "<Q", 10: "<h", 11: "<i", 12: "<q"}
_LONGEST_NUMBER = 10


class UnwindReader:
    def __init__(self, elf: Elf, address: int) -> None:
        self.address = address
        self._elf = elf
        loaded = (h for h in elf.program_headers if 0 <= address - h.vaddr < h.filesz)
        self._distance = next((header.offset - header.vaddr for header in loaded), len(elf.data))

    def fixed(self, form: str) -> int:
        offset, size = self.address + self._distance, struct.calcsize(form)
        self.address += size
        return int(struct.unpack(form, self._elf.data[offset : offset + size])[0])

    def number(self) -> int:
        """LEB128. The sign is never needed."""
        value = 0
        for shift in range(0, 7 * _LONGEST_NUMBER, 7):
            value |= ((byte := self.fixed("B")) & 0x7F) << shift
            if byte < 0x80:
                break
        return value

    def encoded(self, encoding: int) -> int:
        place, form = self.address, encoding & 0x0F
        if form in (_ULEB128, _SLEB128):
            value = self.number()
        else:
            value = self.fixed(_FORMATS[form or (4 if self._elf.wide else 3)])
        return value + place if value and encoding & 0x70 == _PC_RELATIVE else value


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


def unindexed_ranges(elf: Elf) -> Iterator[tuple[int, int]]:
    """The same for a static program, which has no index. It is slower."""
    if not any(header.type == PT_GNU_EH_FRAME for header in elf.program_headers):
        with contextlib.suppress(struct.error, KeyError, OverflowError):  # as far as it is sound
            yield from ((start, size) for start, size, _ in frame_descriptions(elf) if start)


def frame_descriptions(elf: Elf) -> Iterator[tuple[int, int, int]]:
    """The start and size of each function in .eh_frame, and the address of its FDE."""
    encodings: dict[int, int] = {}
    section = elf.section(".eh_frame")
    at, end = (section.addr, section.addr + section.size) if section else (0, 0)
    while at < end and (length := (entry := UnwindReader(elf, at)).fixed("<I")):
        if distance := entry.fixed("<I"):
            encoding = encodings[at + 4 - distance]
            yield entry.encoded(encoding), entry.encoded(encoding & 0x0F), at
        else:
            encodings[at] = encodings_in(UnwindReader(elf, at)).get("R", 0)
        at += 4 + length


def encodings_in(common: UnwindReader) -> dict[str, int]:
    """From a CIE, by the letter of its augmentation."""
    common.address += 9  # its length, id and version
    letters = bytes(iter(lambda: common.fixed("B"), 0)).decode("latin-1")
    encodings = {}
    if letters.startswith("z"):
        for _ in range(4):  # two alignments, the return register, and the length of the rest
            common.number()
        for letter in letters:
            if letter in "PLR":
                encodings[letter] = common.fixed("B")
            if letter == "P":
                common.encoded(encodings[letter])
    return encodings
