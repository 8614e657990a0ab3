"""Which blocks and branches ran, by image and offset, so that sessions can be compared."""

from __future__ import annotations

import os
import struct
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from ptcap.decode import _native as native
from ptcap.decode.following import Follower, SessionContext, Slice
from ptcap.decode.model import Gaps, Image
from ptcap.decode.pieces import Piece
from ptcap.decode.schedule import Progress, all_pieces, eagerly, lazily, no_such_thread
from ptcap.errors import UsageError

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from ptcap.reader import Session

_ROW = struct.Struct("<6Q")  # Range and Edge, of coverage.c
_WORD = (1 << 64) - 1
_MIXER = 0x9E3779B97F4A7C15
# AFL's classes of counts: 1, 2, 3, 4-7, 8-15, 16-31, 32-127, and more.
_BUCKETS = bytes([0, 1, 2, 4] + [8] * 4 + [16] * 8 + [32] * 16 + [64] * 96 + [128] * 128)


class Span(NamedTuple):
    """Instructions that ran one after another: `size` bytes from `offset`, the last at `last`.

    A span starts where a branch led, and ends with the next branch, its function or its page.
    So spans overlap where a branch leads into the middle of another.
    """

    image: Image
    offset: int
    size: int
    last: int


class Edge(NamedTuple):
    """The branch instruction at `offset` led to `target`, the next instruction unless `taken`."""

    image: Image
    offset: int
    target_image: Image
    target: int
    taken: bool


@dataclass
class Coverage:
    """How often each block and each edge ran. Interrupts and thread switches leave no mark."""

    blocks: Counter[Span] = field(default_factory=Counter)
    edges: Counter[Edge] = field(default_factory=Counter)
    gaps: Gaps = field(default_factory=Gaps)

    def update(self, other: Coverage) -> None:
        """Add the counts of another session."""
        self.blocks.update(other.blocks)
        self.edges.update(other.edges)
        for gap in other.gaps:
            self.gaps.add(gap)
        self.gaps.counts += other.gaps.counts - Counter(gap.kind for gap in other.gaps)

    def bitmap(self, size: int = 1 << 16, *, buckets: bool = False) -> bytes:
        """The edges hashed into `size` counters that stop at 255, the same in every process.

        With `buckets`, each counter is reduced to one bit for its class, as AFL does.
        """
        if size < 1:
            raise UsageError(f"a bitmap cannot have {size} entries", remedy="AFL's has 65536")
        images = {edge.image for edge in self.edges} | {edge.target_image for edge in self.edges}
        salts = {image: zlib.crc32(os.fsencode(image._identity)) << 32 for image in images}
        counters = bytearray(size)
        for (image, offset, target_image, target, _), count in self.edges.items():
            mixed = (salts[image] ^ offset) * _MIXER & _WORD
            mixed = (mixed ^ mixed >> 29 ^ salts[target_image] ^ target) * _MIXER & _WORD
            index = mixed * size >> 64
            counters[index] = min(counters[index] + count, 255)
        return bytes(counters.translate(_BUCKETS) if buckets else counters)


class _Counts(NamedTuple):
    whole: Counter[Span]
    interrupted: Counter[Span]
    edges: Counter[Edge]


def coverage(
    session: Session,
    *,
    tid: int | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Coverage:
    """Decode the whole session into counts of blocks and edges. The options are `profile`'s."""
    context, total, gaps = SessionContext(session), _Counts(Counter(), Counter(), Counter()), Gaps()
    ran: Counter[int] = Counter()

    def absorb(counts: _Counts) -> None:
        total.whole.update(counts.whole)
        total.interrupted.update(counts.interrupted)
        total.edges.update(counts.edges)

    wanted = all_pieces(session, tid=tid)
    if tid is not None and any(stream.tid is None for stream in session.streams):
        parts = _of_one_thread(context, wanted, tid, absorb, progress)
    else:
        parts = eagerly(context, native.MODE_COVERAGE, wanted, _count, absorb, executor, progress)
    for part in parts:
        context.add_gaps(part, ran[part.tid], gaps)
        ran[part.tid] += part.instructions
    if tid is not None and tid not in ran:
        raise no_such_thread(tid)
    _mend(total.whole, total.interrupted)
    return Coverage(total.whole, total.edges, gaps)


def _of_one_thread(
    context: SessionContext,
    wanted: list[Piece],
    tid: int,
    absorb: Callable[[_Counts], None],
    progress: Progress | None,
) -> Iterator[Slice]:
    """Where threads share a stream, the counts are taken at every switch, in this process."""
    done, total = 0, sum(piece.size for piece in wanted)
    for part, follower in lazily(context, native.MODE_COVERAGE, wanted):
        if part.tid == tid:
            absorb(_count(follower))
            yield part
        else:
            follower.flow.take_coverage()
        if progress and part.is_first:
            progress(done := done + part.piece.size, total)


def _count(follower: Follower) -> _Counts:
    ranges, edges = follower.flow.take_coverage()
    homes = {key: (region.names.image, region.offset) for key, region in follower.regions.items()}
    counts = _Counts(Counter(), Counter(), Counter())
    for graph, offset, last, size, is_whole, count in _ROW.iter_unpack(ranges):
        image, base = homes[graph]
        span = tuple.__new__(Span, (image, base + offset, size, base + last))
        spans = counts.whole if is_whole else counts.interrupted
        spans[span] = spans.get(span, 0) + count
    for graph, offset, target_graph, target, taken, count in _ROW.iter_unpack(edges):
        (image, base), (target_image, target_base) = homes[graph], homes[target_graph]
        fields = image, base + offset, target_image, target_base + target, bool(taken)
        edge = tuple.__new__(Edge, fields)
        counts.edges[edge] = counts.edges.get(edge, 0) + count
    return counts


def _mend(blocks: Counter[Span], interrupted: Counter[Span]) -> None:
    """Join the start of each interrupted block to its rest. A crash leaves a start alone."""
    rests: dict[tuple[Image, int], list[Span]] = {
        (span.image, span.offset + span.size): [] for span in interrupted
    }
    places = {offset for _, offset in rests}
    for span in sorted(span for span in blocks if span.offset in places):
        rests.get(span[:2], []).append(span)
    for start, count in sorted(interrupted.items(), reverse=True):
        joined = Counter[Span]()
        for rest in rests[start.image, start.offset + start.size]:
            if share := min(count, blocks[rest]):
                joined[start._replace(size=start.size + rest.size, last=rest.last)] = share
                count -= share
                blocks[rest] -= share
                if not blocks[rest]:
                    del blocks[rest]
        joined += Counter({start: count})
        blocks.update(joined)
        rests.get(start[:2], []).extend(joined)
