"""Each thread's packets: written as they come, or kept in a ring for the flight recorder."""

from __future__ import annotations

from collections import deque

from ptcap.capture.host._native import read_tsc
from ptcap.capture.software.output import _native
from ptcap.capture.software.output.log import Entries
from ptcap.reader.perfdata import writer

_PSB = b"\x02\x82" * 8
_ENDED_RINGS = 256  # threads that have exited, and whose last moments are still kept


class _Stream:
    def __init__(self, idx: int, tid: int) -> None:
        self.idx = idx
        self.tid = tid
        self.offset = 0  # of the next bytes to be written, among the `total` encoded
        self.total = 0
        self.encoder: bytearray | None = None
        self.ring: deque[bytes] = deque()
        self.ring_size = 0


class Streams:
    """Encodes logs into the AUXTRACE records of a perf.data."""

    def __init__(
        self, file: writer.PerfDataWriter, settings: tuple[bool, bool, bool], last: int | None
    ) -> None:
        """`settings` are the arguments of `new_encoder`, and `last` the size of each ring."""
        self.paths = bytearray()
        self._file = file
        self._settings = settings
        self._last = last
        self._streams: dict[int, _Stream] = {}
        self._ended: deque[_Stream] = deque()

    def add(self, pid: int, tid: int, entries: Entries, ranges: bytes) -> None:
        if (stream := self._streams.get(tid)) is None:
            stream = self._streams[tid] = _Stream(len(self._streams), tid)
        if stream.encoder is None:
            stream.encoder = _native.new_encoder(*self._settings)
        packets = _native.encode(stream.encoder, self.paths, entries, ranges)
        stream.total += len(packets)
        if self._last is None:
            if packets:
                self._file.write(writer.aux(writer.SampleId(pid, tid), stream.offset, len(packets)))
                self._write(stream, packets)
            return
        stream.ring.append(packets)
        stream.ring_size += len(packets)
        while stream.ring_size - len(stream.ring[0]) >= self._last:
            stream.ring_size -= len(stream.ring.popleft())

    def end(self, tid: int) -> None:
        """The thread is gone. Another that gets its id continues its stream."""
        if stream := self._streams.get(tid):
            stream.encoder = None
            self._ended.append(stream)
            if len(self._ended) > _ENDED_RINGS and (old := self._ended.popleft()).encoder is None:
                old.ring, old.ring_size = deque(), 0

    def snapshot(self) -> None:
        """Write out and empty every ring. All threads must be in the kernel, by their logs."""
        assert self._last
        for stream in self._streams.values():
            newest = b"".join(stream.ring)[-self._last :]
            stream.ring, stream.ring_size, stream.encoder = deque(), 0, None
            if (start := newest.find(_PSB)) >= 0:
                stream.offset = stream.total - (len(newest) - start)
                self._write(stream, newest[start:])

    def _write(self, stream: _Stream, packets: bytes) -> None:
        place = {"offset": stream.offset, "idx": stream.idx, "tid": stream.tid, "cpu": -1}
        self._file.auxtrace(packets, reference=read_tsc(), **place)
        stream.offset += len(packets)
