"""A unit for a fork server: its code counts edges in a bitmap, and writes no log."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Iterable
from typing import NamedTuple

from iced_x86 import Code, Decoder

from ptcap.capture.software.code import instruction_kinds as kinds
from ptcap.capture.software.code.address_space import Hooks
from ptcap.capture.software.code.instructions import TRANSLATOR_KINDS, may_store
from ptcap.capture.software.translator import _native
from ptcap.capture.software.translator.unit import Kind, Unit

_STUBS = slice(72, 76)  # of struct header
_AT_START, _AT_COPY = 0, 1
_BLOCKS_AT_A_TIME = 32


def _kinds() -> bytes:
    """Nothing is single-stepped here, and a copy of these does what the original would."""
    table = bytearray(TRANSLATOR_KINDS)
    for code, kind in enumerate(table):
        if kind in (kinds.SOFTWARE_INTERRUPT, kinds.POP_FLAGS) or code in (Code.UD2, Code.HLT):
            table[code] = kinds.PLAIN
    return bytes(table)


_KINDS = _kinds()


class Covered(NamedTuple):
    """struct covered: code whose edges count."""

    start: int
    end: int
    offset: int
    salt: int


class CountingUnit(Unit):
    """native/counting.h describes it. Its addresses are the process's."""

    def __init__(self, memory: mmap.mmap) -> None:
        super().__init__(memory)
        self.clear()

    @property
    def room(self) -> int:
        return int.from_bytes(self.tables[0][_STUBS], "little") - self.used

    @property
    def full(self) -> bool:
        return self.room < 2 * _BLOCKS_AT_A_TIME * _native.LARGEST_TRANSLATION

    def clear(self) -> None:
        """Drop every translation. No thread may be in the unit."""
        memory = self.tables[0]
        self.forget()
        buckets = (_native.COUNTING_CODE - _native.UNIT_BUCKETS) // 4
        self._start_afresh(Kind.PRIVATE, 0, 0, buckets)
        memory[_STUBS] = len(memory).to_bytes(4, "little")

    def forget(self) -> None:
        """Let no look-up find the translations so far. Threads that are in them go on."""
        memory, _, pieces = self.tables
        table = memoryview(memory)[_native.UNIT_BUCKETS : _native.COUNTING_CODE].cast("I")
        for index, landing in enumerate(table):
            if landing:
                table[index] = 0
        self.tables = (memory, bytearray(), pieces)

    def add(
        self,
        ip: int,
        code: bytes,
        address: int,
        covered: Iterable[Covered],
        *,
        is_checked: bool = False,
        is_writable: bool = False,
    ) -> bool:
        """Give `ip` a landing, from `code` at `address`. False if it cannot be translated."""
        if self.full:
            return False
        before = self.used
        source = (Decoder(64, code), _KINDS, code, address, 0, may_store if is_writable else None)
        budget = 1 if is_checked else _BLOCKS_AT_A_TIME
        ranges = b"".join(struct.pack("<4Q", *part) for part in covered)
        _native.translate(
            self.tables, (*source, Hooks({}, ()), None), ip, True, budget, ranges, is_checked
        )
        return self.used != before

    def state_at(self, offset: int) -> tuple[int, int] | None:
        """The program's address there, and a bit for each slot that holds its register's value.

        None in the middle of what the translator has added.
        """
        if not _native.COUNTING_CODE < offset < self.used:
            return None
        at, _, saved, ip, *_ = _native.locate(self.tables, offset)
        return (ip, saved) if at in (_AT_START, _AT_COPY) else None
