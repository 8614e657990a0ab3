"""The code in one address space: what it is now, and since when decoders know of it.

Code that cannot change without a system call is trusted until such a call, and a call that touches
no memory that has ever held code makes no stop. Other code is compared with its copy each time that
it runs.
"""

from __future__ import annotations

import contextlib
import copy
import errno
import io
import mmap
import os
import struct
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ptcap.capture.software.code.mapped_files import MappedFile, MappedFiles
from ptcap.capture.software.output.files import Output
from ptcap.capture.target import procfs

if TYPE_CHECKING:
    from ptcap.capture.target.code_places import Place
from ptcap.elf.jit_logs import is_jitdump

PAGE = 4096
LONGEST_INSTRUCTION = 15

# The top bytes of pagemap's entries for a page that is the file's, or neither present nor swapped.
_OF_THE_FILE = bytes(top for top in range(256) if top & 0x20 or not top & 0xC0)


class Page(NamedTuple):
    """A page of code. A `volatile` one can change with no system call, so it is never cached."""

    data: bytes
    born: int
    volatile: bool


class Region(NamedTuple):
    """Executable memory that has not changed its nature since it was found."""

    area: procfs.Area
    born: int
    file: MappedFile | None  # that decoders will read the code from
    volatile: bool
    whole: bool  # whether it is all of its mapping


class Listener:
    """Hears of changes to the code."""

    def owns(self, address: int) -> bool:
        """Whether this memory is the listener's own, and none of the program's."""
        return False

    def found(self, start: int, end: int) -> None:
        """These addresses are executable."""

    def changed(self, start: int, end: int, page: bytes | None) -> None:
        """These addresses have new code, which is `page` where that is known."""


class Watchlist(NamedTuple):
    filters: Sequence[Place]
    triggers: Sequence[Place]
    entries: Sequence[tuple[Place, bytes]] = ()  # these two become Hooks
    results: tuple[bytes, ...] = ()


class Hooks(NamedTuple):
    """The recipes of the values to log: at the start of some functions, and before returns."""

    entries: dict[int, bytes]
    results: tuple[bytes, ...]


class Space:
    """Finds code as threads reach it, and saves whatever differs from the mapped files."""

    def __init__(
        self, pid: int, tid: int, output: Output, files: MappedFiles, watch: Watchlist
    ) -> None:
        self.pids = {pid}  # more than one after a vfork
        self.ranges = b""  # the filter, for the encoder
        self.triggers: set[int] = set()
        self.hooks = Hooks({}, watch.results)
        self.boundaries: list[int] = []  # triggers, hooks, and the ends of the filter's ranges
        self.listener = Listener()
        self.fresh: list[Region] = []  # just mapped, until the translator takes them
        self._output, self._files, self._watch = output, files, watch
        self._open(tid)
        self._regions: list[Region] = []
        self._stable: dict[int, Page] = {}
        self._saved: dict[int, Page] = {}  # the newest saved version of each page
        self._writable_files: set[int] = set()  # inodes
        self._all_volatile = False
        self.forks_lack_code = False  # whether some has been marked MADV_DONTFORK
        self._found: dict[bytes, int] = {}

    def fork(self, pid: int) -> Space:
        child = copy.copy(self)
        child.pids, child.listener, child.fresh = {pid}, Listener(), []
        child._open(pid)
        child._stable = {}  # the kernel may have wiped them, or left them out
        for name in ("_regions", "_saved", "_writable_files", "_found"):
            setattr(child, name, copy.copy(getattr(self, name)))
        return child

    def close(self) -> None:
        os.close(self._memory)
        self._maps.close()

    def read(self, address: int, size: int) -> bytes:
        """As much as can be read."""
        try:
            return os.pread(self._memory, size, address)
        except (OSError, OverflowError):
            return b""

    def write(self, address: int, data: bytes) -> None:
        os.pwrite(self._memory, data, address)

    def page(self, address: int, tid: int | None = None) -> Page | None:
        """The executable page at `address`. With a `tid`, unknown ones are looked for in /proc."""
        address &= -PAGE
        if page := self._stable.get(address):
            return page
        region = self.region(address, tid)
        if not region or len(data := self.read(address, PAGE)) < PAGE:
            return None
        if region.volatile:
            return Page(data, 0, True)
        page = self._stable[address] = Page(data, self.publish(address, data, 0, PAGE), False)
        return page

    @property
    def regions(self) -> Sequence[Region]:
        return self._regions

    def region(self, address: int, tid: int | None = None) -> Region | None:
        """The code at `address`. With a `tid`, unknown code is looked for in /proc."""
        if not (region := self._region(address)) and tid:
            self.discover(tid)
            return self._region(address)
        return region

    def is_pristine(self, region: Region, tid: int) -> bool:
        """Whether no page of a file's mapping has been written to, and so become the process's."""
        first, count = region.area.start // PAGE, (region.area.end - region.area.start) // PAGE
        try:
            with open(f"/proc/{tid}/pagemap", "rb", buffering=0) as file:
                entries = os.pread(file.fileno(), 8 * count, 8 * first)
        except OSError:
            return False
        return len(entries) == 8 * count and not entries[7::8].translate(None, _OF_THE_FILE)

    def births(self) -> set[int]:
        """Those of the generated code as it is now."""
        return {page.born for page in self._saved.values()}

    def is_stable(self, address: int) -> bool:
        region = self._region(address)
        return region is not None and not region.volatile

    def publish(self, address: int, data: bytes, start: int, end: int) -> int:
        """Make sure that decoders see `data[start:end]` in a page, and return from when they do."""
        region = self._region(address)
        assert region
        known = self._saved.get(address)
        if not known and region.area.name == b"[vdso]" and not region.volatile:
            return region.born
        if not known and region.file is not None:
            offset = region.area.offset + address - region.area.start
            in_file = os.pread(region.file.descriptor, PAGE, offset)
            known = Page(in_file.ljust(PAGE, b"\0"), region.born, True)
        renamed = not region.file and self._output.perf_maps.take_renamed(min(self.pids), address)
        if not known or renamed or known.data[start:end] != data[start:end]:
            self._output.code_replaced |= known is not None
            born = self._output.generated(self.pids, address, data)
            known = self._saved[address] = Page(data, born, True)
            self.listener.changed(address, address + PAGE, data)
        return known.born

    def fetch(self, ip: int, tid: int) -> tuple[bytes, Callable[[int], int]]:
        """The bytes of one instruction or more, and a function to publish the first so many."""
        base, start = ip & -PAGE, ip % PAGE
        pages = [page] if (page := self.page(base, tid)) else []
        straddles = pages and start + LONGEST_INSTRUCTION > PAGE
        if straddles and (second := self.page(base + PAGE, tid)):
            pages.append(second)

        def publish(size: int) -> int:
            return self.publish_span(pages, ip, size)

        return b"".join(page.data for page in pages)[start : start + LONGEST_INSTRUCTION], publish

    def publish_span(self, pages: Sequence[Page], ip: int, size: int) -> int:
        """`publish` for `size` bytes at `ip`, which start in the first of `pages`."""
        births, address = [], ip & -PAGE
        for page in pages:
            if address < ip + size:
                span = (max(0, ip - address), ip + size - address)
                births.append(
                    self.publish(address, page.data, *span) if page.volatile else page.born
                )
            address += PAGE
        if len(set(births)) > 1:
            self._output.straddled(max(births), min(births))
        return max(births, default=0)

    def forget(self, start: int, end: int, *, only_shared: bool = False) -> None:
        """These addresses may no longer hold the same code, or any."""
        start, end = start & -PAGE, (end + PAGE - 1) & -PAGE
        hit = [r for r in self._regions if r.area.start < end and start < r.area.end]
        for region in (region for region in hit if region.area.shared or not only_shared):
            area, index = region.area, self._regions.index(region)
            rest = (_part(area, area.start, start), _part(area, end, area.end))
            kept = [
                region._replace(area=part, whole=False) for part in rest if part.start < part.end
            ]
            self._regions[index : index + 1] = kept
            low, high = max(start, area.start), min(end, area.end)
            _drop(self._stable, low, high)
            self._found.clear()
            self.fresh = [other for other in self.fresh if other is not region]
            self._output.code_replaced |= region.file is not None
            self.listener.changed(low, high, None)

    def written_through(self, inode: int | None, *, lasting: bool = False) -> None:
        """Code can now change behind its mapping: in this file, or with None anywhere.

        With `lasting`, that holds for later mappings too. It does not for a file that is merely
        open, as a program often writes a library whole before it loads it.
        """
        self._all_volatile |= inode is None
        hit = [r.area for r in self._regions if inode in (None, r.area.inode) and not r.volatile]
        if inode and (hit or lasting):
            self._writable_files.add(inode)
        for area in hit:
            self.forget(area.start, area.end)

    def discover(self, tid: int, *, fresh: range = range(0)) -> None:
        """Announce the code that has been mapped since the last look.

        What is `fresh` has only just been mapped, so nobody has written to it.
        """
        areas = self._executable_areas(tid)
        for area in areas:
            known = self._region(area.start)
            if known and known.area.end >= area.end:
                continue
            if area.name != b"[vsyscall]" and not self.listener.owns(area.start):
                for part in self._unknown_parts(area):
                    region = self._add(tid, area, part)
                    if region.file and part.start in fresh and part.end - 1 in fresh:
                        self.fresh.append(region)
        if self._watch.filters or self._watch.triggers or self._watch.entries:
            spans = [span for place in self._watch.filters for span in place.spans(areas)]
            self.ranges = b"".join(struct.pack("<QQ", span.start, span.stop) for span in spans)
            self.triggers = {s.start for place in self._watch.triggers for s in place.spans(areas)}
            ends = {end for span in spans for end in (span.start, span.stop)}
            entries = {
                s.start: how for place, how in self._watch.entries for s in place.spans(areas)
            }
            self.hooks = self.hooks._replace(entries=entries)
            self.boundaries = sorted(ends | self.triggers | entries.keys())

    def find(self, pattern: bytes) -> int:
        """An executable address that holds these bytes, in the vdso if they are there."""
        if pattern in self._found:
            return self._found[pattern]
        for region in sorted(self._regions, key=lambda region: region.area.name != b"[vdso]"):
            size = min(region.area.end - region.area.start, 4 << 20)
            if (at := self.read(region.area.start, size).find(pattern)) >= 0:
                if not region.volatile:
                    self._found[pattern] = region.area.start + at
                return region.area.start + at
        raise OSError(errno.ENOEXEC, "its code has no syscall instruction")

    def _executable_areas(self, tid: int) -> list[procfs.Area]:
        """The open file tells nothing once the thread that it was opened for has exited."""
        with contextlib.suppress(ProcessLookupError):
            self._maps.seek(0)
            if maps := self._maps.readall():
                return procfs.parse_executable_areas(maps)
        try:
            return procfs.executable_areas(tid)
        except FileNotFoundError as error:
            raise ProcessLookupError from error

    def _open(self, tid: int) -> None:
        """These stay readable if the process later makes itself undumpable."""
        self._maps = io.FileIO(f"/proc/{tid}/maps")
        self._memory = os.open(f"/proc/{tid}/mem", os.O_RDWR)

    def _region(self, address: int) -> Region | None:
        index = bisect_right(self._regions, address, key=_start) - 1
        return (
            self._regions[index] if index >= 0 and address < self._regions[index].area.end else None
        )

    def _unknown_parts(self, area: procfs.Area) -> list[procfs.Area]:
        parts, start = [], area.start
        first = max(0, bisect_right(self._regions, start, key=_start) - 1)
        for region in self._regions[first:]:
            if region.area.start >= area.end:
                break
            parts.append(_part(area, start, region.area.start))
            start = max(start, region.area.end)
        return [part for part in (*parts, _part(area, start, area.end)) if part.start < part.end]

    def _add(self, tid: int, area: procfs.Area, part: procfs.Area) -> Region:
        lasting = area.is_file and area.inode not in self._writable_files
        # A file that may change is announced too, for its names. Its pages are saved as they run.
        named = self._files.open(tid, area) if area.is_file or area.is_memfd else None
        file, born = named if lasting else None, 0
        if named or area.name == b"[vdso]" or is_jitdump(os.fsdecode(area.name)):
            born = self._output.mapped(self.pids, part, named.build_id if named else None)
            _drop(self._saved, part.start, part.end)
        aliased = area.shared or (area.inode != 0 and not file)
        volatile = bool(area.prot & mmap.PROT_WRITE) or aliased or self._all_volatile
        region = Region(part, born, file, volatile, part == area)
        self._regions.insert(bisect_right(self._regions, part.start, key=_start), region)
        self.listener.found(part.start, part.end)
        return region


def _start(region: Region) -> int:
    return region.area.start


def _part(area: procfs.Area, start: int, end: int) -> procfs.Area:
    if start == area.start and end == area.end:
        return area
    return area._replace(start=start, end=end, offset=area.offset + start - area.start)


def pages_within(pages: Collection[int], start: int, end: int) -> list[int]:
    """The keys of `pages` in a range, however large either is."""
    if (end - start) // PAGE < len(pages):
        return [address for address in range(start, end, PAGE) if address in pages]
    return [address for address in pages if start <= address < end]


def _drop(pages: dict[int, Page], start: int, end: int) -> None:
    for address in pages_within(pages, start, end):
        del pages[address]
