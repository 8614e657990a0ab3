"""The memory that is known at every position: code, and data that cannot change."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ptcap.elf.file import PF_W, SHF_ALLOC, SHF_EXECINSTR, SHF_WRITE

if TYPE_CHECKING:
    from ptcap.debugger.images.libraries import Libraries, Library
    from ptcap.debugger.motion.track import Track

NEAR = 1024  # bytes from where a frame stands

_HOLE = bytes(64)  # in generated code that could not all be saved


def read_code(libraries: Libraries, track: Track, position: int, address: int, size: int) -> bytes:
    """As it was at that position, where it may have been patched or generated.

    Memory that can run may also hold variables, which were saved with it at some other time. So
    outside the libraries, code is only what has a name or lies near a frame.
    """
    region, start = track.context.memory.locate(track.pid, track.time(position), address)
    offset = address - start
    if offset >= len(region.code) or region.code.startswith(_HOLE, offset):
        return b""
    if libraries.has_code(address, address + 1):
        size = min([size, *(_before_variables(one, address, size) for one in libraries.shown)])
    elif part := region.names.part_at(region.offset + offset):
        size = min(size, part.offset + part.size - region.offset - offset)
    elif not any(abs(address - place) < NEAR for place in track.places(position)):
        return b""
    return region.code[offset : offset + size]


def read_constants(libraries: Libraries, address: int, size: int) -> bytes:
    """From a library's file."""
    for file, bias in libraries.shown:
        for segment in file.elf.segments:
            distance = address - bias - segment.vaddr
            if 0 <= distance < segment.filesz and not segment.flags & PF_W:
                at = segment.offset + distance
                return file.elf.data[at : at + min(size, segment.filesz - distance)]
    return b""


def _before_variables(library: Library, address: int, size: int) -> int:
    """How many of these bytes. Variables may share a segment with code."""
    for section in library.file.elf.sections if library.overlaps(address, address + size) else ():
        is_data = section.flags & (SHF_ALLOC | SHF_WRITE | SHF_EXECINSTR) == SHF_ALLOC | SHF_WRITE
        distance = section.addr + library.bias - address
        if is_data and distance + section.size > 0:
            size = min(size, max(distance, 0))
    return size
