"""A process's code as lldb's modules, each an ELF file with one load address."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from ptcap.elf.file import (
    ET_EXEC,
    PF_R,
    PF_X,
    PT_LOAD,
    SHF_ALLOC,
    SHF_EXECINSTR,
    SHT_PROGBITS,
    SHT_STRTAB,
    ProgramHeader,
    loaded_segments,
)
from ptcap.elf.headers import HEADER, SECTION, SEGMENT, file_header
from ptcap.export.raw.trace_and_code import code_of, copy_file
from ptcap.reader.files import open_regular
from ptcap.reader.model import Mapping, is_generated
from ptcap.reader.session import layout
from ptcap.reader.session.staging import plain_name
from ptcap.text import printable

FOLDER = "modules"
MAX_SEGMENTS = 60_000  # ELF counts them in 16 bits

_NAMES = b"\0.text\0.shstrtab\0"
_CODE = SHF_ALLOC | SHF_EXECINSTR


class _Loaded(NamedTuple):
    """An ELF file whose addresses were moved by `bias`."""

    image: Path
    bias: int


class Modules:
    """Writes the files, each shared image once."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._segments: dict[Path, list[ProgramHeader]] = {}
        self._copies: dict[tuple[Path, int], str] = {}
        self._count = 0

    @property
    def copies(self) -> dict[Path, str]:
        """Where the bundle has each image unchanged."""
        return {image: file for (image, _), file in self._copies.items()}

    def describe(self, pid: int, mappings: list[Mapping]) -> list[dict[str, object]]:
        """The `modules` of a process whose code is `mappings`."""
        loaded: dict[_Loaded, Mapping] = {}
        loose = []
        for mapping in mappings:
            if module := self._module_of(mapping):
                loaded.setdefault(module, mapping)
            else:
                loose.append(mapping)
        entries: list[dict[str, object]] = []
        loads: dict[Path, int] = {}
        for module, mapping in loaded.items():
            loads[module.image] = loads.get(module.image, 0) + 1
            file, loose = self._file_for(module, mapping, loads[module.image], loose)
            # lldb takes modules of one path for one module, so a second load gets another path.
            path = printable(mapping.filename) if loads[module.image] == 1 else file
            base = self._segments[module.image][0].vaddr + module.bias
            entries.append({"systemPath": path, "file": file, "loadAddress": hex(base)})
        for start in range(0, len(loose), MAX_SEGMENTS):
            file = self._new_name(f"generated-{pid}")
            _write_elf(self._directory / file, loose[start : start + MAX_SEGMENTS])
            entries.append(
                {"systemPath": file, "file": file, "loadAddress": hex(loose[start].addr)}
            )
        return entries

    def _module_of(self, mapping: Mapping) -> _Loaded | None:
        """The load of an ELF file that this mapping is part of."""
        image = mapping.image
        if not image or (is_generated(mapping.filename) and not mapping.build_id):
            return None
        if image not in self._segments:
            layout.require_file(image)
            with open_regular(image) as file:
                self._segments[image] = loaded_segments(file.fileno())
        start, end = mapping.image_offset, mapping.image_offset + mapping.len
        shared = [
            s for s in self._segments[image] if s.offset < end and start < s.offset + s.filesz
        ]
        if not shared:
            return None
        segment = next((s for s in shared if s.executable), shared[0])
        return _Loaded(image, mapping.addr - start - (segment.vaddr - segment.offset))

    def _file_for(
        self, module: _Loaded, mapping: Mapping, load: int, loose: list[Mapping]
    ) -> tuple[str, list[Mapping]]:
        """A copy with the code that was modified in place, and the rest of `loose`."""
        patches = {}
        for segment in self._segments[module.image]:
            start = segment.vaddr + module.bias
            for patch in loose if segment.executable else ():
                if start < patch.end and patch.addr < start + segment.filesz:
                    patches[patch] = segment.offset + patch.addr - start
        file = None if patches else self._copies.get((module.image, load))
        if not file:
            file = self._new_name(mapping.filename)
            copy_file(module.image, self._directory / file)
            if not patches:
                self._copies[module.image, load] = file
        with (self._directory / file).open("r+b") as copy:
            for patch, offset in patches.items():
                copy.seek(max(offset, 0))
                copy.writelines(code_of(patch))
        return file, [mapping for mapping in loose if mapping not in patches]

    def _new_name(self, filename: str) -> str:
        self._count += 1
        (self._directory / FOLDER / str(self._count)).mkdir(parents=True)
        return f"{FOLDER}/{self._count}/{plain_name(filename)}"


def _write_elf(path: Path, mappings: list[Mapping]) -> None:
    """An ELF file that has nothing but this code, at these addresses."""
    with path.open("xb") as file:
        file.write(bytes(HEADER.size) + _NAMES)
        extents: list[tuple[int, int, int]] = []
        for mapping in mappings:
            offset, addr = file.tell(), mapping.addr
            file.writelines(code_of(mapping))
            if extents and extents[-1][1] + extents[-1][2] == addr:  # instructions may span both
                offset, addr, _ = extents.pop()
            extents.append((offset, addr, file.tell() - offset))
        file.write(bytes(-file.tell() % 8))

        segments_at = file.tell()
        for offset, addr, size in extents:
            file.write(SEGMENT.pack(PT_LOAD, PF_R | PF_X, offset, addr, addr, size, size, 1))
        sections_at = file.tell()
        file.write(bytes(SECTION.size))
        names = _NAMES.index(b".shstrtab"), SHT_STRTAB, 0, 0, HEADER.size, len(_NAMES)
        file.write(SECTION.pack(*names, 0, 0, 1, 0))
        for offset, addr, size in extents:
            text = _NAMES.index(b".text"), SHT_PROGBITS, _CODE, addr, offset, size
            file.write(SECTION.pack(*text, 0, 0, 1, 0))

        file.seek(0)
        segments, sections = (segments_at, len(extents)), (sections_at, len(extents) + 2)
        file.write(file_header(ET_EXEC, segments=segments, sections=sections, names=1))
