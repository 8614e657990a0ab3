"""The calls that the compiler inlined, from DWARF. Only functions that are asked about are read."""

from __future__ import annotations

import struct
from bisect import bisect_right
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ptcap.elf._native import function_ranges, inlined_copies
from ptcap.elf.demangling import demangle
from ptcap.elf.intervals import Intervals
from ptcap.elf.libdw import Die
from ptcap.elf.source_lines import SourceLine

if TYPE_CHECKING:
    from ptcap.elf.units import Unit, Units

DW_AT_NAME, DW_AT_LANGUAGE, DW_AT_ABSTRACT_ORIGIN, DW_AT_SPECIFICATION = 0x03, 0x13, 0x31, 0x47
DW_AT_LINKAGE_NAME, DW_AT_MIPS_LINKAGE_NAME = 0x6E, 0x2007
DW_TAG_SUBPROGRAM, DW_TAG_NAMESPACE = 0x2E, 0x39
MAX_NESTING = 64  # of the scopes that qualify a name

_COPY = struct.Struct("<5Q32s")  # caller, offset, call_file, call_line, entry, origin
_TYPES = (0x02, 0x13, 0x17, 0x1E)  # a class, a structure, a union, or Fortran's module
_UNQUALIFIED_LANGUAGES = (0x01, 0x02, 0x0C, 0x1D, 0x2C, 0x16)  # each edition of C, and Go


class InlinedCall(NamedTuple):
    """One inlined copy of a function."""

    name: str  # qualified and demangled
    call_site: SourceLine | None  # in its caller
    entry: int  # the address at which it begins
    copy: int  # tells it from every other copy in the image


class _Function:
    """The copies within one function. Each becomes an `InlinedCall` when it is first entered."""

    def __init__(self, die: bytes, unit: Unit, names: _Names) -> None:
        ends, owners, self._copies = inlined_copies(die)
        self.ends, self.owners = memoryview(ends).cast("Q"), memoryview(owners).cast("Q")
        self.chains: dict[int, tuple[InlinedCall, ...]] = {0: ()}
        self.die = die
        self._unit = unit
        self._names = names

    def chain(self, copy: int) -> tuple[InlinedCall, ...]:
        """The calls that lead to a copy."""
        unknown = []
        while copy not in self.chains:
            row = _COPY.unpack_from(self._copies, (copy - 1) * _COPY.size)
            unknown.append((copy, row))
            copy = row[0]
        chain, unit = self.chains[copy], self._unit
        for copy, (_, offset, file, line, entry, origin) in reversed(unknown):
            name = self._names.of(Die.from_buffer_copy(origin)) or "[inlined]"
            site = SourceLine(path, line) if line and (path := unit.file(file)) else None
            call = InlinedCall(name, site, entry, unit.number << 40 | offset)
            self._names.origins[call.copy] = unit, origin
            chain = self.chains[copy] = (*chain, call)
        return chain


class InlinedCalls:
    def __init__(self, units: Units) -> None:
        self._units = units
        self._entries: dict[Unit, Intervals[bytes]] = {}
        self._functions: dict[bytes, _Function] = {}
        self._names = _Names()
        self._declarations: dict[bytes, tuple[str, SourceLine | None]] = {}
        self._recent: tuple[int, int, _Function | None] = 0, 0, None

    def at(self, address: int) -> tuple[tuple[InlinedCall, ...], int]:
        """The calls at `address`, outermost first, and the address up to which they hold."""
        start, end, function = self._recent
        if not start <= address < end:
            start, end, function = self._recent = self._find(address)
        if not function:
            return (), end
        index = bisect_right(function.ends, address)
        copy, limit = function.owners[index], function.ends[index]
        chain = function.chains.get(copy)
        return function.chain(copy) if chain is None else chain, limit if limit < end else end

    def function_at(self, address: int) -> Die | None:
        """The function that the DWARF has there."""
        function = self._find(address)[2]
        return Die.from_buffer_copy(function.die) if function else None

    def declaration_of(self, call: InlinedCall) -> tuple[str, SourceLine | None]:
        """The function's symbol, or else its name, and where it starts in the source."""
        unit, origin = self._names.origins[call.copy]
        if origin not in self._declarations:
            function = Die.from_buffer_copy(origin)
            file, line = function.declaration()
            start = SourceLine(unit.path_of(file), line) if file and line else None
            self._declarations[origin] = _linkage_name(function) or call.name, start
        return self._declarations[origin]

    def _find(self, address: int) -> tuple[int, int, _Function | None]:
        """The function at `address`, with a range around it that is all its own."""
        unit, unit_end = self._units.by_address.at(address)
        if not unit:
            return address, unit_end, None
        if unit not in self._entries:
            tree = self._units.tree(unit)
            ranges = function_ranges(tree) if tree else []
            self._entries[unit] = Intervals(r for r in ranges if self._units.is_linked(r[0]))
        die, end = self._entries[unit].at(address)
        if die and die not in self._functions:
            self._functions[die] = _Function(die, unit, self._names)
        return address, min(end, unit_end), self._functions[die] if die else None


def _linkage_name(function: Die) -> str:
    return function.text(DW_AT_LINKAGE_NAME) or function.text(DW_AT_MIPS_LINKAGE_NAME)


class _Names:
    """The qualified names of functions."""

    def __init__(self) -> None:
        self.origins: dict[int, tuple[Unit, bytes]] = {}  # what each copy is a copy of
        self._known: dict[int, str] = {}
        self._members: dict[int, tuple[list[int], list[Die]]] = {}

    def of(self, function: Die) -> str:
        if (key := function.position) not in self._known:
            self._known[key] = name = function.text(DW_AT_NAME)  # so that a loop of scopes ends
            linked = _linkage_name(function)
            if (plain := demangle(linked)) != linked or not name:
                self._known[key] = plain
            else:  # gcc gives no mangled name to a function that other files cannot call
                self._known[key] = "::".join([*self._qualifiers(function, name), name])
        return self._known[key]

    def _qualifiers(self, function: Die, name: str) -> list[str]:
        for link in (DW_AT_ABSTRACT_ORIGIN, DW_AT_SPECIFICATION):
            function = function.reference(link) or function
        unit = function.unit()
        if not unit or unit.number(DW_AT_LANGUAGE) in _UNQUALIFIED_LANGUAGES:
            return []
        parts: list[str] = []
        for scope in self._scopes_around(function, unit):
            if scope.tag == DW_TAG_SUBPROGRAM:
                parts = [self.of(scope)]
            elif scope.tag == DW_TAG_NAMESPACE:
                parts.append(scope.text(DW_AT_NAME) or "(anonymous namespace)")
            elif scope.tag in _TYPES:
                unnamed = "'lambda'" if name.startswith("operator()") else "'unnamed'"
                parts.append(scope.text(DW_AT_NAME) or unnamed)
        return parts

    def _scopes_around(self, die: Die, scope: Die) -> Iterator[Die]:
        """Outermost first. An entry has no link to its parent, so this descends from `scope`."""
        for _ in range(MAX_NESTING):
            if scope.position not in self._members:
                members = list(scope.children())
                self._members[scope.position] = [m.position for m in members], members
            positions, members = self._members[scope.position]
            index = bisect_right(positions, die.position) - 1
            if index < 0 or positions[index] == die.position:
                return
            scope = members[index]
            yield scope
