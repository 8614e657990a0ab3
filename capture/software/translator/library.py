"""The shared units and the spare memory that a supervisor has for all its recordings."""

from __future__ import annotations

import errno
import os
import resource
import time
from bisect import bisect_left, bisect_right
from typing import NamedTuple

from ptcap.capture.software.code.address_space import Region, Space
from ptcap.capture.software.code.mapped_files import MappedFile
from ptcap.capture.software.output.worker import Meanwhile
from ptcap.capture.software.translator.disk_cache import DiskCache
from ptcap.capture.software.translator.process_memory import MemoryPool
from ptcap.capture.software.translator.shared_unit import Read, Shape, SharedUnit

# The least recently bound make way beyond these. A process that uses one keeps it alive.
_MOST_UNITS, _MOST_BYTES = 256, 512 << 20
_LOW = 1 << 31
_AT_REST = 60 * 10**9  # nanoseconds after a file's last change, by when another would show


class _Held(NamedTuple):
    unit: SharedUnit
    name: str  # in the cache on disk
    checked: MappedFile | None = None  # which was at rest, and had the unit's code


class Library:
    """Two files never share a unit here, since a page that one adds could differ in the other."""

    def __init__(self, disk: DiskCache | None) -> None:
        self.pool = MemoryPool()
        self._disk = disk
        self._most_alive = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8  # each has two files
        self._units: dict[tuple[object, Shape], _Held] = {}

    def unit_for(
        self, space: Space, region: Region, meanwhile: Meanwhile, *, is_tight: bool
    ) -> tuple[SharedUnit, Read]:
        """For a whole mapping of a file, or the vdso. Raises OSError if there is no memory."""
        identity, read = _source(space, region)
        key = identity, _shape(space, region, is_tight)
        if key not in self._units and len(SharedUnit.alive) >= self._most_alive:
            raise OSError(errno.EMFILE, "too many units are in use")
        held = self._units.pop(key, None)
        is_known = held is not None
        if held and held.unit.full:
            held = _Held(SharedUnit(key[1]), held.name)
        elif not (held and (_is_checked(held, region.file) or held.unit.matches(read))):
            name = self._disk.name_for(key[1], read) if self._disk else ""
            unit = self._disk and self._disk.load(name, key[1], meanwhile)
            held = _Held(unit if unit and unit.matches(read) else SharedUnit(key[1]), name)
        is_at_rest = region.file and region.file.changed < time.time_ns() - _AT_REST
        self._units[key] = held._replace(checked=region.file if is_at_rest else None)
        if len(self._units) > 1 and not is_known:
            self._make_way()
        return held.unit, read

    def save(self) -> None:
        for held in self._units.values():
            self._save(held)

    def _save(self, held: _Held) -> None:
        if self._disk:
            self._disk.save(held.name, held.unit)

    def _make_way(self) -> None:
        size = sum(held.unit.used for held in self._units.values())
        while len(self._units) > min(_MOST_UNITS, self._most_alive // 2) or size > _MOST_BYTES:
            oldest = self._units.pop(next(iter(self._units)))
            size -= oldest.unit.used
            self._save(oldest)


def can_be_shared(region: Region) -> bool:
    is_lasting = region.file is not None or region.area.name == b"[vdso]"
    size = region.area.end - region.area.start
    return is_lasting and region.whole and not region.volatile and size < _LOW


def _is_checked(held: _Held, file: MappedFile | None) -> bool:
    """Whether this recording has compared the file already, and the kernel has seen no change."""
    if file is None or held.checked is not file:
        return False
    return os.fstat(file.descriptor).st_ctime_ns == file.changed


def _source(space: Space, region: Region) -> tuple[object, Read]:
    """What tells this code from any other, and how to read it."""
    area = region.area
    if not (file := region.file):
        code = space.read(area.start, area.end - area.start)
        return code, lambda size, offset: code[offset : offset + size]
    status = os.fstat(file.descriptor)
    identity = status.st_dev, status.st_ino, area.offset
    return identity, lambda size, offset: os.pread(file.descriptor, size, area.offset + offset)


def _shape(space: Space, region: Region, is_tight: bool) -> Shape:
    start, end = region.area.start, region.area.end
    boundaries, entries = space.boundaries, sorted(space.hooks.entries.items())
    inside = boundaries[bisect_right(boundaries, start) : bisect_left(boundaries, end)]
    return Shape(
        size=end - start,
        fixed_at=start if end < _LOW else 0,
        is_tight=is_tight,
        boundaries=tuple(address - start for address in inside),
        triggers=tuple(sorted(at - start for at in space.triggers if start <= at < end)),
        entries=tuple((at - start, recipe) for at, recipe in entries if start <= at < end),
        results=space.hooks.results,
    )
