"""Holds the files that the target maps, as they may be gone by the time that they are saved."""

from __future__ import annotations

import os
import resource

from ptcap.capture.target import procfs


class OpenFiles:
    """Owns its descriptors, until `close`."""

    def __init__(self) -> None:
        self._descriptors: dict[tuple[bytes, int, int], int] = {}
        self._limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2

    def open(self, tid: int, area: procfs.Area) -> int | None:
        """A descriptor for the file that the thread has mapped there, or None if out of reach."""
        key = (area.name, area.device, area.inode)
        is_new = key not in self._descriptors and len(self._descriptors) < self._limit
        if is_new and (descriptor := procfs.open_area(tid, area)) is not None:
            self._descriptors[key] = descriptor
        return self._descriptors.get(key)

    def by_name(self) -> dict[str, int]:
        return {os.fsdecode(key[0]): held for key, held in reversed(self._descriptors.items())}

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
