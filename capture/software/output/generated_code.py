"""The versions of code that no file holds, on their way into the session."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ptcap.reader.build.origin import SavedCode

_FILE = "images/generated.bin"
_FEW_VERSIONS = 1024  # that are not worth sorting out


class Version(NamedTuple):
    """A page of code, which decoders know from the TSC `born`, or from the record's `time`."""

    born: int
    time: int
    pids: tuple[int, ...]
    address: int
    code: bytes
    names_size: int | None  # how long the process's perf map was


class GeneratedCode:
    """Saves each version at once. For the flight recorder, it holds them until a snapshot."""

    def __init__(self, directory: Path, announce: Callable[[Version], None], hold: bool) -> None:
        self.saved: list[SavedCode] = []
        self.size = 0
        self._directory, self._announce, self._hold = directory, announce, hold
        self._held: dict[int, Version] = {}
        self._neighbours: dict[int, set[int]] = {}
        self._most = _FEW_VERSIONS
        self._names_sizes: dict[int, int] = {}

    @property
    def crowded(self) -> bool:
        """Whether it is time for `keep_only`."""
        return len(self._held) > self._most

    def add(self, version: Version) -> None:
        if self._hold:
            self._held[version.born] = version
        else:
            self._save(version)

    def join(self, born: int, older: int) -> None:
        """A block that is known by one birth runs into a page that has an older one."""
        if self._hold:
            self._neighbours.setdefault(born, set()).add(older)

    def keep_only(self, births: Iterable[int]) -> None:
        kept = self._with_neighbours(births)
        self._held = {born: self._held[born] for born in kept & self._held.keys()}
        self._neighbours = {born: self._neighbours[born] for born in kept & self._neighbours.keys()}
        self._most = 2 * len(self._held) + _FEW_VERSIONS

    def save_held(self, births: Iterable[int]) -> None:
        for born in sorted(self._with_neighbours(births) & self._held.keys()):
            self._save(self._held.pop(born))

    def _with_neighbours(self, births: Iterable[int]) -> set[int]:
        found = set(births)
        return found.union(*(self._neighbours.get(born, ()) for born in found))

    def _save(self, version: Version) -> None:
        self._append(_FILE, version.code)
        place = (version.address, len(version.code), version.time)
        self.saved += [SavedCode(pid, *place, _FILE, self.size) for pid in version.pids]
        self.size += len(version.code)
        self._announce(version)
        pid, size = version.pids[0], version.names_size
        if size is not None and size != self._names_sizes.get(pid):
            self._names_sizes[pid] = size
            self._append(f"images/perf-{pid}.sizes", b"%d %d\n" % (version.time, size))

    def _append(self, name: str, data: bytes) -> None:
        if not self.size:
            (self._directory / name).parent.mkdir(exist_ok=True)
        with open(os.path.join(self._directory, name), "ab") as file:
            file.write(data)
