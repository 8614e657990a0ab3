"""Each thread's packets: written as they come, or kept in a ring for the flight recorder."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Set
from typing import NamedTuple

from ptcap.capture.software.output import _native
from ptcap.capture.software.output.log import Entries
from ptcap.capture.software.output.stack_pointers import PointerFiles, moved

_PSB = b"\x02\x82" * 8
_ENDED_RINGS = 256  # threads that have exited, and whose last moments are still kept
_BUFFER = 1 << 20
_NO_BIRTHS: frozenset[int] = frozenset()


class Chunk(NamedTuple):
    """Packets that belong at `offset` of a thread's stream, which is perf's queue `idx`."""

    pid: int
    tid: int
    idx: int
    offset: int
    packets: bytes | memoryview


class _Ring:
    """The newest packets, each lot with its stack pointers and the births of its generated code."""

    def __init__(self) -> None:
        self.lots: deque[tuple[bytes, bytes, Set[int]]] = deque()
        self.size = 0
        self.births: Set[int] = _NO_BIRTHS  # of the last entries, whose block may be unfinished

    def add(self, packets: bytes, pointers: bytes, births: Set[int], limit: int) -> None:
        self.lots.append((packets, pointers, births))
        self.size += len(packets)
        while self.size - len(self.lots[0][0]) >= limit:
            self.size -= len(self.lots.popleft()[0])


class _Stream:
    __slots__ = ("encoder", "idx", "pid", "ring", "size", "stored")

    def __init__(self, idx: int, pid: int) -> None:
        self.idx, self.pid = idx, pid
        self.size = 0  # of all that has been encoded
        self.stored = 0  # bytes of snapshots
        self.encoder: bytearray | None = None
        self.ring: _Ring | None = None


class Streams:
    """Encodes logs into chunks, for `write`."""

    def __init__(
        self,
        write: Callable[[Chunk], None],
        pointers: PointerFiles,
        settings: tuple[bool, bool, bool],
        last: int | None,
    ) -> None:
        """`settings` are the arguments of `new_encoder`, and `last` the size of each ring."""
        self._write = write
        self._pointers = pointers
        self._settings = settings
        self._last = last
        self._streams: dict[int, _Stream] = {}
        self._ended: deque[_Stream] = deque()
        self._buffer = memoryview(bytearray(_BUFFER))

    def add(self, pid: int, tid: int, entries: Entries, ranges: bytes, has_births: bool) -> None:
        if (stream := self._streams.get(tid)) is None:
            stream = self._streams[tid] = _Stream(len(self._streams), pid)
        if self._last is None:
            for packets, pointers in self._encode(stream, entries, ranges):
                self._write(Chunk(pid, tid, stream.idx, stream.size - len(packets), packets))
                self._pointers.append(tid, pointers)
            return
        ring = stream.ring = stream.ring or _Ring()
        own = _native.births_in(entries) if has_births else _NO_BIRTHS
        births, ring.births = own | ring.births, own
        for packets, pointers in self._encode(stream, entries, ranges):
            ring.add(bytes(packets[-self._last :]), pointers, births, self._last)

    def end(self, tid: int) -> None:
        """The thread is gone. Another that gets its id continues its stream."""
        if stream := self._streams.get(tid):
            stream.encoder = None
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
            if (start := newest.find(_PSB)) >= 0:
                offset = stream.size - (len(newest) - start)
                packets = newest[start:] + bytes(-(len(newest) - start) % 8)  # as perf pads them
                self._write(Chunk(stream.pid, tid, stream.idx, offset, packets))
                pointers = b"".join(pointers for _, pointers, _ in lots)
                self._pointers.append(tid, moved(pointers, offset, stream.stored))
                stream.stored += len(packets)

    def _encode(
        self, stream: _Stream, entries: Entries, ranges: bytes
    ) -> Iterator[tuple[memoryview, bytes]]:
        """Each lot of packets takes the place of the one before."""
        if stream.encoder is None:
            stream.encoder = _native.new_encoder(*self._settings, stream.size)
        rest = memoryview(entries)
        while rest:
            taken, size, pointers = _native.encode(stream.encoder, rest, ranges, self._buffer)
            rest, stream.size = rest[taken:], stream.size + size
            if size:
                yield self._buffer[:size], pointers
