"""The memory of a stopped process, without what ptcap has mapped in it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from functools import cached_property

from ptcap.capture.target import procfs


class Memory:
    def __init__(self, tid: int, ours: Sequence[range]) -> None:
        self.tid, self._ours = tid, ours
        self._descriptor: int | None = None

    @cached_property
    def areas(self) -> list[procfs.Area]:
        """In order of address. There are none if they may not be read."""
        with contextlib.suppress(OSError):
            areas = map(procfs.parse_area, procfs.read(self.tid, "maps").splitlines())
            return [area for area in areas if self.is_own(area)]
        return []

    def is_own(self, area: procfs.Area) -> bool:
        return not any(area.start in span for span in self._ours)

    def open(self) -> int:
        """Raises OSError."""
        if self._descriptor is None:
            self._descriptor = os.open(f"/proc/{self.tid}/mem", os.O_RDONLY)
        return self._descriptor

    def read(self, address: int, size: int) -> bytes:
        """As much of it as can be read."""
        try:
            return os.pread(self.open(), size, address)
        except (OSError, OverflowError):
            return b""

    def read_mapped(self, address: int, size: int) -> bytes:
        """Only as far as there are mappings, since a read just below the stack makes it grow."""
        end = address
        for area in self.areas:
            end = area.end if area.start <= end < area.end else end
        return self.read(address, min(size, end - address))

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
