"""A session's address spaces, as regions of code."""

from __future__ import annotations

import functools
import os
import re
import zlib
from bisect import bisect_right
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ptcap.decode import _native as native
from ptcap.decode import x86
from ptcap.decode.code_regions import Names, Region, cache
from ptcap.decode.image_files import image_of, is_altered, open_elf
from ptcap.decode.model import Image
from ptcap.elf import SymbolTable
from ptcap.reader.files import open_regular
from ptcap.reader.model import KERNEL_PID, is_generated
from ptcap.reader.session import layout

if TYPE_CHECKING:
    from ptcap.reader import Mapping, MappingChange, Session

LAST_ADDRESS = (1 << 64) - 1
NEVER = 1 << 64
LARGEST_REGION = 4 << 20  # so that only the used parts of a large image are read

_FILTER = re.compile(
    r"filter (0x[0-9a-f]+|0)/(0x[0-9a-f]+)(?:@(.*?))?(?=,(?:filter|start|stop) |$)"
)
_NOWHERE = Region(Names(Image("[unmapped]")), 0, 1, b"", native.BLOCK_NOWHERE)


class Process(NamedTuple):
    """The history of one process's memory, and of the kernel's beside it."""

    changes: list[MappingChange]
    times: list[int]
    execs: list[int]  # when it began afresh
    edges: list[int]  # of every mapping that it ever had, so nothing changes between two


class Memory:
    """Finds the code at an address. Times are nanoseconds, and None is the end of the session."""

    def __init__(self, session: Session) -> None:
        self.is_altered = functools.cache(functools.partial(is_altered, session))
        self._session = session
        self._processes: dict[int, Process] = {}
        self._names: dict[tuple[object, ...], tuple[Names, bool]] = {}
        self._listings: dict[Path | None, _Listing] = {}

    def process(self, pid: int) -> Process:
        if pid not in self._processes:
            own = self._session.mapping_changes(pid)
            changes = sorted(own + self._kernel, key=lambda change: change.time)
            mappings = [change.mapping for change in changes if change.mapping]
            self._processes[pid] = Process(
                changes,
                [change.time for change in changes],
                [change.time for change in own if not change.mapping],
                sorted({0, NEVER} | {m.addr for m in mappings} | {m.end for m in mappings}),
            )
        return self._processes[pid]

    @cached_property
    def _kernel(self) -> list[MappingChange]:
        traced = self._session.config.kernel
        return self._session.mapping_changes(KERNEL_PID)[1:] if traced else []

    def locate(self, pid: int, time: int | None, address: int) -> tuple[Region, int]:
        """The region that holds `address`, and where it starts."""
        mapping = self._session.mapping_at(pid, address, time)
        if not mapping or not (mapping.executable or mapping.pid == KERNEL_PID):
            return _NOWHERE, address
        if mapping.image and self.is_altered(mapping.image):
            mapping = mapping._replace(image=None)
        names, is_elf = self._names_of(pid, mapping)
        origin = mapping.addr - (mapping.image_offset if is_elf else _offset_of(mapping))
        edges = self.process(pid).edges
        index = bisect_right(edges, address)
        chunk = address - (address - origin) % LARGEST_REGION
        start = max(edges[index - 1], mapping.addr, chunk)
        size = min(edges[index], mapping.end, chunk + LARGEST_REGION) - start
        offset = start - origin

        def read() -> bytes:
            return _read(mapping.image, mapping.image_offset + start - mapping.addr, size)

        if is_elf:
            key = names, offset, size
            return cache.get(key, lambda: Region(names, offset, size, read())), start
        return _region_of(names, offset, size, read()), start

    def join(self, pid: int, time: int | None, address: int) -> Region:
        """A region for the one instruction at `address`, which runs on past the end of its own."""
        first, start = self.locate(pid, time, address)
        code = first.code[address - start :]
        while len(code) < x86.LONGEST_INSTRUCTION and (at := address + len(code)) <= LAST_ADDRESS:
            region, beginning = self.locate(pid, time, at)
            if not (more := region.code[at - beginning : at - beginning + x86.LONGEST_INSTRUCTION]):
                break
            code += more
        _, ending, _ = x86.scan_block(code, 1, 64)
        code = b"" if ending == native.ENDS_STRADDLING else code[: x86.LONGEST_INSTRUCTION]
        return _region_of(first.names, first.offset + address - start, 1, code)

    def is_filtered_out(self, pid: int, time: int | None, address: int) -> bool:
        """Whether the recording had address filters, and none of them covers `address`."""
        ranges = _FILTER.findall(self._session.config.filter or "")
        mapping = self._session.mapping_at(pid, address, time) if ranges else None
        for start, size, filename in ranges:
            place = address
            if filename:
                if not mapping or mapping.filename != filename:
                    continue
                place += mapping.pgoff - mapping.addr
            if 0 <= place - int(start, 16) < int(size, 16):
                return False
        return bool(ranges)

    def _names_of(self, pid: int, mapping: Mapping) -> tuple[Names, bool]:
        """The functions of a mapping's image, and whether that is a saved ELF file."""
        listing = None
        if mapping.pid == KERNEL_PID:
            listing = self._session.kallsyms
        elif is_generated(mapping.filename):
            listing = self._session.file(f"{layout.IMAGES}/perf-{pid}.map")
        key = mapping.filename, mapping.build_id, mapping.image, listing
        if key not in self._names:
            image, is_elf = image_of(self._session, mapping)
            if is_elf and (path := mapping.image):
                names = cache.get((image, image.filename), lambda: _elf_names(image, path))
            else:
                if listing not in self._listings:
                    self._listings[listing] = _Listing(listing, mapping.pid == KERNEL_PID)
                names = self._listings[listing].names(image)
            self._names[key] = names, is_elf
        return self._names[key]


def _offset_of(mapping: Mapping) -> int:
    return (
        mapping.addr
        if mapping.pid == KERNEL_PID or is_generated(mapping.filename)
        else mapping.pgoff
    )


def _region_of(names: Names, offset: int, size: int, code: bytes) -> Region:
    return cache.get((names, offset, size, code), lambda: Region(names, offset, size, code))


def _elf_names(image: Image, path: Path) -> Names:
    elf = open_elf(path)
    return Names(image, SymbolTable.of_elf(elf, image.filename), elf.segments)


class _Listing:
    """A text file of names: the kernel's, which all its modules share, or a compiler's."""

    def __init__(self, path: Path | None, is_kernel: bool) -> None:
        self._text = _read(path, 0, layout.MAX_JSON) if path and path.is_file() else b""
        self._version = f"{len(self._text)}-{zlib.crc32(self._text)}"
        self._parse = SymbolTable.of_kallsyms if is_kernel else SymbolTable.of_perf_map

    @cached_property
    def _table(self) -> SymbolTable:
        return self._parse(os.fsdecode(self._text))

    def names(self, image: Image) -> Names:
        key = image, image.filename, self._version
        return cache.get(key, lambda: Names(image, self._table, version=self._version))


def _read(path: Path | None, offset: int, size: int) -> bytes:
    if not path:
        return b""
    try:
        with open_regular(path) as file:
            size = min(size, os.fstat(file.fileno()).st_size - offset)
            return os.pread(file.fileno(), size, offset) if size > 0 else b""
    except OSError as error:
        raise layout.unreadable(path, error) from None
