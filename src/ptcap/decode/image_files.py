"""The ELF files that a session saved."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ptcap.decode.model import Image
from ptcap.elf import Elf, SymbolTable
from ptcap.elf.debug_files import DebugSearch, Folders
from ptcap.errors import FormatError
from ptcap.reader.files import checksum_of, open_regular
from ptcap.reader.model import KERNEL_PID
from ptcap.reader.session import layout
from ptcap.reader.session.identity import identity_of

if TYPE_CHECKING:
    from ptcap.elf.inlined_calls import InlinedCall, InlinedCalls
    from ptcap.elf.libdw import Die
    from ptcap.elf.source_lines import LineRange, LineTable, SourceLine
    from ptcap.elf.units import Units
    from ptcap.reader import Mapping, Session


class ImageFile:
    """A session's copy of an image. Addresses here are as it was linked, not as it was mapped.

    `path`, `address_of`, `line_at`, `lines` and `inlined_at` are public. The rest is for ptcap's
    own use, and may change.
    """

    def __init__(self, image: Image, path: Path, search: DebugSearch | None = None) -> None:
        self.image = image
        self.path = path
        self.elf = open_elf(path)
        self.search = search or DebugSearch(image.filename)

    @cached_property
    def symbols(self) -> SymbolTable:
        return SymbolTable.of_elf(self.elf, search=self.search)

    def address_of(self, offset: int) -> int | None:
        """The address of a file offset, or None if no segment loads it."""
        return self.elf.address_of(offset)

    def line_at(self, address: int) -> SourceLine | None:
        return self._lines.at(address) if self._lines else None

    def lines(self) -> Iterator[LineRange]:
        """The whole line table, from the image or from its separate debug file."""
        return self._lines.ranges() if self._lines else iter(())

    def inlined_at(self, address: int) -> tuple[tuple[InlinedCall, ...], int]:
        """The calls inlined at an address, outermost first, and the address up to which they hold.

        The innermost one stands at `line_at(address)`, and each other at the next one's call site.
        """
        return self._inlined.at(address) if self._inlined else ((), 1 << 64)

    def describes(self, address: int) -> bool:
        return self.function_die(address) is not None

    def function_die(self, address: int) -> Die | None:
        return self._inlined.function_at(address) if self._inlined else None

    def declaration_of(self, call: InlinedCall) -> tuple[str, SourceLine | None]:
        assert self._inlined
        return self._inlined.declaration_of(call)

    def stretches(self) -> Iterator[tuple[list[LineRange], bool]]:
        """`lines` by stretch of code, each with whether the compiler optimised it."""
        for rows, unit in self._lines.sequences() if self._lines else ():
            yield rows, unit.is_optimised

    @cached_property
    def units(self) -> Units | None:
        if not (elf := self.search.line_file(self.elf)):
            return None
        from ptcap.elf.units import Units

        return Units(elf, self.search)

    @cached_property
    def _lines(self) -> LineTable | None:
        from ptcap.elf.source_lines import LineTable

        return LineTable(self.units) if self.units else None

    @cached_property
    def _inlined(self) -> InlinedCalls | None:
        from ptcap.elf.inlined_calls import InlinedCalls

        return InlinedCalls(self.units) if self.units else None


def open_image(session: Session, image: Image) -> ImageFile | None:
    """The file of `image`. None if the session lacks it, or if it is not ELF."""
    mappings = {mapping.image: mapping for mapping in session.mappings if mapping.image}
    for path, mapping in mappings.items():
        if path and image_of(session, mapping) == (image, True):
            return saved_image(session, image, path)
    return None


def saved_image(
    session: Session, image: Image, path: Path, folders: Folders | None = None
) -> ImageFile:
    """The image at `path`, with the debug files that the session keeps for it."""
    return ImageFile(
        image, path, DebugSearch(image.filename, saved_debug_files(session, path), folders)
    )


def saved_debug_files(session: Session, path: Path) -> list[Path]:
    prefix = layout.debug_prefix(_name_of(session, path))
    names = [name for name in session.checksums.names if name.startswith(prefix)]
    saved = (session.file(name) for name in names if not session.checksums.damage_to(name))
    return list(filter(None, saved))


def image_of(session: Session, mapping: Mapping) -> tuple[Image, bool]:
    """The image that a mapping shows, and whether the session has it as an ELF file."""
    path = mapping.image
    if not path or mapping.pid == KERNEL_PID or mapping.filename.startswith("//"):
        return Image(mapping.filename, mapping.build_id), False
    if is_altered(session, path):
        return Image(mapping.filename, mapping.build_id), False
    try:
        open_elf(path)
    except FormatError:
        return Image(mapping.filename, mapping.build_id), False
    checksum = session.checksums.of(_name_of(session, path)) or checksum_of(path)
    return Image(mapping.filename, mapping.build_id, identity_of(mapping.build_id, checksum)), True


def open_elf(path: Path) -> Elf:
    try:
        return Elf.open(path)
    except OSError as error:
        raise layout.unreadable(path, error) from None


def read_saved(path: Path | None, offset: int, size: int) -> bytes:
    """As much as there is of part of a session's file."""
    if not path:
        return b""
    try:
        with open_regular(path) as file:
            size = min(size, os.fstat(file.fileno()).st_size - offset)
            return os.pread(file.fileno(), size, offset) if size > 0 else b""
    except OSError as error:
        raise layout.unreadable(path, error) from None


def is_altered(session: Session, path: Path) -> bool:
    """Whether an image is no longer what was saved. Decoding with it would give a wrong flow."""
    return bool(session.checksums.damage_to(_name_of(session, path)))


def _name_of(session: Session, path: Path) -> str:
    return str(path).removeprefix(f"{session.path}/")
