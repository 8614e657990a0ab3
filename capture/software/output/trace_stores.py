"""Where packets go: into perf.data, or for a lean session straight into its streams."""

from __future__ import annotations

import _pickle as pickle  # as in channel.py
from array import array
from pathlib import Path
from typing import NamedTuple, Protocol

from zlib_ng import zlib_ng

from ptcap.capture.host._native import read_tsc
from ptcap.reader.build.streams import CONTINUOUS, SNAPSHOT, Owner, Streams, StreamWriter
from ptcap.reader.files import SHARED_BLOCK
from ptcap.reader.perfdata import writer

_WORTH_GATHERING, _GATHERED = 16 << 10, 4 << 20
_PACKED_TOGETHER = 256


class Chunk(NamedTuple):
    """Packets that belong at `offset` of a thread's stream, which is perf's queue `idx`."""

    pid: int
    tid: int
    idx: int
    offset: int
    packets: bytes | memoryview


class TraceStore(Protocol):
    @property
    def size(self) -> int:
        """Bytes that perf.data does not count."""

    def write(self, chunk: Chunk) -> None: ...

    def flush(self) -> None: ...

    def retire(self, tid: int, idx: int) -> None:
        """The stream will have no more chunks, unless its thread's id is used again."""

    def revive(self, idx: int) -> None:
        """It has been."""


class InPerfData:
    """Gathers a busy thread's chunks into records that lie on the same blocks as in its stream.

    A file system that can share blocks between files then stores them once.
    """

    def __init__(self, file: writer.PerfDataWriter, *, snapshots: bool) -> None:
        self._file, self._snapshots = file, snapshots
        self._first: Chunk | None = None  # that is gathered, without its packets
        self._buffer: memoryview | None = None
        self.size = 0

    def write(self, chunk: Chunk) -> None:
        size = len(chunk.packets)
        if self._first and (self._first.tid != chunk.tid or self.size + size > _GATHERED):
            self.flush()
        if not self._first and (self._snapshots or size < _WORTH_GATHERING or chunk.offset % 8):
            self._record(chunk)
            return
        self._first = self._first or chunk._replace(packets=b"")
        self._buffer = self._buffer or memoryview(bytearray(_GATHERED))
        self._buffer[self.size : self.size + size] = chunk.packets
        self.size += size

    def flush(self) -> None:
        if self._first and self._buffer:
            chunk = self._first._replace(packets=self._buffer[: self.size])
            self._first, self.size = None, 0
            self._record(chunk)

    def retire(self, tid: int, idx: int) -> None:
        pass

    def revive(self, idx: int) -> None:
        pass

    def _record(self, chunk: Chunk) -> None:
        pid, tid, idx, offset, packets = chunk
        if not self._snapshots:
            self._file.write(writer.aux(writer.SampleId(pid, tid), offset, len(packets)))
            if len(packets) >= _WORTH_GATHERING and not offset % 8:
                self._file.align_next_trace(offset, SHARED_BLOCK)
        self._file.auxtrace(packets, offset=offset, reference=read_tsc(), idx=idx, tid=tid, cpu=-1)


class InStreams:
    """The reader makes the rest of the session around these, from a perf.data with no trace."""

    def __init__(self, directory: Path, *, snapshots: bool) -> None:
        self._streams = Streams(directory, stays_cached=False)
        self._retired: dict[int, StreamWriter] = {}  # by idx
        self._packed: list[tuple[array[int], bytes]] = []  # lots of those, with their keys
        self.size = 0
        self._kind = SNAPSHOT if snapshots else CONTINUOUS

    def write(self, chunk: Chunk) -> None:
        stream = self._streams.writer(Owner(None, chunk.tid), chunk.idx)
        self.size += stream.add(self._kind, chunk.offset, read_tsc(), [chunk.packets])

    def flush(self) -> None:
        self._streams.close()

    def retire(self, tid: int, idx: int) -> None:
        if stream := self._streams.set_aside(Owner(None, tid), idx):
            self._retired[idx] = stream
        if len(self._retired) >= _PACKED_TOGETHER:
            lot = zlib_ng.compress(pickle.dumps(self._retired))
            self._packed.append((array("I", self._retired), lot))
            self._retired = {}

    def streams(self) -> Streams:
        """All of them, for the reader."""
        while self._packed:
            self._unpack(-1)
        while self._retired:
            self._streams.take_back(*self._retired.popitem())
        return self._streams

    def revive(self, idx: int) -> None:
        place = next((n for n, (keys, _) in enumerate(self._packed) if idx in keys), None)
        if place is not None:
            self._unpack(place)
        if stream := self._retired.pop(idx, None):
            self._streams.take_back(idx, stream)

    def _unpack(self, place: int) -> None:
        self._retired |= pickle.loads(zlib_ng.decompress(self._packed.pop(place)[1]))
