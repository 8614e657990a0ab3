"""Saves the code that a process makes as it runs.

The hardware never stops the target, so this is a race. Memory is copied when it becomes
executable, at growing intervals after that, and as the process exits. Each address keeps the last
code that was seen there, and code that was seen to change is reported.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ptcap.capture.target import procfs
from ptcap.elf.jit_logs import is_jitdump, read_jitdump
from ptcap.reader.build.origin import SavedCode
from ptcap.reader.problems import Problem
from ptcap.reader.session import layout

PAGE = mmap.PAGESIZE
_BATCH = 4096 * PAGE  # of address space, between two chances for the rings to drain
_FIRST_INTERVAL, _LONGEST_INTERVAL = 0.005, 1.0
_REST = 10  # times as long as a copy took, before the next
_BLANK = (0x00, 0xCC)  # what compilers fill unused space with
_IN_MEMORY_OR_SWAP = 0xC0  # in the top byte of an entry in /proc/PID/pagemap

Span = tuple[int, int]


def needs_copying(area: procfs.Area) -> bool:
    """A stack is left out: it is executable in many programs that run nothing there."""
    return area.is_generated and area.name != b"[stack]"


class _Space:
    """What is known of one address space's generated code."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.mapped: set[Span] = set()
        self.copied: set[Span] = set()
        self.pages: dict[int, bytes] = {}
        self.dumps: list[tuple[procfs.Area, int]] = []  # jitdump files, and descriptors for them
        self.changed_at: int | None = None
        self.alive = True

    def keep(self, address: int, page: bytes) -> None:
        old = self.pages.get(address, page)
        if old != page and self.changed_at is None:
            pairs = enumerate(zip(old, page, strict=True))
            changes = (at for at, (was, now) in pairs if was != now and was not in _BLANK)
            self.changed_at = next((address + at for at in changes), None)
        self.pages[address] = page


class GeneratedCode:
    def __init__(self, directory: Path, keep_up: Callable[[], None]) -> None:
        """`keep_up` is called often during a long copy."""
        self._images = directory / layout.IMAGES
        self.saved_code: list[SavedCode] = []
        self.problems: list[Problem] = []
        self._keep_up = keep_up
        self._spaces: dict[int, _Space] = {}
        self._former: list[_Space] = []
        self._interval = _FIRST_INTERVAL
        self._due, self._rested = math.inf, 0.0

    def notice(self, pid: int, area: procfs.Area) -> None:
        """Take note of an executable mapping, of any kind."""
        if needs_copying(area):
            self._space(pid).mapped.add((area.start, area.end))
            self._interval, self._due = _FIRST_INTERVAL, self._rested
        elif (
            is_jitdump(os.fsdecode(area.name))
            and (descriptor := procfs.open_area(pid, area)) is not None
        ):
            self._space(pid).dumps.append((area, descriptor))

    def forget(self, pid: int) -> None:
        """The process has a new address space."""
        if pid in self._spaces:
            self._former.append(self._spaces.pop(pid))

    def service(self) -> float:
        """Copy if it is time to, and return the seconds until it next is."""
        if (began := time.monotonic()) >= self._due:
            alive = [pid for pid, space in self._spaces.items() if space.alive]
            for pid in alive:
                self.copy(pid)
            ended = time.monotonic()
            self._rested = ended + _REST * (ended - began)
            self._due = max(self._rested, ended + self._interval) if alive else math.inf
            self._interval = min(2 * self._interval, _LONGEST_INTERVAL)
        return self._due - time.monotonic()

    def copy(self, pid: int) -> None:
        """Read the process's generated code as it is now, if it has any."""
        if not (space := self._spaces.get(pid)):
            return
        try:
            with (
                open(f"/proc/{pid}/mem", "rb", buffering=0) as memory,
                open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap,
            ):
                for area in filter(needs_copying, procfs.executable_areas(pid)):
                    with contextlib.suppress(OSError):  # unmapped since
                        self._copy_area(space, area, memory.fileno(), pagemap.fileno())
        except OSError:
            space.alive = False

    def finish(self) -> None:
        """Write it all into the session."""
        for pid in self._spaces:
            self.copy(pid)
        for number, space in enumerate([*self._former, *self._spaces.values()], 1):
            try:
                self._write(space, f"generated-{number}")
            except OSError as error:
                message = f"the code that process {space.pid} generated could not be saved"
                self.problems.append(Problem("missing-image", f"{message} ({error.strerror})"))
            finally:
                for _, descriptor in space.dumps:
                    os.close(descriptor)

    def _space(self, pid: int) -> _Space:
        return self._spaces.setdefault(pid, _Space(pid))

    def _copy_area(self, space: _Space, area: procfs.Area, memory: int, pagemap: int) -> None:
        """Only the pages that have been touched: compilers reserve gigabytes."""
        for start in range(area.start, area.end, _BATCH):
            addresses = range(start, min(start + _BATCH, area.end), PAGE)
            states = _read(pagemap, 8 * len(addresses), start // PAGE * 8)[7::8]
            for address, state in zip(addresses, states, strict=True):
                if state & _IN_MEMORY_OR_SWAP:
                    space.keep(address, _read(memory, PAGE, address))
            self._keep_up()
        space.copied.add((area.start, area.end))

    def _write(self, space: _Space, stem: str) -> None:
        self._images.mkdir(exist_ok=True)
        loads: list[tuple[int, bytes]] = []
        for number, (area, descriptor) in enumerate(space.dumps):
            with open(descriptor, "rb", closefd=False) as file:
                dump = file.read()
            loads += [(load.address, load.code) for load in read_jitdump(dump)]
            self._save(space, (area.start, area.end), f"{stem}-{number}.jitdump", [(0, dump)])
        # A jitdump has code that was unmapped before we could read it. Memory is the newer.
        described = {s for s in space.mapped if any(s[0] <= at < s[1] for at, _ in loads)}
        pieces = [*loads, *space.pages.items()]
        for start, end in _merge(space.copied | described):
            inside = [(at - start, code[: end - at]) for at, code in pieces if start <= at < end]
            self._save(space, (start, end), f"{stem}-{start:x}.bin", inside)
        if space.changed_at is not None:
            message = (
                f"process {space.pid} rewrote its generated code (first at "
                f"{space.changed_at:#x}), and only the last version was saved"
            )
            remedy = "pass --backend software, which saves each version"
            self.problems.append(Problem("changed-image", message, remedy=remedy))

    def _save(
        self, space: _Space, span: Span, name: str, pieces: Iterable[tuple[int, bytes]]
    ) -> None:
        path, size = self._images / name, span[1] - span[0]
        try:
            with open(path, "wb") as file:
                file.truncate(size)
                for offset, code in pieces:
                    file.seek(offset)
                    file.write(code)
        except OSError:
            path.unlink(missing_ok=True)
            raise
        self.saved_code.append(SavedCode(space.pid, span[0], size, None, path))


def _read(descriptor: int, size: int, offset: int) -> bytes:
    data = os.pread(descriptor, size, offset)
    if len(data) < size:
        raise ProcessLookupError
    return data


def _merge(spans: Iterable[Span]) -> Iterator[Span]:
    start = end = 0
    for first, last in sorted(spans):
        if first > end:
            if end:
                yield start, end
            start = first
        end = max(end, last)
    if end:
        yield start, end
