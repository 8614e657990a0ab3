"""Where the translation cache is, and whether this user may trust it."""

from __future__ import annotations

import contextlib
import os
import stat

LIMIT = 1 << 30  # bytes
_FOLDER = "translations"


def path() -> str:
    """$PTCAP_CACHE, or else `ptcap` in the XDG cache folder."""
    if chosen := os.environ.get("PTCAP_CACHE"):
        return os.path.abspath(chosen)
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.cache")
    if not _may_create(base):  # as under a sudo that has kept the environment
        import pwd

        with contextlib.suppress(KeyError):
            base = os.path.join(pwd.getpwuid(os.geteuid()).pw_dir, ".cache")
    return os.path.join(base, "ptcap")


def open_folder(*, create: bool) -> int:
    """A descriptor for the folder of translations. Raises OSError unless it is ours alone.

    What is in there gets run, so nobody else may be able to put anything there.
    """
    cache = path()
    if create and not os.path.isdir(cache) and _may_create(cache):
        os.makedirs(cache, mode=0o700, exist_ok=True)
    parent = os.open(cache, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if os.fstat(parent).st_uid != os.geteuid():
            raise PermissionError(0, "it belongs to another user")
        if create:
            with contextlib.suppress(FileExistsError):
                os.mkdir(_FOLDER, 0o700, dir_fd=parent)
        folder = os.open(_FOLDER, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    finally:
        os.close(parent)
    if not is_private(os.fstat(folder)):
        os.close(folder)
        raise PermissionError(0, "another user can write to it")
    return folder


def is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def files(folder: int) -> list[tuple[str, os.stat_result]]:
    """The folder's files, the least recently used first."""
    found = []
    for name in os.listdir(folder):
        with contextlib.suppress(FileNotFoundError):
            found.append((name, os.stat(name, dir_fd=folder, follow_symlinks=False)))
    return sorted(found, key=lambda file: file[1].st_mtime_ns)


def _may_create(folder: str) -> bool:
    """Whether the nearest folder that exists is ours, or everybody's like /tmp."""
    while not os.path.exists(folder) and folder != (folder := os.path.dirname(folder)):
        pass
    try:
        status = os.stat(folder)
    except OSError:
        return False
    return status.st_uid == os.geteuid() or bool(status.st_mode & stat.S_ISVTX)
