"""The program and its libraries, as gdb is shown them.

gdb has all the libraries of the program's life at once, so a breakpoint can be set in any from
anywhere. Only when one takes the place of another does the list change, and a new *era* begin.
Generated code is one more library, which has a name for each function.
"""

from __future__ import annotations

import os
import re
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ptcap.debugger import marks
from ptcap.debugger.images.symbol_files import Area, symbol_file
from ptcap.decode.image_files import ImageFile, image_of
from ptcap.decode.memory import NEVER
from ptcap.elf import Symbol
from ptcap.elf.file import PT_LOAD, SHF_ALLOC

if TYPE_CHECKING:
    from ptcap.debugger.images.folder import Folder
    from ptcap.debugger.programs import Program
    from ptcap.decode.code_regions import Part, Region
    from ptcap.decode.following import SessionContext
    from ptcap.reader import Mapping

_PT_DYNAMIC, _DT_DEBUG = 2, 21
_AT_PHDR, _AT_PHENT, _AT_PHNUM, _AT_BASE, _AT_ENTRY = 3, 4, 5, 7, 9
_PAIR = struct.Struct("<QQ")
_PROGRAM_HEADER = struct.Struct("<I12xQ8xQQ8x")  # Elf64_Phdr: the type, the address and the sizes
_R_DEBUG = struct.Struct("<QQQ24x")  # r_version, r_map and r_brk
_LINK = struct.Struct("<5Q")  # struct link_map: l_addr, l_name, l_ld, l_next and l_prev
_LOADER = re.compile(r"ld[-.].*")


class Library(NamedTuple):
    """An image, whose addresses were moved by `bias`. The program is one too."""

    file: ImageFile
    bias: int

    def overlaps(self, start: int, end: int, only_code: bool = False) -> bool:
        return any(
            start < self.bias + segment.vaddr + segment.memsz and self.bias + segment.vaddr < end
            for segment in self.file.elf.segments
            if segment.executable or not only_code
        )

    @property
    def extent(self) -> tuple[int, int]:
        ends = [(s.vaddr, s.vaddr + s.memsz) for s in self.file.elf.segments]
        return self.bias + min(ends)[0], self.bias + max(ends)[1]

    def dynamic(self) -> tuple[int, int | None]:
        """The address of its dynamic section, and that of the value of DT_DEBUG there."""
        elf = self.file.elf
        for header in elf.program_headers:
            if header.type == _PT_DYNAMIC:
                data = elf.data[header.offset : header.offset + header.filesz]
                tags = [tag for tag, _ in _PAIR.iter_unpack(data[: len(data) & -_PAIR.size])]
                start = self.bias + header.vaddr
                has_slot = _DT_DEBUG in tags
                return start, start + _PAIR.size * tags.index(_DT_DEBUG) + 8 if has_slot else None
        return 0, None


class Libraries:
    def __init__(self, context: SessionContext, program: Program, folder: Folder) -> None:
        self._context, self._program, self._folder = context, program, folder
        self._path_of = cache(lambda library: folder.add(library.file))
        self._code = lru_cache(2)(self._code_in)
        self.main: Library | None = None
        self.has_generated_code = False
        self.starts: list[int] = [0]  # of each era
        self._eras: list[list[Library]] = [[]]
        self._follow_mappings()
        self.era = len(self.starts) - 1
        self._names: list[Symbol] = []  # of generated code, by address
        self._names_path: Path | None = None

    @property
    def shown(self) -> list[Library]:
        return self._eras[self.era]

    def era_at(self, time: int | None) -> int:
        return bisect_right(self.starts, NEVER if time is None else time) - 1

    def enter(self, era: int) -> None:
        self.era = era
        self._set_names(self._names)

    def name(self, addresses: Iterable[int], time: int | None) -> bool:
        """Give gdb the names that this code had at that time. Says whether it lacked any."""
        needed = set()
        for address in addresses:
            if not self.has_code(address, address + 1):
                region, start = self._context.memory.locate(self._program.pid, time, address)
                part = region.names.part_at(region.offset + address - start)
                symbol = _symbol(part, region, start) if part else Symbol("", address, 1)
                index = bisect_right(self._names, address, key=lambda known: known.address)
                known = self._names[index - 1] if index else None
                if known != symbol and (part or (known and address < known.address + known.size)):
                    needed.add(symbol)
        if needed:
            self._set_names([*sorted(needed), *self._names, *self._generated()])
        return bool(needed)

    def name_all(self) -> None:
        """Give gdb the names of the generated code that is known to have run."""
        self._set_names([*self._names, *self._generated()])

    @cached_property
    def program_path(self) -> Path:
        if self.main:
            return self._path_of(self.main)
        return self._folder.write("no-program", symbol_file([], []))

    def auxv(self) -> bytes:
        """A static program has no DT_DEBUG, so gdb is led to one by program headers of ours."""
        entries = {_AT_ENTRY: self.main.bias + self.main.file.elf.entry} if self.main else {}
        entries |= {_AT_BASE: self._loader.bias} if self._loader else {}
        if not self.debug_slot:
            entries |= {_AT_PHDR: marks.LINK_MAP, _AT_PHENT: _PROGRAM_HEADER.size, _AT_PHNUM: 1}
        return b"".join(_PAIR.pack(*entry) for entry in (*entries.items(), (0, 0)))

    @cached_property
    def debug_slot(self) -> int | None:
        return self.main.dynamic()[1] if self.main else None

    R_DEBUG = marks.LINK_MAP + _PROGRAM_HEADER.size + _PAIR.size

    @cached_property
    def link_map(self) -> bytes:
        """The loader's list, from marks.LINK_MAP on. A gdb without XML can take no other."""
        links = [(self.main.bias if self.main else 0, b"", 0), (0, bytes(self._marks_path), 0)]
        for library in self.shown:
            if library != self.main:
                links.append((library.bias, bytes(self._path_of(library)), library.dynamic()[0]))
        links += [(0, bytes(self._names_path), 0)] if self._names_path else []
        first = self.R_DEBUG + _R_DEBUG.size
        places = [*range(first, first + _LINK.size * len(links), _LINK.size), 0]
        data = _PROGRAM_HEADER.pack(_PT_DYNAMIC, self.R_DEBUG - _PAIR.size, *[_PAIR.size] * 2)
        data += _PAIR.pack(_DT_DEBUG, self.R_DEBUG) + _R_DEBUG.pack(1, first, self._loader_mark())
        names = b""
        for number, (bias, name, dynamic) in enumerate(links):
            name_at = first + _LINK.size * len(links) + len(names)
            data += _LINK.pack(
                bias % NEVER, name_at, dynamic, places[number + 1], places[number - 1]
            )
            names += name + b"\0"
        return data + names + bytes(8)

    def linked_at(self, link: int) -> Library | None:
        """By the address of its entry in `link_map`."""
        linked = [self.main, None, *(library for library in self.shown if library != self.main)]
        number = (link - self.R_DEBUG - _R_DEBUG.size) // _LINK.size
        return linked[number] if 0 <= number < len(linked) else None

    @cached_property
    def _marks_path(self) -> Path:
        area = Area(".text", marks.CODE, len(marks.CODE_BYTES))
        name = Symbol("[callers not recorded]", marks.UNKNOWN_CALLERS, 0x10)
        return self._folder.write("ptcap", symbol_file([area], [name]))

    @cached_property
    def _loader(self) -> Library | None:
        others = (library for library in self._eras[0] if library != self.main)
        return next((other for other in others if _LOADER.fullmatch(other.file.image.name)), None)

    def _loader_mark(self) -> int:
        """gdb puts a breakpoint there, which must never be hit, and steps through that image."""
        sections = self._loader.file.elf.sections if self._loader else []
        data = next((s.addr for s in sections if s.flags == SHF_ALLOC and s.size), None)
        return self._loader.bias + data if self._loader and data else marks.CODE

    def _follow_mappings(self) -> None:
        process = self._context.memory.process(self._program.pid)
        for time, mapping in process.changes:
            if not mapping or not mapping.executable:
                continue
            if bisect_right(process.execs, time) != self._program.number:
                continue
            library, shown = self._library_of(mapping), self._eras[-1]
            self.has_generated_code |= not library
            if library in shown:
                continue
            if library and not self.main and (library.file.elf.is_program or library.dynamic()[1]):
                self.main = library
            gone = [o for o in shown if o != self.main and self._replaces(mapping, library, o)]
            if gone:
                self.starts.append(time)
                self._eras.append([other for other in shown if other not in gone])
            self._eras[-1] += [library] if library else []

    def _replaces(self, mapping: Mapping, library: Library | None, other: Library) -> bool:
        if library:
            return other.overlaps(*library.extent)
        if not other.overlaps(mapping.addr, mapping.end, only_code=True):
            return False
        region, _ = self._context.memory.locate(self._program.pid, mapping.time, mapping.addr)
        return region.names.image != other.file.image  # or it is only patched

    def _library_of(self, mapping: Mapping) -> Library | None:
        """None also for a part of an image that was mapped on its own."""
        image, is_elf = image_of(self._context.session, mapping)
        file = self._context.file(image) if is_elf else None
        if not file or not file.elf.wide:
            return None
        for segment in file.elf.program_headers:
            distance = segment.offset - mapping.image_offset
            if segment.type == PT_LOAD and segment.executable and 0 <= distance < mapping.len:
                return Library(file, mapping.addr + distance - segment.vaddr)
        return None

    def has_code(self, start: int, end: int) -> bool:
        ranges = self._code(self.era)
        index = bisect_left(ranges, (end,))
        return bool(index) and start < ranges[index - 1][1]

    def _code_in(self, era: int) -> list[tuple[int, int]]:
        ranges = (
            (bias + segment.vaddr, bias + segment.vaddr + segment.memsz)
            for file, bias in self._eras[era]
            for segment in file.elf.segments
            if segment.executable
        )
        return sorted([*ranges, (marks.OWN, marks.OWN_END)])

    def _generated(self) -> Iterator[Symbol]:
        """The newest first."""
        for region, start in reversed([*self._context.memory.generated(*self._program)]):
            symbols = (_symbol(part, region, start) for part in region.names.parts())
            yield from (s for s in symbols if -s.size < s.address - start < region.size)

    def _set_names(self, wanted: list[Symbol]) -> None:
        """Of those that overlap, the first is kept. One with no name only takes others away."""
        kept: list[Symbol] = []
        for symbol in dict.fromkeys(wanted):
            end = symbol.address + symbol.size
            index = bisect_left(kept, end, key=lambda other: other.address)
            is_free = not index or kept[index - 1].address + kept[index - 1].size <= symbol.address
            if is_free and not self.has_code(symbol.address, end):
                kept.insert(index, symbol)
        kept = [symbol for symbol in kept if symbol.name]
        vars(self).pop("link_map", None)
        if kept != self._names:
            if self._names_path:
                os.truncate(self._names_path, 0)  # gdb has read it, and knows it by its name
            data = symbol_file([*self._areas(kept)], kept)
            self._names, self._names_path = kept, self._folder.write("generated-code", data)

    def _areas(self, symbols: list[Symbol]) -> Iterator[Area]:
        start = end = 0
        for symbol in symbols:
            if end and (symbol.address - end > 1 << 20 or self.has_code(start, symbol.address)):
                yield Area(".text", start, end - start)
                end = 0
            start, end = start if end else symbol.address, symbol.address + symbol.size
        if end:
            yield Area(".text", start, end - start)


def _symbol(part: Part, region: Region, start: int) -> Symbol:
    return Symbol(part.function.name, start + part.offset - region.offset, part.size)
