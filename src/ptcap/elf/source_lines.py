"""Source lines, from DWARF's line tables."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ptcap.elf._native import line_sequences
from ptcap.elf.intervals import Intervals

if TYPE_CHECKING:
    from ptcap.elf.units import Unit, Units

_LINE, _FILE = (1 << 32) - 1, (1 << 31) - 1


class SourceLine(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class LineRange(NamedTuple):
    """The code from `address` up to `end` comes from this line.

    `is_statement` marks where a debugger would stop for the line. In optimised code, several
    lines can start at one address: all but the last of those ranges are empty.
    """

    address: int
    end: int
    file: str
    line: int
    is_statement: bool


class _Sequence(NamedTuple):
    """The rows of one stretch of code, as `line_sequences` packs them."""

    addresses: Sequence[int]
    places: Sequence[int]


class LineTable:
    def __init__(self, units: Units) -> None:
        self._units = units
        self._parsed: dict[Unit, Intervals[_Sequence]] = {}

    def ranges(self) -> Iterator[LineRange]:
        for rows, _ in self.sequences():
            yield from rows

    def sequences(self) -> Iterator[tuple[list[LineRange], Unit]]:
        """The ranges of each stretch of code. Where the linker merged code, stretches overlap."""
        for unit in self._units.all:
            for addresses, places in self._parse(unit):
                rows = [
                    LineRange(address, end, file, place & _LINE, bool(place >> 63))
                    for address, end, place in zip(addresses, addresses[1:], places, strict=False)
                    if place & _LINE and (file := unit.file(place >> 32 & _FILE))
                ]
                yield rows, unit

    def at(self, address: int) -> SourceLine | None:
        """Only the unit that holds `address` is parsed."""
        unit, _ = self._units.by_address.at(address)
        if not unit:
            return None
        if unit not in self._parsed:
            spans = ((s.addresses[0], s.addresses[-1], s) for s in self._parse(unit))
            self._parsed[unit] = Intervals(spans)
        sequence, _ = self._parsed[unit].at(address)
        if not sequence:
            return None
        place = sequence.places[bisect_right(sequence.addresses, address) - 1]
        file, line = unit.file(place >> 32 & _FILE), place & _LINE
        return SourceLine(file, line) if file and line else None

    def _parse(self, unit: Unit) -> Iterator[_Sequence]:
        for rows in line_sequences(self._units.line_program(unit)):
            words = memoryview(rows).cast("Q")
            if self._units.is_linked(words[0]):
                yield _Sequence(words[::2], words[1::2])
