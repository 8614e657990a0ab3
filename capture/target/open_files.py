"""Holds the files that the target maps, as they may be gone by the time that they are saved."""

from __future__ import annotations

import contextlib
import os
import resource

from ptcap.capture.target import procfs

MAX_ROOTS = 32


class OpenFiles:
    """Owns its descriptors, until `close`."""

    def __init__(self) -> None:
        self._descriptors: dict[tuple[bytes, int, int], int] = {}
        self.roots: dict[str, int] = {}
        """By mapped name, the root directory of its process, where that is not ours."""
        self._views: dict[tuple[int, ...], list[int]] = {}  # a root and its mount namespace
        self._limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2

    def open(self, tid: int, area: procfs.Area) -> int | None:
        """A descriptor for the file that the thread has mapped there, or None if out of reach."""
        key = (area.name, area.device, area.inode)
        is_new = key not in self._descriptors and len(self._descriptors) < self._limit
        if is_new and (descriptor := procfs.open_area(tid, area)) is not None:
            self._descriptors[key] = descriptor
            with contextlib.suppress(OSError):
                self._hold_root(tid, os.fsdecode(area.name))
        return self._descriptors.get(key)

    def by_name(self) -> dict[str, list[int]]:
        """Several files have one name if it was replaced, or is also used in a container."""
        files: dict[str, list[int]] = {}
        for (name, _, _), descriptor in self._descriptors.items():
            files.setdefault(os.fsdecode(name), []).append(descriptor)
        return files

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
        self.roots.clear()
        while self._views:
            for descriptor in self._views.popitem()[1]:
                os.close(descriptor)

    def _hold_root(self, tid: int, name: str) -> None:
        """For a container's debug files. Its mounts last while its namespace is held."""
        view = _view_of(tid)
        if view not in self._views and view != _view_of(os.getpid()):
            held = self._views[view] = []
            if len(self._views) <= MAX_ROOTS:
                held.append(os.open(f"/proc/{tid}/root", os.O_PATH))
                held.append(os.open(f"/proc/{tid}/ns/mnt", os.O_RDONLY))
        if self._views.get(view):
            self.roots.setdefault(name, self._views[view][0])


def _view_of(tid: int) -> tuple[int, ...]:
    root = os.stat(f"/proc/{tid}/root")
    return root.st_dev, root.st_ino, os.stat(f"/proc/{tid}/ns/mnt").st_ino
