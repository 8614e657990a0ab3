"""The files that gdb opens: links under harmless names, in a folder that ends with gdb."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from ptcap.debugger.images.symbol_files import Area, symbol_file
from ptcap.elf.debug_files import has_lines, has_symbols, supplement_link
from ptcap.elf.file import SHF_ALLOC

if TYPE_CHECKING:
    from ptcap.decode.image_files import ImageFile
    from ptcap.elf import Elf

DEBUG = "debug"  # which the extension puts first in gdb's debug-file-directory

# At these probes gdb would want registers: to list libraries, or to follow a throw or a longjmp.
_PROBES = re.compile(rb"rtld\0|libgcc\0(?=unwind\0)|libc\0(?=longjmp\0)")


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def write(self, name: str, data: bytes) -> Path:
        path = self._free(name)
        path.write_bytes(data)
        return path

    def add(self, file: ImageFile) -> Path:
        """An image, with what ptcap finds of its debugging information."""
        path, notes = self._free(file.image.name), file.elf.section(".note.stapsdt")
        if notes and _PROBES.search(probes := file.elf.contents(notes)):
            shutil.copyfile(file.path, path)
            with path.open("r+b") as copy:
                copy.seek(notes.offset)
                copy.write(_PROBES.sub(lambda provider: provider[0].upper(), probes))
        else:
            path.symlink_to(file.path)
        lines = file.search.line_file(file.elf)
        debug = lines or file.search.symbol_file(file.elf)
        if debug and debug.path and debug is not file.elf:
            self._link_debug_file(file.elf, path, debug.path)
        elif not (lines or has_symbols(file.elf)):
            self._write_names(file)
        if lines:
            self._link_other_parts(file, path, lines)
        return path

    def _link_debug_file(self, elf: Elf, path: Path, debug: Path) -> None:
        if elf.build_id:
            self._link(_by_id(elf.build_id), debug)
        elif section := elf.section(".gnu_debuglink"):
            name = os.fsdecode(elf.contents(section).partition(b"\0")[0])
            for home in (path.parent, path.resolve().parent):
                self._link(f".{home}/{name}", debug)

    def _link_other_parts(self, file: ImageFile, path: Path, lines: Elf) -> None:
        """Those of dwz and of split DWARF."""
        if (other := file.search.supplement(lines)) and other.path:
            self._link(_by_id(supplement_link(lines)[1]), other.path)
        if has_lines(lines) and lines.debug_section("addr") and file.units:
            for name, part in file.units.split_files.items():
                names = {path.name, path.resolve().name} if name == ".dwp" else {""}
                for stem in names:
                    self._link(stem + name, part)

    def _write_names(self, file: ImageFile) -> None:
        """gdb cannot step back over a call, or finish one backwards, unless it has a name."""
        elf = file.elf
        if not elf.build_id or os.environ.get("DEBUGINFOD_URLS"):  # which this would stand in for
            return
        areas = [
            Area(section.name, section.addr, section.size, section.flags)
            for section in elf.sections
            if section.flags & SHF_ALLOC
        ]
        symbols = [
            symbol._replace(name=symbol.name or f"{file.image.name}+{symbol.address:#x}")
            for symbol in file.symbols.symbols
            if not symbol.name.endswith("@plt")
        ]
        names = self.write(f"{file.image.name}.names", symbol_file(areas, symbols, elf))
        self._link(_by_id(elf.build_id), names)

    def _link(self, name: str, target: Path) -> None:
        link = Path(os.path.normpath(self._path / DEBUG / name))
        if link.is_relative_to(self._path / DEBUG):
            with contextlib.suppress(OSError):  # it is there already, or its name is too long
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(target.absolute())

    def _free(self, name: str) -> Path:
        stem = re.sub(r"[^\w.+-]", "_", name, flags=re.ASCII)[:100]
        path, number = self._path / stem, 1
        while os.path.lexists(path) or path.name == DEBUG:
            path = self._path / f"{stem}.{(number := number + 1)}"
        return path


def _by_id(build_id: str) -> str:
    return f".build-id/{build_id[:2]}/{build_id[2:]}.debug"
