"""Recognises an ELF file's code in memory that no file backs: patched, remapped or copied."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from ptcap.decode.code_regions import PAGE
from ptcap.decode.image_files import open_elf, read_saved

if TYPE_CHECKING:
    from ptcap.reader import Mapping

PREFIX = 64  # the bytes by which a page is looked up
LEAST_VARIETY = 16  # of byte values in a prefix, so that it is not mere filling

_WITHOUT_FILLING = bytes.maketrans(b"\xcc", b"\0")


class CopiedCode:
    """`files` are the executable mappings of saved ELF files that one process ever had."""

    def __init__(self, files: list[Mapping]) -> None:
        self._files = files

    def origin(self, address: int, time: int, code: bytes) -> tuple[Mapping, int] | None:
        """The mapping of the file that `code` came from, and the offset of `code` in that file."""
        for mapping, offset in self._candidates(address, time, code):
            if _resembles(code, read_saved(mapping.image, offset, len(code))):
                return mapping, offset
        return None

    def _candidates(self, address: int, time: int, code: bytes) -> Iterator[tuple[Mapping, int]]:
        """What was mapped here, the most recent first. Then a page that starts the same way."""
        here = [mapping for mapping in self._files if mapping.addr <= address < mapping.end]
        for mapping in sorted(here, key=lambda mapping: (mapping.time > time, -mapping.time)):
            yield mapping, mapping.image_offset + address - mapping.addr
        if len(set(code[:PREFIX])) >= LEAST_VARIETY:
            for mapping, offset in self._pages.get(code[:PREFIX], ()):
                # Elsewhere only a true copy counts, as much code is alike.
                if code[:PAGE] == read_saved(mapping.image, offset, PAGE):
                    yield mapping, offset

    @cached_property
    def _pages(self) -> dict[bytes, list[tuple[Mapping, int]]]:
        pages: dict[bytes, list[tuple[Mapping, int]]] = {}
        for path, mapping in {m.image: m for m in self._files if m.image}.items():
            elf = open_elf(path)
            for segment in (segment for segment in elf.segments if segment.executable):
                end = min(segment.offset + segment.filesz, len(elf.data))
                for at in range(segment.offset & -PAGE, end, PAGE):
                    pages.setdefault(elf.data[at : at + PREFIX], []).append((mapping, at))
        return pages


def _resembles(code: bytes, original: bytes) -> bool:
    """Whether most of the original's bytes are still there, leaving out the filling."""
    size = min(len(code), len(original))
    new, old = (
        int.from_bytes(data[:size].translate(_WITHOUT_FILLING), "little")
        for data in (code, original)
    )

    def zeros(number: int) -> int:
        return number.to_bytes(size, "little").count(0)

    return 2 * (zeros(new ^ old) - zeros(new | old)) > size - zeros(old)
