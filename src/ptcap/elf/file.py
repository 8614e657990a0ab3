"""The tables of an ELF file. Every recording imports this, so it imports next to nothing."""

from __future__ import annotations

import os
import stat
import struct
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ptcap.errors import FormatError

ET_EXEC, ET_DYN, ET_CORE = 2, 3, 4
PT_LOAD, PT_INTERP, PT_NOTE, PT_GNU_EH_FRAME = 1, 3, 4, 0x6474E550
PF_X, PF_W, PF_R = 1, 2, 4
SHT_PROGBITS, SHT_SYMTAB, SHT_STRTAB, SHT_RELA = 1, 2, 3, 4
SHT_NOTE, SHT_NOBITS, SHT_REL, SHT_DYNSYM = 7, 8, 9, 11
SHF_WRITE, SHF_ALLOC, SHF_EXECINSTR, SHF_COMPRESSED = 1, 2, 4, 0x800
STT_NOTYPE, STT_FUNC, STT_GNU_IFUNC = 0, 2, 10
STB_LOCAL = 0
R_GLOB_DAT, R_JUMP_SLOT, R_RELATIVE, R_IRELATIVE = 6, 7, 8, 37
NT_GNU_BUILD_ID = 3

BLOCK = 1 << 20
MAX_NOTES = 1 << 16  # bytes, in one area
MAX_NOTE_AREAS = 32
_NOTE = struct.Struct("<III")  # namesz, descsz, type


class Bytes(Protocol):
    """A file's contents."""

    def __len__(self) -> int: ...
    def __getitem__(self, part: slice, /) -> bytes: ...


class _Unmapped:
    """An open file, read on demand: /proc/kcore cannot be mapped, and a mapped file may shrink."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._size = os.fstat(descriptor).st_size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice, /) -> bytes:
        start, end, _ = part.indices(self._size)
        return os.pread(self._descriptor, end - start, start) if start < end else b""


class Symbol(NamedTuple):
    """A function. `address` is as the file was linked, and `name` as the file spells it."""

    name: str
    address: int
    size: int  # 0 where the file does not say
    local: bool = False
    indirect: bool = False  # an ifunc, whose code only picks the real function


class ProgramHeader(NamedTuple):
    """Elf64_Phdr."""

    type: int
    flags: int
    offset: int
    vaddr: int
    filesz: int
    memsz: int

    @property
    def executable(self) -> bool:
        return bool(self.flags & PF_X)


class Section(NamedTuple):
    """Elf64_Shdr."""

    name: str
    type: int
    flags: int
    addr: int
    offset: int
    size: int
    link: int
    entsize: int


class Elf:
    """A little-endian ELF file, of either word size. Damaged tables read as empty or short."""

    def __init__(self, data: Bytes, name: str = "the image") -> None:
        start = data[:64]
        if len(start) < 64 or start[:6] not in (b"\x7fELF\x01\x01", b"\x7fELF\x02\x01"):
            raise FormatError(f"{name} is not a little-endian ELF file", offset=0)
        self.data = data
        self.path: Path | None = None  # of one that `open` gave
        self.wide = start[4] == 2
        header = struct.unpack_from("<QQQ6x5H" if self.wide else "<III6x5H", start, 24)
        self.entry: int = header[0]
        self._phoff, self._shoff, _, self._phnum, _, self._shnum, self._shstrndx = header[1:]

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Elf:
        """Map the file at `path`. Raises OSError, or FormatError if it is not ELF."""
        import mmap

        data: Bytes = b""
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and status.st_size:  # opening a device has effects
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            try:
                data = mmap.mmap(descriptor, 0, prot=mmap.PROT_READ)
            finally:
                os.close(descriptor)
        elf = cls(data, os.fspath(path))
        elf.path = Path(path)
        return elf

    def blocks(self) -> Iterator[bytes]:
        """The whole file, in pieces."""
        return (self.data[at : at + BLOCK] for at in range(0, len(self.data), BLOCK))

    @cached_property
    def program_headers(self) -> list[ProgramHeader]:
        if self.wide:
            rows = self._rows("<IIQQ8xQQ8x", self._phoff, self._phnum * 56)
            return [ProgramHeader(*row) for row in rows]
        rows = self._rows("<III4xIII4x", self._phoff, self._phnum * 32)
        return [ProgramHeader(row[0], row[5], *row[1:5]) for row in rows]

    @property
    def is_program(self) -> bool:
        """False for a library, whose `entry` may be any code, and for a static PIE."""
        is_fixed = int.from_bytes(self.data[16:18], "little") == ET_EXEC
        return is_fixed or any(header.type == PT_INTERP for header in self.program_headers)

    @cached_property
    def segments(self) -> list[ProgramHeader]:
        """The loadable segments, code first, since neighbours can share a page of the file."""
        loads = [header for header in self.program_headers if header.type == PT_LOAD]
        return sorted(loads, key=lambda segment: not segment.executable)

    @cached_property
    def _section_rows(self) -> list[tuple[int, ...]]:
        layout = "<IIQQQQI12xQ" if self.wide else "<IIIIIII8xI"
        return list(self._rows(layout, self._shoff, self._shnum * struct.calcsize(layout)))

    @cached_property
    def sections(self) -> list[Section]:
        names = self._section_names
        return [Section(string_at(names, row[0]), *row[1:]) for row in self._section_rows]

    @cached_property
    def _section_names(self) -> bytes:
        if self._shstrndx >= len(self._section_rows):
            return b""
        offset, size = self._section_rows[self._shstrndx][4:6]
        return self.data[offset : offset + size]

    def section(self, name: str) -> Section | None:
        if name.isascii() and name.encode() not in self._section_names:
            return None
        return next((section for section in self.sections if section.name == name), None)

    def debug_section(self, name: str) -> Section | None:
        """`.debug_NAME`, or its compressed form of old, if it has any contents."""
        section = self.section(f".debug_{name}") or self.section(f".zdebug_{name}")
        return section if section and section.size and section.type != SHT_NOBITS else None

    @property
    def expanded_size(self) -> int:
        """What the compressed sections say that they hold."""
        size = slice(8, 16) if self.wide else slice(4, 8)  # ch_size
        starts = (s.offset for s in self.sections if s.flags & SHF_COMPRESSED)
        return sum(int.from_bytes(self.data[at : at + 16][size], "little") for at in starts)

    def contents(self, section: Section) -> bytes:
        if section.type == SHT_NOBITS:
            return b""
        return self.data[section.offset : section.offset + section.size]

    def address_of(self, offset: int) -> int | None:
        """The link-time address of a file offset, or None if no segment loads it."""
        return address_of(self.segments, offset)

    def offset_of(self, address: int) -> int | None:
        """The file offset of a link-time address, or None if the file does not hold it."""
        return offset_of(self.segments, address)

    @cached_property
    def build_id(self) -> str | None:
        """In hex. None for a file that has none."""
        loaded = [(h.offset, h.filesz) for h in self.program_headers if h.type == PT_NOTE]
        return self._build_id_in(loaded) or self._build_id_in(
            [(row[4], row[5]) for row in self._section_rows if row[1] == SHT_NOTE]
        )

    def _build_id_in(self, areas: list[tuple[int, int]]) -> str | None:
        for offset, length in areas[:MAX_NOTE_AREAS]:
            for owner, kind, body in notes_in(self.data[offset : offset + min(length, MAX_NOTES)]):
                if kind == NT_GNU_BUILD_ID and owner == b"GNU\0":
                    return body.hex() or None
        return None

    def functions(self) -> list[Symbol]:
        """The functions and code labels that symtab and dynsym define."""
        code = {n for n, section in enumerate(self.sections) if section.flags & SHF_EXECINSTR}
        found = []
        for table in self.sections:
            if table.type in (SHT_SYMTAB, SHT_DYNSYM):
                names = self._strings(table)
                found += [
                    Symbol(
                        string_at(names, name),
                        value,
                        size,
                        info >> 4 == STB_LOCAL,
                        kind == STT_GNU_IFUNC,
                    )
                    for name, info, home, value, size in self._symbols(table)
                    if home in code
                    and name
                    and (kind := info & 15) in (STT_FUNC, STT_GNU_IFUNC, STT_NOTYPE)
                ]
        return found

    def symbol_names(self) -> bytes:
        """The string tables of symtab and dynsym."""
        tables = (table for table in self.sections if table.type in (SHT_SYMTAB, SHT_DYNSYM))
        return b"".join(map(self._strings, tables))

    def imports(self) -> dict[int, str | int]:
        """What fills each slot of the GOT: a symbol's name, or the address of an ifunc."""
        slots: dict[int, str | int] = {}
        for table in self.sections:
            if table.type not in (SHT_RELA, SHT_REL) or table.link >= len(self.sections):
                continue
            symbols = self.sections[table.link]
            names, step = self._strings(symbols), 24 if self.wide else 16
            word, shift = ("Q", 32) if self.wide else ("I", 8)
            layout = "<" + word * (3 if table.type == SHT_RELA else 2)
            rows = self._rows(layout, table.offset, table.size)
            for row in [row for row in rows if row[1] != R_RELATIVE]:
                kind, at = row[1] & 0xFF, (row[1] >> shift) * step
                if kind in (R_GLOB_DAT, R_JUMP_SLOT) and at < symbols.size:
                    name = self.data[symbols.offset + at : symbols.offset + at + 4]
                    slots[row[0]] = string_at(names, int.from_bytes(name, "little"))
                elif kind == R_IRELATIVE and len(row) == 3:
                    slots[row[0]] = row[2]
        return slots

    def pointer_at(self, address: int) -> int:
        """The link-time value of a pointer. A linker may leave it to a relocation."""
        offset, size = self.offset_of(address), 8 if self.wide else 4
        value = 0 if offset is None else int.from_bytes(self.data[offset : offset + size], "little")
        tables = (table for table in self.sections if table.type == SHT_RELA and self.wide)
        rows = (row for table in tables for row in self._rows("<QQQ", table.offset, table.size))
        return value or next((int(row[2]) for row in rows if row[0] == address), 0)

    def _symbols(self, table: Section) -> Iterator[tuple[int, ...]]:
        """st_name, st_info, st_shndx, st_value and st_size of each symbol."""
        if self.wide:
            return self._rows("<IBxHQQ", table.offset, table.size)
        rows = self._rows("<IIIBxH", table.offset, table.size)
        return ((name, info, home, value, size) for name, value, size, info, home in rows)

    def _strings(self, table: Section) -> bytes:
        return self.contents(self.sections[table.link]) if table.link < len(self.sections) else b""

    def _rows(self, layout: str, offset: int, size: int) -> Iterator[tuple[Any, ...]]:
        table = self.data[offset : offset + size]
        return struct.iter_unpack(
            layout, table[: len(table) - len(table) % struct.calcsize(layout)]
        )


def elf_in(file: int | bytes) -> Elf | None:
    """The ELF file in these bytes, or at a descriptor that stays open. None if it is not ELF."""
    try:
        return Elf(_Unmapped(file) if isinstance(file, int) else file)
    except FormatError:
        return None


def build_id_of(file: int | bytes) -> str | None:
    """None for a file that has none, or is not ELF."""
    elf = elf_in(file)
    return elf.build_id if elf else None


def loaded_segments(file: int | bytes) -> list[ProgramHeader]:
    """In the file's order. Empty for a file that is not ELF."""
    elf = elf_in(file)
    return [header for header in elf.program_headers if header.type == PT_LOAD] if elf else []


def same_build(first: str | None, second: str | None) -> bool:
    """Compare build-ids as perf keeps them: cut or padded to 20 bytes."""
    return bool(first and second and first[:40].ljust(40, "0") == second[:40].ljust(40, "0"))


def address_of(segments: list[ProgramHeader], offset: int) -> int | None:
    for segment in segments:
        if 0 <= offset - segment.offset < segment.filesz:
            return offset - segment.offset + segment.vaddr
    return None


def offset_of(segments: list[ProgramHeader], address: int) -> int | None:
    for segment in segments:
        if 0 <= address - segment.vaddr < segment.filesz:
            return address - segment.vaddr + segment.offset
    return None


def notes_in(area: bytes) -> Iterator[tuple[bytes, int, bytes]]:
    """The padded owner, the type and the contents of each note."""
    at = 0
    while at + _NOTE.size <= len(area):
        name_size, size, kind = _NOTE.unpack_from(area, at)
        name_at = at + _NOTE.size
        start = name_at + (name_size + 3 & ~3)
        yield area[name_at:start], kind, area[start : start + size]
        at = start + (size + 3 & ~3)


def string_at(table: bytes, offset: int) -> str:
    return table[offset : table.find(0, offset)].decode(errors="surrogateescape")
