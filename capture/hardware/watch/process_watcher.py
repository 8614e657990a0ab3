"""Tells us at once what the target maps and starts, whoever is writing the recording.

The recording's own records arrive in batches, or only inside perf's file. These come from an
event of our own, which wakes us for each.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ptcap.capture.hardware.ring_sizes import Sizes
from ptcap.capture.hardware.rings import Pieces, Rings
from ptcap.capture.host.perf_event import PERF_COUNT_SW_DUMMY, PERF_TYPE_SOFTWARE
from ptcap.capture.target.procfs import Area
from ptcap.reader.perfdata.event_attr import EventAttr, Flag
from ptcap.reader.perfdata.framing import HEADER, RecordType
from ptcap.reader.perfdata.records import INODE, MISC_COMM_EXEC, MMAP2, TASK, TASK_ID

_SIZES = Sizes(data=2 * mmap.PAGESIZE, aux=0)
_WATCH = Flag.MMAP | Flag.MMAP2 | Flag.TASK | Flag.COMM | Flag.COMM_EXEC | Flag.SAMPLE_ID_ALL
_SAMPLE_TIME, _TIME = 1 << 2, struct.Struct("<Q")


class Mapped(NamedTuple):
    time: int
    pid: int
    tid: int
    area: Area


class Started(NamedTuple):
    """A new thread or process."""

    time: int
    pid: int
    tid: int
    parent_pid: int
    parent_tid: int


class Ended(NamedTuple):
    """The kernel has removed a thread's events: as it exits, or as it gains privileges."""

    time: int
    pid: int
    tid: int


class Execed(NamedTuple):
    time: int
    pid: int


class Lost(NamedTuple):
    """The ring was full, so there has been news that we lack."""

    time: int


News = Mapped | Started | Ended | Execed | Lost


class ProcessWatcher:
    def __init__(self, threads: Sequence[int], cpus: Sequence[int], *, inherit: bool) -> None:
        """Raises OSError."""
        flags = _WATCH | Flag.USER_ONLY | Flag.WATERMARK | (Flag.INHERIT if inherit else 0)
        attr = EventAttr(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_DUMMY, 0, _SAMPLE_TIME, 0, flags, 1)
        self._rings = Rings(cpus if inherit else [-1], lambda _: _SIZES)
        try:
            for tid in threads:
                with contextlib.suppress(ProcessLookupError):
                    for cpu in self._rings.cpus:
                        self._rings.open(attr, (tid, cpu))
        except OSError:
            self.close()
            raise

    @staticmethod
    def locked_memory(cpus: int) -> int:
        return cpus * _SIZES.locked

    @property
    def descriptors(self) -> list[int]:
        """Empty once the kernel has removed the events of every task."""
        return self._rings.descriptors

    @property
    def has_clock(self) -> bool:
        """Whether the kernel says how to turn the trace's timestamps into those of records."""
        return any(ring.clock() for ring in self._rings)

    def news(self) -> list[News]:
        """What has happened since the last call, in order."""
        news: list[News] = []

        def parse(pieces: Pieces) -> None:
            news.extend(_parse(b"".join(pieces)))

        self._rings.forget_ended()
        for ring in self._rings:
            ring.take_records(parse)
        return sorted(news, key=lambda item: item.time)

    def close(self) -> None:
        self._rings.close()


def _parse(records: bytes) -> Iterator[News]:
    end = 0
    while end < len(records):
        kind, misc, size = HEADER.unpack_from(records, end)
        body, end = end + HEADER.size, end + size
        (time,) = _TIME.unpack_from(records, end - _TIME.size)
        if kind == RecordType.MMAP2:
            pid, tid, start, length, offset, file, prot, flags = MMAP2.unpack_from(records, body)
            major, minor, inode, _ = INODE.unpack(file)
            name = records[body + MMAP2.size : end].partition(b"\0")[0]
            name, offset = (b"", 0) if name == b"//anon" else (name, offset)
            shared, device = bool(flags & mmap.MAP_SHARED), os.makedev(major, minor)
            area = Area(start, start + length, prot, shared, offset, device, inode, name)
            yield Mapped(time, pid, tid, area)
        elif kind == RecordType.FORK:
            pid, parent_pid, tid, parent_tid, _ = TASK.unpack_from(records, body)
            yield Started(time, pid, tid, parent_pid, parent_tid)
        elif kind == RecordType.LOST:
            yield Lost(time)
        elif kind == RecordType.EXIT:
            pid, _, tid, *_ = TASK.unpack_from(records, body)
            yield Ended(time, pid, tid)
        elif kind == RecordType.COMM and misc & MISC_COMM_EXEC:
            yield Execed(time, TASK_ID.unpack_from(records, body)[0])
