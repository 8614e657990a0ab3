"""A unit: the translations of one stretch of code, and the tables that describe them."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Callable
from enum import IntEnum
from typing import TYPE_CHECKING

from ptcap.capture.software.code.address_space import Hooks
from ptcap.capture.software.translator import _native

if TYPE_CHECKING:
    from iced_x86 import Decoder, Instruction

# A unit's memory, its table of blocks, and its pieces.
Tables = tuple[mmap.mmap, bytearray, bytearray]

# A decoder, the kind of each of its codes, its bytes and their address; since when decoders know
# them, or a function that tells this for a block of some size; `may_store`, if they can change;
# the values to log; and `slot_of`, if branches may be taken through stubs.
Code = tuple[
    "Decoder",
    bytes,
    bytes,
    int,
    int | Callable[[int], int],
    "Callable[[Instruction], bool] | None",
    Hooks,
    Callable[[int], int] | None,
]

_HEADER = struct.Struct("<40xIIQQII")  # struct header: mask, kind, start, size, used, entries
_SPAN, _USED = slice(48, 64), slice(64, 68)

# Translating a block that may never run costs a tenth of the trap that it may save.
_BLOCKS_AT_A_TRAP, _BLOCKS_OF_A_CALLEE, _CALLEES = 64, 16, 8


class Kind(IntEnum):
    """enum unit_kind."""

    RELOCATABLE = 0
    FIXED = 1
    PRIVATE = 2


class Unit:
    """Its addresses count from its base, and its offsets from the start of its memory."""

    def __init__(self, memory: mmap.mmap) -> None:
        self.tables: Tables = (memory, bytearray(), bytearray())

    @property
    def used(self) -> int:
        return int.from_bytes(self.tables[0][_USED], "little")

    @property
    def room(self) -> int:
        return len(self.tables[0]) - self.used

    def _start_afresh(self, kind: Kind, start: int, size: int, buckets: int) -> None:
        """The memory must be all zeros up to the end of the buckets, which are a power of two."""
        memory = self.tables[0]
        _HEADER.pack_into(
            memory, 0, buckets - 1, kind, start, size, _native.UNIT_BUCKETS + 4 * buckets, 0
        )
        self.tables = (memory, bytearray(), bytearray())

    def _cover(self, start: int, end: int) -> None:
        """Link only the branches into this range. Others go through the table."""
        self.tables[0][_SPAN] = struct.pack("<QQ", start, end - start)

    def _translate(self, ip: int, needs_landing: bool, code_at: CodeAt) -> int:
        """Translate a block and those likely to follow it, and return its offset or 0."""
        if found := code_at(ip, True):
            code, alone = found
            budget = 1 if alone else _BLOCKS_AT_A_TRAP
            likely = _native.translate(self.tables, code, ip, needs_landing, budget)
            for callee, returned_to in likely[:_CALLEES]:
                if found := code_at(callee, False):
                    budget = 1 if found[1] else _BLOCKS_OF_A_CALLEE
                    _native.translate(self.tables, found[0], callee, returned_to, budget)
        return _native.find(self.tables, ip, False)


# Gives the code around an address, and whether only the block there may be translated from it.
# The flag says whether that block is needed now, or is only likely to be.
CodeAt = Callable[[int, bool], tuple[Code, bool] | None]


def code_to_translate(
    code: bytes,
    address: int,
    born: int | Callable[[int], int],
    hooks: Hooks,
    *,
    can_change: bool,
    slot_of: Callable[[int], int] | None = None,
) -> Code:
    """A recording that finds all its code translated never imports the decoder."""
    from iced_x86 import Decoder

    from ptcap.capture.software.code.instructions import TRANSLATOR_KINDS, may_store

    decoder = Decoder(64, code)
    stores = may_store if can_change else None
    return decoder, TRANSLATOR_KINDS, code, address, born, stores, hooks, slot_of
