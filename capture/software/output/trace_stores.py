"""Where packets go: into perf.data, or for a lean session straight into its streams."""

from __future__ import annotations

from pathlib import Path
from typing import Protocol

from ptcap.capture.host._native import read_tsc
from ptcap.capture.software.output.streams import Chunk
from ptcap.reader.build.streams import CONTINUOUS, SNAPSHOT, Owner, Streams
from ptcap.reader.files import SHARED_BLOCK
from ptcap.reader.perfdata import writer

_WORTH_GATHERING, _GATHERED = 16 << 10, 4 << 20


class TraceStore(Protocol):
    @property
    def size(self) -> int:
        """Bytes that perf.data does not count."""

    def write(self, chunk: Chunk) -> None: ...

    def flush(self) -> None: ...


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
        self.streams = Streams(directory)
        self.size = 0
        self._kind = SNAPSHOT if snapshots else CONTINUOUS

    def write(self, chunk: Chunk) -> None:
        stream = self.streams.writer(Owner(None, chunk.tid), chunk.idx)
        self.size += stream.add(self._kind, chunk.offset, read_tsc(), [chunk.packets])

    def flush(self) -> None:
        self.streams.close()
