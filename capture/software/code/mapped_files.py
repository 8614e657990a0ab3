"""The files that traced processes map, kept open so that the session can save them."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable
from typing import NamedTuple

from ptcap.capture.target import procfs
from ptcap.capture.target.open_files import OpenFiles
from ptcap.elf.file import Elf
from ptcap.errors import FormatError

_LONGEST_BUILD_ID = 20  # in an MMAP2 record


class MappedFile(NamedTuple):
    descriptor: int
    changed: int
    build_id: bytes | None
    has_rseq: bool


class MappedFiles:
    """`on_rseq` hears of any file with restartable sequences, which only run natively."""

    def __init__(self, open_files: OpenFiles, on_rseq: Callable[[int, str], None]) -> None:
        self._open_files = open_files
        self._on_rseq = on_rseq
        self._files: dict[tuple[int, int], MappedFile] = {}

    def open(self, tid: int, area: procfs.Area) -> MappedFile | None:
        """None unless it is an ELF file that we can read."""
        file = self._files.get((area.device, area.inode))
        if not file or os.fstat(file.descriptor).st_ctime_ns != file.changed:
            file = self._read(tid, area)
        if file and file.has_rseq:
            self._on_rseq(tid, os.fsdecode(area.name))
        return file

    def _read(self, tid: int, area: procfs.Area) -> MappedFile | None:
        if (descriptor := self._open_files.open(tid, area)) is None:
            return None
        try:
            with mmap.mmap(descriptor, 0, prot=mmap.PROT_READ) as data:
                elf = Elf(data)
                build_id, has_rseq = bytes.fromhex(elf.build_id or ""), elf.section("__rseq_cs")
        except (OSError, ValueError, FormatError):
            return None
        usable = build_id if 0 < len(build_id) <= _LONGEST_BUILD_ID else None
        file = MappedFile(descriptor, os.fstat(descriptor).st_ctime_ns, usable, bool(has_rseq))
        self._files[area.device, area.inode] = file
        return file
