"""The files that traced processes map, kept open so that the session can save them."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable
from typing import NamedTuple

from ptcap.capture.target import procfs
from ptcap.elf.file import Elf
from ptcap.errors import FormatError
from ptcap.reader.build.origin import Origin

_LONGEST_BUILD_ID = 20  # in an MMAP2 record


class MappedFile(NamedTuple):
    descriptor: int
    modified: int
    build_id: bytes | None


class MappedFiles:
    """`on_rseq` hears of any file with restartable sequences, which only run natively."""

    def __init__(self, origin: Origin, on_rseq: Callable[[int, str], None]) -> None:
        self._origin = origin
        self._on_rseq = on_rseq
        self._files: dict[tuple[int, int], MappedFile] = {}
        self._descriptors: list[int] = []

    def open(self, tid: int, area: procfs.Area) -> MappedFile | None:
        """None unless it is an ELF file that we can read."""
        file = self._files.get((area.device, area.inode))
        if file and os.fstat(file.descriptor).st_mtime_ns == file.modified:
            return file
        if (descriptor := procfs.open_area(tid, area)) is None:
            return None
        name = os.fsdecode(area.name)
        try:
            with mmap.mmap(descriptor, 0, prot=mmap.PROT_READ) as data:
                elf = Elf(data)
                build_id, has_rseq = bytes.fromhex(elf.build_id or ""), elf.section("__rseq_cs")
        except (OSError, ValueError, FormatError):
            os.close(descriptor)
            return None
        if has_rseq:
            self._on_rseq(tid, name)
        if self._origin.open_files.setdefault(name, descriptor) != descriptor:
            self._descriptors.append(descriptor)
        usable = build_id if 0 < len(build_id) <= _LONGEST_BUILD_ID else None
        file = MappedFile(descriptor, os.fstat(descriptor).st_mtime_ns, usable)
        self._files[area.device, area.inode] = file
        return file

    def close(self) -> None:
        """Close what was not handed to the origin."""
        while self._descriptors:
            os.close(self._descriptors.pop())
