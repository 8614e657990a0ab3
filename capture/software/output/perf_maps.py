"""Follows the perf maps of traced compilers, which may give one address several names in turn."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from mmap import PAGESIZE

from ptcap.elf.jit_logs import read_perf_map

_MOST_READ = 1 << 20  # bytes at a time


class _Map:
    def __init__(self) -> None:
        self.read = 0  # bytes, which end with a line
        self.names: dict[int, str] = {}  # by address
        self.renamed: set[int] = set()  # pages


class PerfMaps:
    def __init__(self) -> None:
        self._maps: dict[int, _Map] = defaultdict(_Map)

    def size(self, pid: int) -> int | None:
        """Which tells the names that have been given by now."""
        try:
            return os.lstat(f"/tmp/perf-{pid}.map").st_size
        except OSError:
            return None

    def take_renamed(self, pid: int, page: int) -> bool:
        """Whether a function there has a new name, so that even the same bytes are new code."""
        if not (size := self.size(pid)):
            return False
        known = self._maps[pid]
        if size > known.read:
            with contextlib.suppress(OSError):
                _read_on(pid, known)
        is_renamed = page in known.renamed
        known.renamed.discard(page)
        return is_renamed


def _read_on(pid: int, known: _Map) -> None:
    descriptor = os.open(f"/tmp/perf-{pid}.map", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        text = os.pread(descriptor, _MOST_READ, known.read)
    finally:
        os.close(descriptor)
    lines = text[: text.rfind(b"\n") + 1]
    known.read += len(lines) if len(text) < _MOST_READ or lines else len(text)
    for entry in read_perf_map(lines):
        if known.names.get(entry.address, entry.name) != entry.name:
            known.renamed.add(entry.address & -PAGESIZE)
        known.names[entry.address] = entry.name
