"""Each thread's packets: written as they come, or kept in a ring for the flight recorder.

Unlike those of the hardware, snapshots do not overlap.
"""

from __future__ import annotations

import mmap
from collections import deque
from collections.abc import Callable, Iterator, Set
from typing import NamedTuple

from ptcap.capture.software.output import _native
from ptcap.capture.software.output.log import Entries
from ptcap.capture.software.output.side_files import Beside, SideFiles
from ptcap.reader.model import PSB

_ENDED_RINGS = 256  # threads that have exited, and whose last moments are still kept
_BUFFER = 1 << 20
_VALUES_FOR_A_BYTE = 8  # of a ring, beyond which its oldest packets go with their values
_NO_BIRTHS: frozenset[int] = frozenset()
_NO_VALUES = bytearray()


class Chunk(NamedTuple):
    """Packets that belong at `offset` of a thread's stream, which is perf's queue `idx`."""

    pid: int
    tid: int
    idx: int
    offset: int
    packets: bytes | memoryview


class _Ring:
    """The newest packets, each lot with its records and the births of its generated code."""

    def __init__(self) -> None:
        self.lots: deque[tuple[bytes, Beside, Set[int]]] = deque()
        self.size = self.values = 0
        self.births: Set[int] = _NO_BIRTHS  # of the last entries, whose block may be unfinished

    def add(self, packets: bytes, beside: Beside, births: Set[int], limit: int) -> None:
        self.lots.append((packets, beside, births))
        self.size += len(packets)
        self.values += len(beside.values)
        while True:
            packets, beside, _ = self.lots[0]
            size, values = self.size - len(packets), self.values - len(beside.values)
            is_crowded = values >= _VALUES_FOR_A_BYTE * limit and size >= 2 * _native.PSB_PERIOD
            if size < limit and not is_crowded:
                return
            self.lots.popleft()
            self.size, self.values = size, values


class _Stream:
    __slots__ = ("encoder", "idx", "pid", "ring", "size", "stored", "values")

    def __init__(self, idx: int, pid: int) -> None:
        self.idx, self.pid = idx, pid
        self.size = 0  # of all that has been encoded
        self.stored = 0  # bytes of snapshots
        self.encoder: bytearray | None = None
        self.values = _NO_VALUES  # the rest of its state
        self.ring: _Ring | None = None


class Streams:
    """Encodes logs into chunks, for `write`."""

    def __init__(
        self,
        write: Callable[[Chunk], None],
        beside: SideFiles,
        settings: tuple[bool, bool, bool],
        last: int | None,
        *,
        has_values: bool = False,
    ) -> None:
        """`settings` are the arguments of `new_encoder`, and `last` the size of each ring."""
        self._write = write
        self._beside = beside
        self._values_size = _native.VALUES_SIZE * has_values
        self._settings = settings
        self._last = last
        self._streams: dict[int, _Stream] = {}
        self._ended: deque[_Stream] = deque()
        self._buffer = memoryview(mmap.mmap(-1, _BUFFER, mmap.MAP_PRIVATE))  # untouched until used

    def add(self, pid: int, tid: int, entries: Entries, ranges: bytes, has_births: bool) -> None:
        if (stream := self._streams.get(tid)) is None:
            stream = self._streams[tid] = _Stream(len(self._streams), pid)
        if self._last is None:
            for packets, beside in self._encode(stream, entries, ranges):
                if packets:
                    self._write(Chunk(pid, tid, stream.idx, stream.size - len(packets), packets))
                self._beside.append(tid, beside)
            return
        ring = stream.ring = stream.ring or _Ring()
        own = _native.births_in(entries) if has_births else _NO_BIRTHS
        births, ring.births = own | ring.births, own or ring.births
        for packets, beside in self._encode(stream, entries, ranges):
            ring.add(bytes(packets[-self._last :]), beside, births, self._last)

    def end(self, tid: int) -> None:
        """The thread is gone. Another that gets its id continues its stream."""
        if stream := self._streams.get(tid):
            stream.encoder, stream.values = None, _NO_VALUES
            self._ended.append(stream)
            if len(self._ended) > _ENDED_RINGS and (old := self._ended.popleft()).encoder is None:
                old.ring = None

    def births(self) -> set[int]:
        """Those of all the generated code that the rings' packets can reach."""
        rings = [stream.ring for stream in self._streams.values() if stream.ring]
        lots = (births for ring in rings for *_, births in ring.lots)
        return set[int]().union(*lots, *(ring.births for ring in rings))

    def snapshot(self) -> None:
        """Write out and empty every ring. All threads must be in the kernel, by their logs."""
        assert self._last
        for tid, stream in self._streams.items():
            lots = stream.ring.lots if stream.ring else ()
            newest = b"".join(packets for packets, *_ in lots)[-self._last :]
            stream.ring = stream.encoder = None
            if (start := newest.find(PSB)) >= 0:
                offset = stream.size - (len(newest) - start)
                packets = newest[start:] + bytes(-(len(newest) - start) % 8)  # as perf pads them
                self._write(Chunk(stream.pid, tid, stream.idx, offset, packets))
                beside = Beside(*map(b"".join, zip(*(lot[1] for lot in lots), strict=True)))
                self._beside.append(tid, beside.moved(offset, stream.stored))
                stream.stored += len(packets)

    def _encode(
        self, stream: _Stream, entries: Entries, ranges: bytes
    ) -> Iterator[tuple[memoryview, Beside]]:
        """Each lot of packets takes the place of the one before."""
        if stream.encoder is None:
            stream.encoder = _native.new_encoder(*self._settings, stream.size)
            stream.values = bytearray(self._values_size)
        rest = memoryview(entries)
        while rest:
            taken, size, pointers, values = _native.encode(
                stream.encoder, rest, ranges, self._buffer, stream.values
            )
            rest, stream.size = rest[taken:], stream.size + size
            if size or values:
                yield self._buffer[:size], Beside(pointers, values)
