"""Checking a session's files against their checksums."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ptcap.reader.files import checksum_of
from ptcap.reader.problems import Problem
from ptcap.reader.session import layout
from ptcap.reader.session.directory import Session


class _FileEntry(NamedTuple):
    file: str
    size: int
    crc32: int


def _entries(session: Session) -> list[_FileEntry]:
    entries = session._rows(_FileEntry, session._manifest.get("files"))
    for entry in entries:
        layout.check_name(entry.file, session.path / layout.MANIFEST)
    return entries


def files_of(session: Session) -> set[str]:
    """The names of the files that make up a session."""
    return {layout.MANIFEST, *(entry.file for entry in _entries(session))}


def find_damage(
    session: Session, progress: Callable[[int, int | None], None] | None = None
) -> list[Problem]:
    """A `missing-file`, `cut-file` or `altered-file` problem for each file that changed."""
    from concurrent.futures import ThreadPoolExecutor

    manifest, entries = session._manifest, _entries(session)
    problems = []
    if manifest.get("crc32") != layout.manifest_checksum(manifest):
        problems.append(_problem("altered", layout.MANIFEST, "does not match its checksum"))
    done, total = 0, sum(entry.size for entry in entries)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda entry: _check(session, entry), entries)
        for entry, problem in zip(entries, results, strict=True):
            problems += [problem] if problem else []
            done += entry.size
            if progress:
                progress(done, total)
    return problems


def _check(session: Session, entry: _FileEntry) -> Problem | None:
    try:
        size, crc32 = checksum_of(session.path / entry.file)
    except FileNotFoundError:
        return _problem("missing", entry.file, "is missing")
    except OSError as error:
        return _problem("missing", entry.file, f"cannot be read ({error.strerror})")
    if size != entry.size:
        kind = "cut" if size < entry.size else "altered"
        return _problem(kind, entry.file, f"has {size:,} bytes, not {entry.size:,}")
    if crc32 != entry.crc32:
        return _problem("altered", entry.file, f"has CRC-32 {crc32:08x}, not {entry.crc32:08x}")
    return None


def _problem(kind: str, name: str, fault: str) -> Problem:
    stream = name if name.startswith(f"{layout.TRACE}/") else None
    return Problem(f"{kind}-file", f"{name} {fault}", stream, remedy=layout.RESTORE)
