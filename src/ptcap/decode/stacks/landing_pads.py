"""Where an exception that passes through a call lands, by the tables of the Itanium C++ ABI."""

from __future__ import annotations

import struct
from bisect import bisect_right
from functools import lru_cache

from ptcap.elf.file import PT_GNU_EH_FRAME, Elf
from ptcap.elf.unnamed_functions import (
    EH_FRAME_HEADER,
    UnwindReader,
    encodings_in,
    frame_descriptions,
)

_OMIT = 0xFF  # DW_EH_PE_omit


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
    return sorted((start, at) for start, _, at in frame_descriptions(elf))


def _pad_in(elf: Elf, description: int, address: int) -> int | None:
    entry = UnwindReader(elf, description + 4)
    encodings = encodings_in(UnwindReader(elf, description + 4 - entry.fixed("<I")))
    if encodings.get("L", _OMIT) == _OMIT:
        return None
    start = entry.encoded(encodings.get("R", 0))
    size = entry.encoded(encodings.get("R", 0) & 0x0F)
    entry.number()
    if address >= start + size or not (tables := entry.encoded(encodings["L"])):
        return None

    sites = UnwindReader(elf, tables)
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
