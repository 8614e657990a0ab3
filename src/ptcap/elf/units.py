"""An image's DWARF compilation units, gathered from all the files that they are spread over."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from ptcap.elf.debug_files import DebugSearch
from ptcap.elf.file import SHF_EXECINSTR, Elf
from ptcap.elf.intervals import Intervals
from ptcap.elf.libdw import DW_UT_COMPILE, DW_UT_SKELETON, Die, Dwarf

DW_AT_STMT_LIST, DW_AT_COMP_DIR, DW_AT_DWO_NAME, DW_AT_GNU_DWO_NAME = 0x10, 0x1B, 0x76, 0x2130
DW_AT_PRODUCER = 0x25
_ALL_CALLS = (0x7A, 0x2117)  # DW_AT_call_all_calls, and GNU's before it
MAX_DWARF = 16 << 30  # bytes in one file, once decompressed


class Unit:
    """`number` counts the units of the image."""

    def __init__(self, number: int, die: Die, is_skeleton: bool) -> None:
        self.number = number
        self.die = die
        self.is_skeleton = is_skeleton
        self._files: dict[int, str] = {}

    @cached_property
    def directory(self) -> str:
        """Where the compiler ran."""
        return self.die.text(DW_AT_COMP_DIR)

    @property
    def split_name(self) -> str:
        """The .dwo file of a skeleton, from `directory`."""
        return self.die.text(DW_AT_DWO_NAME) or self.die.text(DW_AT_GNU_DWO_NAME)

    def file(self, number: int) -> str:
        """The path of a source file, or the empty string."""
        if number not in self._files:
            self._files[number] = self.path_of(self.die.source_file(number))
        return self._files[number]

    def path_of(self, name: str) -> str:
        if name and not name.startswith(f"{self.directory}/"):
            name = os.path.join(self.directory, name)
        return name and os.path.normpath(name)

    @cached_property
    def is_optimised(self) -> bool:
        """gcc lists its options, and clang describes calls only when it optimises."""
        producer = self.die.text(DW_AT_PRODUCER)
        if producer.startswith("GNU AS"):
            return False
        if producer.startswith("GNU") and " -" in producer:
            return ["0", *re.findall(r" -O(\S*)", producer)][-1] != "0"
        if "clang" in producer and "rustc" not in producer:
            return any(die.has(name) for die in self.die.children() for name in _ALL_CALLS)
        return True


class Units:
    """The units of `elf`, which is the file that has the line table. Damaged ones are left out."""

    def __init__(self, elf: Elf, search: DebugSearch | None = None) -> None:
        self.elf = elf
        self._search = search or DebugSearch()
        self.supplement = self._search.supplement(elf)
        self._shared = _open(self.supplement) if self.supplement else None
        self._dwarf = _open(elf, self._shared)
        self._code = Intervals(
            (s.addr, s.addr + s.size, True) for s in elf.sections if s.flags & SHF_EXECINSTR
        )
        self.all = _units_of(self._dwarf)

    def is_linked(self, address: int) -> bool:
        """False for the start of code that the linker dropped, which DWARF places near 0 or -1."""
        return bool(address and self._code.at(address)[0])

    def code_of(self, die: Die) -> list[tuple[int, int]]:
        return [span for span in die.ranges() if self.is_linked(span[0])]

    @cached_property
    def by_address(self) -> Intervals[Unit]:
        return Intervals((*span, unit) for unit in self.all for span in self.code_of(unit.die))

    def line_program(self, unit: Unit) -> memoryview:
        """From the start of the unit's, to the end of the section."""
        offset = unit.die.number(DW_AT_STMT_LIST)
        return memoryview(b"") if offset is None else self._line_programs[offset:]

    def tree(self, unit: Unit) -> Die | None:
        """The root of the unit's functions. None if that is in a split file that is missing."""
        return self._split[1].get(unit.number) if unit.is_skeleton else unit.die

    @cached_property
    def split_files(self) -> dict[str, Path]:
        """Those that were found. A package has the key `.dwp`, and a .dwo file its own name."""
        skeletons = [unit for unit in self.all if unit.is_skeleton]
        found = {".dwp": self._search.package(self.elf)} if skeletons else {}
        for unit in skeletons:
            found[unit.split_name] = self._search.split_file(unit.directory, unit.split_name)
        return {name: path for name, path in found.items() if path}

    @cached_property
    def _line_programs(self) -> memoryview:
        section = self.elf.debug_section("line")
        return self._dwarf.section(self.elf.sections.index(section)) if section else memoryview(b"")

    @cached_property
    def _split(self) -> tuple[Dwarf | None, dict[int, Die]]:
        """libdw takes no paths of split files, but looks beside the file that it was given.

        So it is given a copy, in a folder of links to the files that our own search found.
        """
        if not self.split_files:
            return None, {}
        import tempfile

        with tempfile.TemporaryDirectory(prefix="ptcap-dwarf-") as folder:
            names = [unit.split_name for unit in self.all if unit.is_skeleton]
            climb = max(name.split("/").count("..") for name in names)
            home = Path(folder, *["up"] * min(climb, 64))
            home.mkdir(parents=True, exist_ok=True)
            with (home / "image").open("w+b") as copy:
                copy.writelines(self.elf.blocks())
                copy.flush()
                dwarf = Dwarf(copy.fileno(), self._shared)
            for name, path in self.split_files.items():
                link = Path(os.path.normpath(home / ("image.dwp" if name == ".dwp" else name)))
                if link.is_relative_to(folder):
                    with contextlib.suppress(OSError):
                        link.parent.mkdir(parents=True, exist_ok=True)
                        link.symlink_to(path.absolute())
            trees = {
                unit.number: unit.die.split_unit()
                for unit in _units_of(dwarf)
                if unit.is_skeleton and _is_harmless(home, unit)
            }
        return dwarf, {number: tree for number, tree in trees.items() if tree}


def _is_harmless(home: Path, unit: Unit) -> bool:
    """libdw would open whatever a skeleton names, were it a FIFO or a device."""
    paths = (home / unit.split_name, home / unit.directory / unit.split_name)
    return all(os.path.isfile(path) or not os.path.exists(path) for path in paths)


def _units_of(dwarf: Dwarf) -> list[Unit]:
    return [
        Unit(number, die, kind == DW_UT_SKELETON)
        for number, (kind, die) in enumerate(dwarf.units())
        if kind in (DW_UT_COMPILE, DW_UT_SKELETON)
    ]


def _open(elf: Elf, supplement: Dwarf | None = None) -> Dwarf:
    if elf.expanded_size <= MAX_DWARF:
        with contextlib.suppress(OSError), _descriptor_of(elf) as descriptor:
            return Dwarf(descriptor, supplement)
    return Dwarf(-1)


@contextlib.contextmanager
def _descriptor_of(elf: Elf) -> Iterator[int]:
    opened = os.open(elf.path, os.O_RDONLY | os.O_NONBLOCK) if elf.path else os.memfd_create("elf")
    with open(opened, "rb" if elf.path else "wb") as file:
        if not elf.path:
            file.writelines(elf.blocks())
            file.flush()
        yield opened
