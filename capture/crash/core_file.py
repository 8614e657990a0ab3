"""Writes a process's ELF core.

    ELF header | memory, most wanted first | notes | program headers

The memory is written as the first thread exits, and the rest once all have. Zeros take no space: a
few pages of them are a hole, and more are the end of a segment that the file does not hold. A
debugger reads those as zeros too, so what was not saved is in no segment at all.
"""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ptcap.capture.crash import core_notes, core_pages
from ptcap.capture.crash.core_notes import ThreadState
from ptcap.capture.crash.core_pages import PAGE, Mapped, Saved
from ptcap.capture.crash.memory import Memory
from ptcap.capture.target import procfs, ptrace
from ptcap.elf.file import ET_CORE, PF_R, PF_W, PF_X, PT_LOAD, PT_NOTE
from ptcap.elf.headers import HEADER, SECTION, SEGMENT, file_header
from ptcap.reader.files import BLOCK, DISK_FULL
from ptcap.reader.problems import FREE_SPACE, Problem
from ptcap.reader.session import layout
from ptcap.reader.session.crashes import CrashEntry
from ptcap.text import plural
from ptcap.units import format_size

_PN_XNUM = 0xFFFF
_PERMISSIONS = {mmap.PROT_READ: PF_R, mmap.PROT_WRITE: PF_W, mmap.PROT_EXEC: PF_X}
_LONGEST_HOLE = 128 << 10
_ZEROS = bytes(PAGE)
_MORE_ROOM = "raise --max-size"


class _Segment(NamedTuple):
    address: int
    size: int
    offset: int
    stored: int
    prot: int


class Core:
    """A failure costs only the core, and becomes one of its `problems`."""

    def __init__(self, pid: int, directory: Path) -> None:
        self.is_begun = False
        self.size = 0
        self.problems: list[Problem] = []
        self._pid, self._directory = pid, directory
        self._path: Path | None = None
        self._threads: list[ThreadState] = []
        self._expected: set[int] = set()  # threads
        self._process = b""
        self._segments: list[_Segment] = []
        self._end = PAGE  # of the memory, in the file
        self._room = self._unsaved = 0

    def add_thread(self, tid: int, registers: ptrace.Registers) -> None:
        with contextlib.suppress(OSError):
            self._threads.append(ThreadState.of(tid, registers))

    def add_memory(self, memory: Memory, hints: Sequence[ptrace.Registers], room: int) -> None:
        """What `hints` point to comes first. The file will have at most `room` bytes."""
        self.is_begun = True
        if hints[0].cs != ptrace.CODE_SEGMENT_64:
            self._fail("it runs 32-bit code", None)
            return
        try:
            memory.open()
            mapped = core_pages.mappings(memory)
            files = [each.area for each in mapped if each.area.is_file]
            self._process = core_notes.of_process(self._pid, memory.tid, files)
            living = filter(procfs.is_running, procfs.threads(self._pid))
            self._expected = {*living, *(thread.tid for thread in self._threads)}
            threads = len(self._expected) + 1
            notes = len(self._process) + threads * ThreadState.of(memory.tid, hints[0]).size
            self._room = room - notes - SEGMENT.size * len(mapped) - PAGE
            if self._room < 2 * PAGE:
                self._fail("the recording has no room left", _MORE_ROOM)
                return
            with open(self._create(), "wb", buffering=0) as file:
                for each, span in core_pages.in_order(mapped, hints):
                    self._add(file.fileno(), memory, each, span)
            self.size = self._end + notes + SEGMENT.size * len(self._segments)
        except OSError as error:
            self._fail_by(error)

    def finish(self, crash: CrashEntry, info: ptrace.Siginfo | None) -> str | None:
        """`info` is of the signal that killed it. Returns its name in the session."""
        if self._path and not self._threads:
            self._fail("it was killed as it exited", None)
        if not self._path:
            return None
        threads = sorted(self._threads, key=lambda thread: (thread.tid != crash.tid, thread.tid))
        notes = core_notes.join(threads, self._process, max(-(crash.returncode or 0), 0), info)
        headers = [SEGMENT.pack(PT_NOTE, 0, self._end, 0, 0, len(notes), 0, 4)]
        for address, size, offset, stored, prot in sorted(self._segments):
            flags = sum(flag for bit, flag in _PERMISSIONS.items() if prot & bit)
            headers.append(SEGMENT.pack(PT_LOAD, flags, offset, address, 0, stored, size, PAGE))
        notes += bytes(-len(notes) % 8)
        try:
            with self._path.open("r+b") as file:
                file.write(_header(self._end + len(notes), len(headers)))
                file.seek(self._end)
                file.writelines([notes, *headers])
        except OSError as error:
            self._fail_by(error)
            return None
        if self._unsaved:
            lack = f"about {format_size(self._unsaved)} of its memory, for which there was no room"
            message = f"the core of process {self._pid} lacks {lack}"
            self.problems.append(Problem("core-cut", message, remedy=_MORE_ROOM))
        if unseen := self._expected - {thread.tid for thread in threads}:
            lack = f"the registers of {plural(len(unseen), 'thread')}, whose exit was not seen"
            self.problems.append(
                Problem("core-cut", f"the core of process {self._pid} lacks {lack}")
            )
        return str(self._path.relative_to(self._directory))

    def _create(self) -> int:
        """Only its owner may read it."""
        folder = self._directory / layout.CORES
        folder.mkdir(exist_ok=True)
        path, repeats = folder / f"core.{self._pid}", 1
        while path.exists():
            path = folder / f"core.{self._pid}-{(repeats := repeats + 1)}"
        self._path = path
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)

    def _add(self, file: int, memory: Memory, mapped: Mapped, span: range) -> None:
        """Append the segments of a part of a mapping, as far as there is room."""
        area, saved, weight = mapped
        if saved is Saved.TOUCHED:
            runs = core_pages.touched(memory.tid, span)
        else:
            size = {Saved.ALL: len(span), Saved.HEADER: PAGE}.get(saved, 0)
            runs = iter([span[:size]])
        # Past what is stored, a debugger would look in the mapped file.
        keeps_zeros = area.is_file
        start = stored_to = span.start
        end = span.stop
        for address, data in _contents(memory, runs, keeps_zeros):
            if data is None or address - stored_to > _LONGEST_HOLE:
                self._close(start, stored_to, address, area.prot)
                start = stored_to = address + PAGE * (data is None)
            if data is None:
                continue
            fits = max(self._room - self._end - (address - start), 0) & -PAGE
            _write(file, data[:fits], self._end + address - start)
            stored_to = address + min(len(data), fits) if fits else stored_to
            if fits < len(data):
                end = address + fits
                self._unsaved += max(min(span.stop - end, weight - (end - span.start)), PAGE)
                break
        self._close(start, stored_to, end, area.prot)

    def _close(self, start: int, stored_to: int, end: int, prot: int) -> None:
        if start < end:
            self._segments.append(_Segment(start, end - start, self._end, stored_to - start, prot))
            self._end += stored_to - start
            self._room -= SEGMENT.size

    def _fail_by(self, error: OSError) -> None:
        remedy = FREE_SPACE if error.errno in DISK_FULL else None
        is_denied = isinstance(error, PermissionError)
        self._fail(str(error.strerror).lower(), "run ptcap with sudo" if is_denied else remedy)

    def _fail(self, cause: str, remedy: str | None) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)
        self._path, self.size = None, 0
        message = f"the core of process {self._pid} was not saved: {cause}"
        self.problems.append(Problem("missing-core", message, remedy=remedy))


def _contents(
    memory: Memory, runs: Iterator[range], keeps_zeros: bool
) -> Iterator[tuple[int, bytes | None]]:
    """Pieces of memory by address, with None for a page that cannot be read."""
    for run in runs:
        address = run.start
        while address < run.stop:
            block = memory.read(address, min(BLOCK, run.stop - address))
            if not block:
                yield address, None
            elif keeps_zeros:
                yield address, block
            else:
                yield from ((address + part.start, block[part]) for part in _not_zeros(block))
            address += len(block) or PAGE


def _not_zeros(block: bytes) -> Iterator[slice]:
    start = 0
    for at in range(0, len(block), PAGE):
        if block.startswith(_ZEROS, at):
            if start < at:
                yield slice(start, at)
            start = at + PAGE
    if start < len(block):
        yield slice(start, len(block))


def _write(file: int, data: bytes, offset: int) -> None:
    """Pages of zeros become holes."""
    for part in _not_zeros(data):
        rest = memoryview(data)[part]
        while rest:
            rest = rest[os.pwrite(file, rest, offset + part.stop - len(rest)) :]


def _header(headers_at: int, count: int) -> bytes:
    """A count that is too large for it stands in a section's header, which follows."""
    if count < _PN_XNUM:
        return file_header(ET_CORE, segments=(headers_at, count))
    header = file_header(ET_CORE, segments=(headers_at, _PN_XNUM), sections=(HEADER.size, 1))
    return header + SECTION.pack(0, 0, 0, 0, 0, 1, 0, count, 0, 0)  # sh_size and sh_info
