"""Where an exception that passes through a call lands, by the tables of the Itanium C++ ABI."""

from __future__ import annotations

import struct
from bisect import bisect_right
from functools import lru_cache

from ptcap.elf.file import PT_GNU_EH_FRAME, Elf
from ptcap.elf.unnamed_functions import EH_FRAME_HEADER

# DW_EH_PE_*: the low bits of an encoding give a format, and the high bits what it is relative to.
_OMIT, _ULEB128, _SLEB128, _PC_RELATIVE = 0xFF, 0x01, 0x09, 0x10
_FORMATS = {2: "<H", 3: "<I", 4: "<Q", 10: "<h", 11: "<i", 12: "<q"}
_LONGEST_NUMBER = 10


class _Reader:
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


def landing_pad(elf: Elf, address: int) -> int | None:
    """For the call instruction that holds this link-time address."""
    try:
        entry = _frame_description(elf, address)
        return _pad_in(elf, entry, address) if entry else None
    except (struct.error, KeyError, OverflowError):  # damaged tables give no answer
        return None


def _frame_description(elf: Elf, address: int) -> int | None:
    """The FDE that starts last before `address`."""
    descriptions = _descriptions(elf)
    after = bisect_right(descriptions, address, key=lambda description: description[0])
    return descriptions[after - 1][1] if after else None


@lru_cache(maxsize=8)
def _descriptions(elf: Elf) -> list[tuple[int, int]]:
    """The start of each function, and the address of its FDE. A static program has no index."""
    for header in elf.program_headers:
        if header.type == PT_GNU_EH_FRAME:
            index = elf.data[header.offset : header.offset + header.filesz]
            if index.startswith(EH_FRAME_HEADER):
                rows = struct.iter_unpack("<ii", index[12 : 12 + (len(index) - 12) // 8 * 8])
                return [(header.vaddr + start, header.vaddr + entry) for start, entry in rows]
    found, encodings = [], dict[int, int]()
    section = elf.section(".eh_frame")
    at, end = (section.addr, section.addr + section.size) if section else (0, 0)
    while at < end and (length := (entry := _Reader(elf, at)).fixed("<I")):
        if distance := entry.fixed("<I"):
            found.append((entry.encoded(encodings[at + 4 - distance]), at))
        else:
            encodings[at] = _encodings(_Reader(elf, at)).get("R", 0)
        at += 4 + length
    return sorted(found)


def _encodings(common: _Reader) -> dict[str, int]:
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


def _pad_in(elf: Elf, description: int, address: int) -> int | None:
    entry = _Reader(elf, description + 4)
    encodings = _encodings(_Reader(elf, description + 4 - entry.fixed("<I")))
    if encodings.get("L", _OMIT) == _OMIT:
        return None
    start = entry.encoded(encodings.get("R", 0))
    size = entry.encoded(encodings.get("R", 0) & 0x0F)
    entry.number()
    if address >= start + size or not (tables := entry.encoded(encodings["L"])):
        return None

    sites = _Reader(elf, tables)
    pads = start if (encoding := sites.fixed("B")) == _OMIT else sites.encoded(encoding)
    if sites.fixed("B") != _OMIT:
        sites.number()  # the way to the types that are caught
    encoding, length = sites.fixed("B"), sites.number()
    end = sites.address + length
    while sites.address < end:
        first, size, pad = (sites.encoded(encoding) for _ in range(3))
        sites.number()  # the action
        if 0 <= address - start - first < size:
            return pads + pad if pad else None
    return None
