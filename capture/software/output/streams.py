"""Each thread's packets: written as they come, or kept in a ring for the flight recorder.

Unlike those of the hardware, snapshots do not overlap.
"""

from __future__ import annotations

import mmap
from array import array
from collections import deque
from collections.abc import Iterator, Set

from ptcap.capture.software.output import _native
from ptcap.capture.software.output.log import Entries
from ptcap.capture.software.output.side_files import Beside, SideFiles
from ptcap.capture.software.output.trace_stores import Chunk, TraceStore
from ptcap.reader.model import PSB

_ENDED_RINGS = 256  # threads that have exited, and whose last moments are still kept
_BUFFER = 1 << 20
_PAGE_OF_WORDS = 3 * 32
_VALUES_FOR_A_BYTE = 8  # of a ring, beyond which its oldest packets go with their values
_NO_BIRTHS: frozenset[int] = frozenset()
_NO_VALUES = bytearray()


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


class _Retired:
    """What is left of the streams of threads that ended long ago: three words for each id."""

    def __init__(self) -> None:
        self._pages: dict[int, array[int]] = {}

    def put(self, tid: int, stream: _Stream) -> None:
        page, at = divmod(3 * tid, _PAGE_OF_WORDS)
        if page not in self._pages:
            self._pages[page] = array("Q", [0]) * _PAGE_OF_WORDS
        self._pages[page][at : at + 3] = array("Q", (stream.idx + 1, stream.size, stream.stored))

    def get(self, pid: int, tid: int) -> _Stream | None:
        page, at = divmod(3 * tid, _PAGE_OF_WORDS)
        if page not in self._pages or not self._pages[page][at]:
            return None
        stream = _Stream(self._pages[page][at] - 1, pid)
        stream.size, stream.stored = self._pages[page][at + 1 : at + 3]
        return stream


class Streams:
    """Encodes logs into chunks, for the `store`."""

    def __init__(
        self,
        store: TraceStore,
        beside: SideFiles,
        settings: tuple[bool, bool, bool],
        last: int | None,
        *,
        has_values: bool = False,
    ) -> None:
        """`settings` are the arguments of `new_encoder`, and `last` the size of each ring."""
        self._store, self._write = store, store.write
        self._beside = beside
        self._values_size = _native.VALUES_SIZE * has_values
        self._settings = settings
        self._last = last
        self._streams: dict[int, _Stream] = {}
        self._ended: dict[int, None] = {}  # their threads' ids, oldest first
        self._retired = _Retired()
        self._count = 0
        self._buffer = memoryview(mmap.mmap(-1, _BUFFER, mmap.MAP_PRIVATE))  # untouched until used

    def add(self, pid: int, tid: int, entries: Entries, ranges: bytes, has_births: bool) -> None:
        if (stream := self._streams.get(tid)) is None:
            stream = self._streams[tid] = self._open(pid, tid)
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
            self._ended.pop(tid, None)
            self._ended[tid] = None
        if len(self._ended) > _ENDED_RINGS:
            del self._ended[oldest := next(iter(self._ended))]
            if (stream := self._streams.get(oldest)) and stream.encoder is None:
                self._retired.put(oldest, self._streams.pop(oldest))
                self._store.retire(oldest, stream.idx)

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

    def _open(self, pid: int, tid: int) -> _Stream:
        if stream := self._retired.get(pid, tid):
            self._store.revive(stream.idx)
            return stream
        self._count += 1
        return _Stream(self._count - 1, pid)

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
