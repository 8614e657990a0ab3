"""The files that a user or a bundle names as the code of a trace, and what each maps."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ptcap.elf.file import (
    ET_CORE,
    ET_EXEC,
    PF_R,
    PF_X,
    PT_LOAD,
    Elf,
    ProgramHeader,
    elf_in,
    loaded_segments,
)
from ptcap.errors import UsageError
from ptcap.reader.files import open_regular, view_of
from ptcap.reader.model import Mapping

if TYPE_CHECKING:
    from ptcap.intake import ImageSpec

PAGE = 4096
_READ_EXEC, _PRIVATE = 5, 2


class Code(NamedTuple):
    """`address` is that of its lowest segment, or None while that is not known."""

    path: Path
    name: str  # as the traced process knew it
    segments: list[ProgramHeader]
    is_elf: bool
    address: int | None

    @property
    def lowest(self) -> int:
        return min(segment.vaddr for segment in self.segments)

    @property
    def mappings(self) -> list[Mapping]:
        """Of no process yet."""
        bias = (self.address or 0) - self.lowest
        places = ((s.vaddr + bias, s.filesz, s.offset) for s in self.segments if s.executable)
        return [
            Mapping(0, 0, start, size, at, _READ_EXEC, _PRIVATE, self.name, None, 0, self.path, at)
            for start, size, at in places
            if size and start + size <= 1 << 64
        ]

    def elf(self) -> Elf:
        return Elf.open(self.path)


def given(spec: ImageSpec) -> Code:
    """One --image: an ELF file, a page dump with its addresses beside it, or plain code."""
    name, address = spec if isinstance(spec, tuple) else _split(os.fspath(spec))
    path = Path(name).absolute()
    memory = f"//{path.name}"  # as perf names code that is in no file
    if address is not None and not 0 <= address < 1 << 64:
        raise UsageError(f"{address:#x} is not an address", remedy="give one of 64 bits")
    try:
        with open_regular(path) as file:
            elf, size = elf_in(file.fileno()), os.fstat(file.fileno()).st_size
            is_dump = path.suffix == ".dump" and path.with_suffix(".addr").exists()
            if is_dump and address is None:  # its first page may well be an ELF header
                pages = _pages(path.with_suffix(".addr"), size)
                code = Code(path, memory, pages, False, min((p.vaddr for p in pages), default=0))
            elif elf:
                code = Code(path, str(path), loaded_segments(file.fileno()), True, address)
                if address is None and code.segments and elf.data[16:17][0] in (ET_EXEC, ET_CORE):
                    code = code._replace(address=code.lowest)
            else:
                code = Code(path, memory, [_segment(0, 0, size)], False, address)
    except OSError as error:
        raise UsageError(
            f"cannot read the image {error.filename or name}: {error.strerror}",
            remedy="name a program or a library, with the address that it was loaded at",
        ) from None
    if not any(segment.executable and segment.filesz for segment in code.segments):
        raise UsageError(
            f"the image {name} holds no code that could be loaded",
            remedy="name the program itself, not an object file or its debug file",
        )
    return code


def _split(spec: str) -> tuple[str, int | None]:
    name, colon, text = spec.rpartition(":")
    if not colon or os.path.lexists(spec):
        return spec, None
    if not re.fullmatch(r"(0x)?[0-9a-f]{1,20}", text, re.IGNORECASE):
        raise UsageError(f"{text!r}, in {spec}, is not an address", remedy="write it like 0x400000")
    # /proc/PID/maps leaves out the 0x. Images are loaded at whole pages, which tells.
    is_decimal = text.isdigit() and (not int(text) % PAGE or int(text, 16) % PAGE)
    return name, int(text, 10 if is_decimal else 16)


def _pages(addresses: Path, size: int) -> list[ProgramHeader]:
    """As libxdc reads them: low bits mark a page that is absent, and the first of two counts."""
    with open_regular(addresses) as file:
        table = view_of(file.fileno())
    if len(table) % 8 or len(table) // 8 * PAGE > size:
        raise UsageError(
            f"{addresses} has {len(table):,} bytes, which does not fit a dump of {size:,}",
            remedy=f"it needs 8 bytes for each {PAGE:,} of the dump; copy both again",
        )
    offsets: dict[int, int] = {}
    for index, address in enumerate(table.cast("Q")):
        if not address % PAGE:
            offsets.setdefault(address, index * PAGE)
    found: list[ProgramHeader] = []
    for address, offset in sorted(offsets.items()):
        if found and address - found[-1].vaddr == offset - found[-1].offset == found[-1].filesz:
            found[-1] = _segment(found[-1].offset, found[-1].vaddr, found[-1].filesz + PAGE)
        else:
            found.append(_segment(offset, address, PAGE))
    return found


def _segment(offset: int, address: int, size: int) -> ProgramHeader:
    return ProgramHeader(PT_LOAD, PF_R | PF_X, offset, address, size, size)
