"""A session's address spaces, as regions of code."""

from __future__ import annotations

import functools
import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from ptcap.decode import _native as native
from ptcap.decode import x86
from ptcap.decode.code_regions import Names, Region, cache
from ptcap.decode.image_files import is_altered, read_saved
from ptcap.decode.model import Image
from ptcap.decode.names.sources import Naming
from ptcap.reader.model import KERNEL_PID, is_generated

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
        self._naming = Naming(session)
        self._generated: dict[tuple[int, Mapping, int], tuple[Names, int]] = {}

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
            mapping = self._at_another_time(pid, time, address)
        if not mapping:
            return _NOWHERE, address
        if mapping.image and self.is_altered(mapping.image):
            mapping = mapping._replace(image=None)
        _, is_elf = self._naming.image_of(mapping)
        origin = mapping.addr - (mapping.image_offset if is_elf else _offset_of(mapping))
        edges = self.process(pid).edges
        index = bisect_right(edges, address)
        chunk = address - (address - origin) % LARGEST_REGION
        start = max(edges[index - 1], mapping.addr, chunk)
        size = min(edges[index], mapping.end, chunk + LARGEST_REGION) - start
        offset = start - origin

        def read() -> bytes:
            return read_saved(mapping.image, mapping.image_offset + start - mapping.addr, size)

        if is_elf:
            names = self._naming.of_image(mapping)
            key = names, offset, size
            return cache.get(key, lambda: Region(names, offset, size, read())), start
        code = read()
        if mapping.pid == KERNEL_PID or not is_generated(mapping.filename):
            return _region_of(self._naming.of_image(mapping), offset, size, code), start
        if (part := (pid, mapping, start)) not in self._generated:
            self._generated[part] = self._naming.of_generated(pid, mapping, start, size, code)
        return _region_of(*self._generated[part], size, code), start

    def generated(self, pid: int, execs: int) -> Iterator[tuple[Region, int]]:
        """As `locate`, for each version of generated code that was met in one address space."""
        for owner, mapping, start in sorted(self._generated, key=lambda part: part[1].time):
            if owner == pid and bisect_right(self.process(pid).execs, mapping.time) <= execs:
                yield self.locate(
                    pid, max(mapping.time, [0, *self.process(pid).execs][execs]), start
                )

    def _at_another_time(self, pid: int, time: int | None, address: int) -> Mapping | None:
        """A processor with no MTC or CYC gives the time seldom, so the trace's may lag far behind.

        With no time at all, the address may be from any of the process's programs.
        """
        config = self._session.config
        if not self._session.is_hardware or (time is not None and (config.mtc or config.cyc)):
            return None
        process = self.process(pid)
        later = process.changes[bisect_right(process.times, time or 0) :]
        for _, mapping in reversed(process.changes) if time is None else later:
            if mapping and mapping.executable and mapping.addr <= address < mapping.end:
                return mapping
        return None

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


def _offset_of(mapping: Mapping) -> int:
    return (
        mapping.addr
        if mapping.pid == KERNEL_PID or is_generated(mapping.filename)
        else mapping.pgoff
    )


def _region_of(names: Names, offset: int, size: int, code: bytes) -> Region:
    return cache.get((names, offset, size, code), lambda: Region(names, offset, size, code))
