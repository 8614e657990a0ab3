"""Checking a session's files against their checksums."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ptcap.errors import SessionError
from ptcap.reader.files import Checksum, checksum_of
from ptcap.reader.problems import Problem
from ptcap.reader.session import layout

if TYPE_CHECKING:
    from ptcap.reader.session.directory import Session

Progress = Callable[[int, int | None], None]
_State = tuple[int, int, int, int] | None

# Without these, no stream decodes as it should.
SHARED_FILES = (layout.MANIFEST, layout.MAPS, layout.TASKS, layout.SIDEBAND)
THREADS_FROM = 256 << 20


class _FileEntry(NamedTuple):
    file: str
    size: int
    crc32: int


class Checksums:
    """Each file is read when it is first asked about. What the manifest claims is never trusted."""

    def __init__(self, directory: Path, manifest: dict[str, Any]) -> None:
        source = directory / layout.MANIFEST
        entries = layout.rows(_FileEntry, manifest.get("files"), source)
        self._directory = directory
        self._manifest = manifest
        self._claimed = {layout.check_name(e.file, source): Checksum(*e[1:]) for e in entries}
        self._found: dict[str, tuple[_State, Checksum]] = {}
        self._seen: dict[str, _State] = {}  # by path

    @cached_property
    def fingerprint(self) -> int:
        """Of the manifest. It tells this session from another that takes its place."""
        return layout.manifest_checksum(self._manifest)

    @property
    def names(self) -> list[str]:
        """Of the files that make up the session."""
        return [layout.MANIFEST, *self._claimed]

    def of(self, name: str) -> Checksum | None:
        """The size and the CRC-32 that a file has, or None if it cannot be read."""
        found = self._read(name)
        return None if isinstance(found, str) else found

    def damage_to(self, name: str) -> Problem | None:
        """A `missing-file`, `cut-file` or `altered-file` problem, if the file has changed."""
        if name == layout.MANIFEST:
            is_intact = self._manifest.get("crc32") == self.fingerprint
            return None if is_intact else _problem("altered", name, "does not match its checksum")
        claimed = self._claimed.get(name)
        if not claimed or (found := self._read(name)) == claimed:
            return None
        if isinstance(found, str):
            return _problem("missing", name, found)
        if found.size != claimed.size:
            kind = "cut" if found.size < claimed.size else "altered"
            return _problem(kind, name, f"has {found.size:,} bytes, not {claimed.size:,}")
        return _problem("altered", name, f"has CRC-32 {found.crc32:08x}, not {claimed.crc32:08x}")

    def damage(
        self, names: Iterable[str] | None = None, progress: Progress | None = None
    ) -> list[Problem]:
        """To these files. By default, to all that decoding and exporting read."""
        if names is None:
            unread = layout.PERF_DATA, layout.CORES
            names = (name for name in self.names if name.partition("/")[0] not in unread)
        sizes = {name: self._claimed.get(name, Checksum()).size for name in names}
        problems, done, total = [], 0, sum(sizes.values())
        for name, problem in zip(sizes, _in_threads(self.damage_to, sizes), strict=True):
            problems += [problem] if problem else []
            done += sizes[name]
            if progress:
                progress(done, total)
        return problems

    def watch(self) -> Callable[[], bool]:
        """A quick test of whether the files asked about so far are still as they then were."""
        paths, states = list(self._seen), list(self._seen.values())
        return lambda: list(map(_state_of, paths)) == states

    def _read(self, name: str) -> Checksum | str:
        """Or why it cannot be read."""
        path = f"{self._directory}/{name}"
        state = self._seen[path] = _state_of(path)
        try:
            if name not in self._found or not state or self._found[name][0] != state:
                self._found[name] = state, checksum_of(layout.inside(self._directory, name))
            return self._found[name][1]
        except SessionError:
            return layout.LEADS_OUT
        except FileNotFoundError:
            return "is missing"
        except OSError as error:
            return f"cannot be read ({error.strerror})"


def _state_of(path: str) -> _State:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def find_damage(session: Session, progress: Progress | None = None) -> list[Problem]:
    """To any of a session's files."""
    return session.checksums.damage(session.checksums.names, progress)


def _in_threads(
    check: Callable[[str], Problem | None], sizes: dict[str, int]
) -> Iterable[Problem | None]:
    if sum(sizes.values()) < THREADS_FROM:
        yield from map(check, sizes)
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(4) as pool:
        yield from pool.map(check, sizes)


def _problem(kind: str, name: str, fault: str) -> Problem:
    stream = name if name.startswith(f"{layout.TRACE}/") else None
    return Problem(f"{kind}-file", f"{name} {fault}", stream, remedy=layout.RESTORE)
