"""Finds the file that holds an image's debugging information, where it was split off."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from ptcap.elf.file import Elf
from ptcap.errors import FormatError

MAX_EMBEDDED_SYMBOLS = 256 << 20


def find_debug_file(elf: Elf, filename: str | None = None) -> Elf | None:
    """The debug file of the image that ran as `filename`, matched by build-id or else by CRC."""
    section = elf.section(".gnu_debuglink")
    link = elf.contents(section) if section else b""
    for path in _candidates(elf, filename, os.fsdecode(link.partition(b"\0")[0])):
        try:
            debug = Elf.open(path)
        except (OSError, ValueError, FormatError):
            continue
        if elf.build_id:
            if debug.build_id == elf.build_id:
                return debug
        elif zlib.crc32(debug.data[:]) == int.from_bytes(link[-4:], "little"):
            return debug
    return _embedded(elf)


def _candidates(elf: Elf, filename: str | None, link: str) -> Iterator[Path]:
    chosen = [Path(root) for root in os.environ.get("PTCAP_DEBUG_PATH", "").split(":") if root]
    roots = [*chosen, Path("/usr/lib/debug")]
    if elf.build_id:
        for root in roots:
            yield root / ".build-id" / elf.build_id[:2] / f"{elf.build_id[2:]}.debug"
    if link and "/" not in link:
        yield from (root / link for root in chosen)
        if filename and filename.startswith("/"):
            home = Path(filename).parent
            yield from (home / link, home / ".debug" / link)
            yield from (Path(f"{root}{home}", link) for root in roots)


def _embedded(elf: Elf) -> Elf | None:
    """The xz-compressed symbol table that Fedora and its kin leave in a stripped file."""
    section = elf.section(".gnu_debugdata")
    if not section:
        return None
    import lzma

    try:
        unpacker = lzma.LZMADecompressor(memlimit=MAX_EMBEDDED_SYMBOLS)
        return Elf(unpacker.decompress(elf.contents(section), MAX_EMBEDDED_SYMBOLS))
    except (lzma.LZMAError, FormatError):
        return None
