"""Which of a process's memory goes into its core, and in what order when not all of it fits.

As in the kernel's cores, what a file holds unchanged is left to that file, and memory that is
marked MADV_DONTDUMP or belongs to a device is left out.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import re
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from ptcap.capture.crash.causes import by_name
from ptcap.capture.crash.memory import Memory
from ptcap.capture.target import procfs
from ptcap.capture.target.ptrace import Registers

PAGE = mmap.PAGESIZE
_NEWEST_FRAMES = 64 << 10
_PAGES_AT_ONCE = 1 << 18
_HEADING = re.compile(rb"(?m)^(?=[0-9a-f]+-[0-9a-f]+ )")
_IN_USE = re.compile(rb"[\x40-\xff]+")  # the top byte of pagemap's entries: present, or swapped


class Saved(Enum):
    NOTHING = auto()  # a file has it, or it is all zeros
    HEADER = auto()  # its first page, by which a debugger knows an ELF file
    TOUCHED = auto()  # pages that are in use; the others are zeros
    ALL = auto()


class Mapped(NamedTuple):
    area: procfs.Area
    saved: Saved
    weight: int  # about how many bytes it will take


def mappings(memory: Memory) -> list[Mapped]:
    """Those that a core may describe, by address. Raises OSError."""
    found = []
    for text in filter(None, _HEADING.split(procfs.read(memory.tid, "smaps"))):
        heading, _, rest = text.partition(b"\n")
        area, facts = procfs.parse_area(heading), procfs.parse_fields(rest.decode())
        flags = set(facts.get("VmFlags", "").split())
        is_hidden = not flags.isdisjoint(("dd", "io", "pf")) and area.name != b"[vdso]"
        if memory.is_own(area) and not is_hidden and area.name != b"[vsyscall]":
            written = sum(int(facts.get(key, "0").split()[0]) for key in ("Anonymous", "Swap"))
            saved = _what_to_save(area, written > 0 or "ht" in flags, memory)
            sizes = {Saved.ALL: area.end - area.start, Saved.TOUCHED: written << 10}
            found.append(Mapped(area, saved, sizes.get(saved, 0)))
    return found


def _what_to_save(area: procfs.Area, is_written: bool, memory: Memory) -> Saved:
    if not area.inode and area.name != b"[vdso]":
        return Saved.TOUCHED if is_written else Saved.NOTHING
    if is_written or not has_file(area):
        return Saved.ALL
    if area.prot & mmap.PROT_WRITE and not area.shared:
        return Saved.ALL  # only a core can say that a program's data is still as it began
    is_header = not area.offset and area.prot and memory.read(area.start, 4) == b"\x7fELF"
    return Saved.HEADER if is_header else Saved.NOTHING


def has_file(area: procfs.Area) -> bool:
    """Whether a debugger can find the mapped file."""
    return area.is_file and not area.name.endswith(b" (deleted)")


def in_order(
    mapped: Sequence[Mapped], hints: Sequence[Registers]
) -> Iterator[tuple[Mapped, range]]:
    """Each address once: first the newest frames and what registers point to, then the lightest."""
    wanted = [range(each.rsp - PAGE, each.rsp + _NEWEST_FRAMES) for each in hints[:4]]
    wanted += [range(at, at + PAGE) for each in hints[:4] for at in by_name(each).values()]
    taken: dict[Mapped, list[range]] = {}
    for span in wanted:
        for each in mapped:
            start = max(span.start & -PAGE, each.area.start)
            end = min(span.stop + PAGE - 1 & -PAGE, each.area.end)
            if start < end and each.weight > _NEWEST_FRAMES:
                for part in list(_without(range(start, end), taken.setdefault(each, []))):
                    taken[each].append(part)
                    yield each, part
    for each in sorted(mapped, key=lambda each: each.weight):
        for part in _without(range(each.area.start, each.area.end), taken.get(each, [])):
            yield each, part


def _without(span: range, others: Sequence[range]) -> Iterator[range]:
    start = span.start
    for other in sorted(others, key=lambda other: other.start):
        if start < min(other.start, span.stop):
            yield range(start, min(other.start, span.stop))
        start = max(start, other.stop)
    if start < span.stop:
        yield range(start, span.stop)


def touched(tid: int, span: range) -> Iterator[range]:
    """The runs of anonymous pages that may not be zeros. Reading the others would allocate them."""
    start = span.start
    with contextlib.suppress(OSError), open(f"/proc/{tid}/pagemap", "rb", buffering=0) as pagemap:
        while start < span.stop:
            count = min((span.stop - start) // PAGE, _PAGES_AT_ONCE)
            if not (entries := os.pread(pagemap.fileno(), 8 * count, start // PAGE * 8)):
                break
            for run in _IN_USE.finditer(entries[7::8]):
                yield range(start + run.start() * PAGE, start + run.end() * PAGE)
            start += len(entries) // 8 * PAGE
    if start < span.stop:
        yield range(start, span.stop)
