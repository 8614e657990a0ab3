"""Streams, cut at PSBs into pieces that decode on their own.

The cuts depend on the trace alone, never on the number of workers.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ptcap.decode import _native as native
from ptcap.decode.cpu_quirks import errata
from ptcap.reader.session.verify import SHARED_FILES

if TYPE_CHECKING:
    from ptcap.reader import Segment, Session, Stream

PIECE_SIZE = 2 << 20
_TSC_PERIOD = 1 << 56
_KINDS = native.PACKET_KINDS.split()
_TSC, _PSBEND = _KINDS.index("TSC"), _KINDS.index("PSBEND")


class Extent(NamedTuple):
    """Bytes of a stream that follow on from each other, though the file may hold them apart."""

    spans: tuple[tuple[int, int], ...]  # offsets and sizes

    @property
    def size(self) -> int:
        return sum(size for _, size in self.spans)

    def part(self, start: int, stop: int) -> Extent:
        spans = []
        for offset, size in self.spans:
            if start < size and stop > 0:
                spans.append((offset + max(start, 0), min(stop, size) - max(start, 0)))
            start, stop = start - size, stop - size
        return Extent(tuple(spans))

    def file_offset(self, position: int) -> int:
        for offset, size in self.spans:
            if position < size:
                return offset + position
            position -= size
        return sum(self.spans[-1])

    def read(self, stream: Stream, windows: Windows | None = None) -> bytes | memoryview:
        data = (windows or Windows()).around(stream, self.spans[0][0] if self.spans else 0)
        parts = [data[offset : offset + size] for offset, size in self.spans]
        return parts[0] if len(parts) == 1 else b"".join(parts)


class Windows:
    """Maps a stream anew for each megabyte, so that pages stop counting as ours once they are read.

    Small pieces that lie near each other share a mapping.
    """

    def __init__(self) -> None:
        self._last: tuple[Stream, int, memoryview] | None = None

    def around(self, stream: Stream, offset: int) -> memoryview:
        """All of the stream."""
        last = self._last
        if not last or last[:2] != (stream, offset >> 20):
            last = self._last = stream, offset >> 20, copy.copy(stream).data
        return last[2]


class Piece(NamedTuple):
    """`extent` has the `size` bytes of the piece, then the PSB+ that starts the next."""

    stream: int  # an index into the session's
    extent: Extent
    size: int
    run: int  # counts the breaks in the stream before it
    gap: str | None  # the kind of the one that it comes straight after
    reference: int
    tsc: int  # at its start, or 0


def runs_of(stream: Stream) -> Iterator[tuple[Extent, Segment]]:
    """Each stretch without a break, with its first segment. No byte is in two."""
    runs: list[list[Segment]] = []
    for segment in stream.segments:
        if segment.new_offset < segment.end:
            if not (runs and segment.continues):
                runs.append([])
            runs[-1].append(segment)
    for run in runs:
        yield Extent(tuple((part.new_offset, part.end - part.new_offset) for part in run)), run[0]


def cut(session: Session, index: int, size: int, tail: int | None = None) -> list[Piece]:
    """A stream's pieces, of about `size` bytes. With a `tail`, only about that much of its end."""
    stream = session.streams[index]
    runs = list(runs_of(stream))
    skipped = 0 if tail is None else sum(extent.size for extent, _ in runs) - tail
    pieces: list[Piece] = []
    for number, (extent, segment) in enumerate(runs):
        if skipped < extent.size:
            gap = "window" if segment.kind != "continuous" else "lost" if number else None
            whole = Piece(index, extent, extent.size, number, gap, segment.reference, 0)
            pieces += _cut_run(session, whole, size, max(skipped, 0))
        skipped -= extent.size
    if pieces and any(map(session.checksums.damage_to, (stream.file, *SHARED_FILES))):
        pieces[0] = pieces[0]._replace(gap="altered")
    return pieces


def _cut_run(session: Session, whole: Piece, size: int, skipped: int) -> Iterator[Piece]:
    stream, extent = session.streams[whole.stream], whole.extent
    cuts = list(find_cuts(session, stream, extent, size, skipped or size))
    if not skipped or not cuts:
        cuts.insert(0, (0, 0))
    # The software backend's coverage preset gives the time only when the mappings change.
    has_rare_times = not session.is_hardware and not session.config.tsc
    tsc = scanned = 0
    windows = Windows()
    for (start, _), (stop, header_end) in zip(cuts, [*cuts[1:], (whole.size,) * 2], strict=True):
        while has_rare_times and scanned < start:
            upto = next(find_cuts(session, stream, extent, size, scanned + 8 * size), (start,))[0]
            earlier = extent.part(scanned, scanned := min(upto, start)).read(stream)
            tsc = native.count_packets(earlier, 0)[1] or tsc
        part = extent.part(start, header_end)
        tsc = _header_tsc(part.read(stream, windows)) or tsc
        gap = "window" if skipped and start == cuts[0][0] > 0 else None if start else whole.gap
        yield whole._replace(
            extent=part, size=stop - start, gap=gap, tsc=_widen(tsc, whole.reference)
        )


def find_cuts(
    session: Session, stream: Stream, whole: Extent, size: int, at: int
) -> Iterator[tuple[int, int]]:
    """The start and the end of a PSB+ about every `size` bytes, from `at` on."""
    known_errata, end, reach = errata(session), whole.size, max(size, 1 << 16)
    windows = Windows()
    while at < end:
        data = whole.part(at, at + reach).read(stream, windows)
        if found := native.find_cut(data, known_errata, session.config.branch):
            yield at + found[0], at + found[1]
        at += max(found[0] + size, found[1]) if found else reach


def _header_tsc(data: bytes | memoryview) -> int:
    for _, _, kind, value, _ in native.Packets(data, 0):
        if kind in (_TSC, _PSBEND):
            return value
    return 0


def _widen(tsc: int, reference: int) -> int:
    """The nearest value to `reference` whose low 56 bits are `tsc`."""
    periods = (reference - tsc + _TSC_PERIOD // 2) // _TSC_PERIOD
    return tsc + min(max(periods, 0), 255) * _TSC_PERIOD if tsc else 0
