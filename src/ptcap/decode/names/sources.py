"""Chooses where a mapping's names come from: its ELF file, kallsyms, or a compiler's logs."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator
from functools import cache as remembered
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from ptcap.decode.code_regions import Names, cache
from ptcap.decode.image_files import image_of, read_saved, saved_debug_files, saved_image
from ptcap.decode.model import Image
from ptcap.elf import SymbolTable
from ptcap.reader.model import KERNEL_PID, is_generated
from ptcap.reader.session import layout

if TYPE_CHECKING:
    from ptcap.decode.names.copied import CopiedCode
    from ptcap.decode.names.generated import Log
    from ptcap.reader import Mapping, Session

COMPARED = 256  # bytes from the start of a generated function, to tell its versions apart


class Naming:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._images: dict[tuple[object, ...], tuple[Image, bool]] = {}
        self._names: dict[tuple[object, ...], Names] = {}
        self._processes: dict[int, _Process] = {}

    def image_of(self, mapping: Mapping) -> tuple[Image, bool]:
        """The image that a mapping shows, and whether the session has it as an ELF file."""
        key = mapping.filename, mapping.build_id, mapping.image
        if key not in self._images:
            self._images[key] = image_of(self._session, mapping)
        return self._images[key]

    def of_image(self, mapping: Mapping) -> Names:
        """The functions of a file or of the kernel, which stay as they are."""
        key = mapping.filename, mapping.build_id, mapping.image
        if key not in self._names:
            image, is_elf = self.image_of(mapping)
            if is_elf and mapping.image:
                saved = saved_debug_files(self._session, mapping.image)
                self._names[key] = cache.get(
                    (image, image.filename, len(saved)),
                    partial(self._read_names, image, mapping.image),
                )
            else:
                table, version = self._kallsyms if mapping.pid == KERNEL_PID else (None, "")
                self._names[key] = cache.get(
                    (image, image.filename, version), lambda: Names(image, table, version=version)
                )
        return self._names[key]

    def _read_names(self, image: Image, path: Path) -> Names:
        file = saved_image(self._session, image, path)
        return Names(image, file.symbols, file.elf.segments)

    def of_generated(
        self, pid: int, mapping: Mapping, address: int, size: int, code: bytes
    ) -> tuple[Names, int]:
        """The functions in the part of a mapping at `address`, and that part's offset."""
        from ptcap.decode.names.generated import Version, names_of

        process = self.process(pid)
        if origin := process.copied.origin(address, mapping.time, code):
            return self.of_image(origin[0]), origin[1]
        logs = (
            (log, Version(address, size, time, code), owner.versions)
            for owner, time in process.lineage(mapping.time)
            for log in owner.logs
        )
        return names_of(self.image_of(mapping)[0], logs), address

    def process(self, pid: int) -> _Process:
        if pid not in self._processes:
            self._processes[pid] = _Process(self, self._session, pid)
        return self._processes[pid]

    @cached_property
    def _kallsyms(self) -> tuple[SymbolTable, str]:
        """The table that the kernel and its modules share, and what tells it from others."""
        text = _whole(self._session.kallsyms)
        return SymbolTable.of_kallsyms(os.fsdecode(text)), f"{len(text)}-{zlib.crc32(text)}"


class _Process:
    """What may name the generated code of one process."""

    def __init__(self, naming: Naming, session: Session, pid: int) -> None:
        self._naming = naming
        self._session = session
        self._pid = pid
        changes = session.mapping_changes(pid)
        self._mappings = [m for _, m in changes if m and m.executable and m.image]
        self.versions = remembered(self._versions)

    @cached_property
    def copied(self) -> CopiedCode:
        from ptcap.decode.names.copied import CopiedCode

        return CopiedCode([m for m in self._mappings if self._naming.image_of(m)[1]])

    @cached_property
    def logs(self) -> list[Log]:
        from ptcap.decode.names.generated import Log, sizes_in
        from ptcap.elf.jit_logs import is_jitdump, read_jitdump, read_perf_map

        dumps = dict.fromkeys(m.image for m in reversed(self._mappings) if is_jitdump(m.filename))
        perf_map, notes = (
            _whole(self._session.file(f"{layout.IMAGES}/perf-{self._pid}.{kind}"))
            for kind in ("map", "sizes")
        )
        logs = [Log(read_jitdump(_whole(path))) for path in dumps]
        sizes = sizes_in(notes, perf_map)
        return [*logs, Log(read_perf_map(perf_map), sizes, self._session.is_hardware)]

    def lineage(self, time: int) -> Iterator[tuple[_Process, int]]:
        """This process, and those whose code it had inherited at `time`, each with its time."""
        process, seen = self, set()
        while process not in seen:
            yield process, time
            seen.add(process)
            starts = [start for start in process._starts if start[0] <= time] or process._starts[:1]
            if starts and (parent := starts[-1][1]):
                process, time = self._naming.process(parent), min(time, starts[-1][0])

    @cached_property
    def _starts(self) -> list[tuple[int, int | None]]:
        """When it got an address space, and from which process if it was by a fork."""
        return [
            (event.time, event.ppid if event.kind == "fork" else None)
            for event in self._session.task_events
            if event.pid == self._pid
            and (event.kind == "exec" or (event.kind == "fork" and event.ppid != event.pid))
        ]

    def _versions(self, address: int) -> list[tuple[int, bytes]]:
        return [
            (m.time, read_saved(m.image, m.image_offset + address - m.addr, size))
            for m in self._mappings
            if m.addr <= address < m.end and is_generated(m.filename)
            for size in [min(COMPARED, m.end - address)]
        ]


def _whole(path: Path | None) -> bytes:
    return read_saved(path, 0, layout.MAX_JSON)
