"""Source lines, from DWARF, by pyelftools. A unit that cannot be parsed has no lines."""

from __future__ import annotations

import contextlib
import io
import os
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from elftools.elf.elffile import ELFFile

from ptcap.elf.file import PF_X, Elf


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


# Damaged DWARF makes pyelftools raise nearly anything.
_unless_damaged = contextlib.suppress(Exception)


class LineTable:
    def __init__(self, elf: Elf) -> None:
        self._code = [(s.vaddr, s.vaddr + s.memsz) for s in elf.segments if s.flags & PF_X]
        self._parsed: dict[int, list[LineRange]] = {}
        self._dwarf: Any = None
        stream: Any = io.BytesIO(elf.data) if isinstance(elf.data, bytes) else elf.data
        with _unless_damaged:
            self._dwarf = ELFFile(stream).get_dwarf_info(False, follow_links=False)

    def ranges(self) -> Iterator[LineRange]:
        for unit in self._units():
            yield from self._parse(unit)

    def at(self, address: int) -> SourceLine | None:
        """Only the unit that holds `address` is parsed."""
        for start, end, offset in self._extents():
            if start <= address < end:
                if offset not in self._parsed:
                    self._parsed[offset] = []
                    with _unless_damaged:
                        rows = self._parse(self._dwarf.get_CU_at(offset))
                        self._parsed[offset] = sorted(row for row in rows if row.end > row.address)
                rows = self._parsed[offset]
                index = bisect_right(rows, address, key=lambda row: row.address) - 1
                if index >= 0 and address < rows[index].end:
                    return SourceLine(rows[index].file, rows[index].line)
        return None

    def _units(self) -> Iterator[Any]:
        with _unless_damaged:
            yield from self._dwarf.iter_CUs()

    def _extents(self) -> Iterator[tuple[int, int, int]]:
        """The addresses of each unit, with its offset: from the index, and then from the units."""
        yield from self._indexed
        yield from self._unindexed

    @cached_property
    def _indexed(self) -> list[tuple[int, int, int]]:
        with _unless_damaged:
            entries = self._dwarf.get_aranges().entries
            return [(e.begin_addr, e.begin_addr + e.length, e.info_offset) for e in entries]
        return []

    @cached_property
    def _unindexed(self) -> list[tuple[int, int, int]]:
        known, extents = {offset for _, _, offset in self._indexed}, []
        for unit in self._units():
            if unit.cu_offset not in known:
                with _unless_damaged:
                    extents += [(*span, unit.cu_offset) for span in self._spans_of(unit)]
        return extents

    def _spans_of(self, unit: Any) -> Iterator[tuple[int, int]]:
        attributes = unit.get_top_DIE().attributes
        base = attributes["DW_AT_low_pc"].value if "DW_AT_low_pc" in attributes else 0
        if high := attributes.get("DW_AT_high_pc"):
            yield base, high.value if high.form.startswith("DW_FORM_addr") else base + high.value
        elif ranges := attributes.get("DW_AT_ranges"):
            for entry in self._dwarf.range_lists().get_range_list_at_offset(ranges.value, unit):
                if hasattr(entry, "base_address"):
                    base = entry.base_address
                else:
                    origin = 0 if entry.is_absolute else base
                    yield origin + entry.begin_offset, origin + entry.end_offset

    def _parse(self, unit: Any) -> list[LineRange]:
        rows = []
        with _unless_damaged:
            program = self._dwarf.line_program_for_CU(unit)
            states = [entry.state for entry in program.get_entries() if entry.state]
            files = _file_names(unit, program.header)
            is_linked = None  # a function that the linker dropped leaves rows near address 0
            for state, following in zip(states, states[1:], strict=False):  # noqa: RUF007
                if is_linked is None:
                    is_linked = any(start <= state.address < end for start, end in self._code)
                    is_linked = is_linked and state.address > 0
                if state.end_sequence:
                    is_linked = None
                elif is_linked and state.line:
                    place = files[state.file], state.line, bool(state.is_stmt)
                    rows.append(LineRange(state.address, following.address, *place))
        return rows


def _file_names(unit: Any, header: Any) -> list[str]:
    """By file number. Before DWARF 5, files and directories are numbered from 1."""
    attribute = unit.get_top_DIE().attributes.get("DW_AT_comp_dir")
    home = attribute.value if attribute else b""
    skipped = [b""] * (header.version < 5)
    directories = [*skipped, *header.include_directory]
    paths = [os.path.join(home, directories[f.dir_index], f.name) for f in header.file_entry]
    return [os.fsdecode(os.path.normpath(path)) for path in skipped + paths]
