"""The folder of a recording that was cut off before it became a session.

A recording's hidden folder holds a note, and is locked for as long as its supervisor lives. One
that is found unlocked gets a visible name, and `extract` makes a session of it.
"""

import contextlib
import fcntl
import json
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from ptcap.reader.files import open_regular
from ptcap.reader.session import layout
from ptcap.reader.session.staging import hand_to_sudo_user, remove, rename_numbered

NOTE = "unfinished.json"
_HIDDEN = re.compile(r"\.ptcap-[0-9a-f]{12}")
_STALE = 24 * 3600  # seconds, after which an untouched folder with no note is nobody's
_LONGEST_NOTE = 16 << 20  # above the kernel's limit on a command's arguments


class Note(NamedTuple):
    """What only a finished recording would say."""

    backend: str
    argv: list[str]
    pid: int
    hostname: str
    kernel_release: str
    ring_offsets: bool  # as for `Origin`


def claim(folder: Path, backend: str, argv: list[str], pid: int, *, ring_offsets: bool) -> int:
    """Mark a folder as a recording under way, until the returned descriptor is closed."""
    lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    with contextlib.suppress(OSError):  # where nothing can be locked, nothing is cleared
        fcntl.flock(lock, fcntl.LOCK_EX)
        note = Note(backend, argv, pid, os.uname().nodename, os.uname().release, ring_offsets)
        (folder / NOTE).write_text(json.dumps(note._asdict()))
    return lock


def read_note(folder: Path) -> Note | None:
    """None unless the folder has a sound one."""
    with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
        with open_regular(folder / NOTE) as file:
            note = Note(**json.loads(file.read(_LONGEST_NOTE)))
        texts = [note.backend, note.hostname, note.kernel_release, *note.argv]
        if type(note.pid) is int and type(note.argv) is list and set(map(type, texts)) == {str}:
            return note
    return None


def rescue(folder: Path) -> Path | None:
    """Give the folder a visible name and return that, or delete it if nothing was recorded."""
    try:
        os.lstat(folder / layout.PERF_DATA)
    except OSError:
        remove(folder)
        return None
    hand_to_sudo_user(folder)
    try:
        return rename_numbered(folder, folder.with_name("ptcap-unfinished"))
    except OSError:
        return folder


def how_to_recover(folder: Path) -> str:
    import shlex

    return f"make a session of what was recorded with `ptcap extract {shlex.quote(str(folder))}`"


def clear_stale(directory: Path) -> list[Path]:
    """Deal with this user's hidden folders that nobody is at work in. Returns those rescued."""
    rescued = []
    with contextlib.suppress(OSError):
        for name in filter(_HIDDEN.fullmatch, os.listdir(directory)):
            with contextlib.suppress(OSError):
                rescued.append(_clear(directory / name))
    return [folder for folder in rescued if folder]


def _clear(folder: Path) -> Path | None:
    lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        status, note = os.fstat(lock), read_note(folder)
        if status.st_uid != os.geteuid() or (note and note.hostname != os.uname().nodename):
            return None  # on a shared disk, another machine's lock may not show here
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if note or time.time() - status.st_ctime > _STALE:
            return rescue(folder)
        return None
    finally:
        os.close(lock)
