"""Which blocks and branches ran, by image and offset, so that sessions can be compared."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, cast

from ptcap.answers import last_session
from ptcap.decode import _native as native
from ptcap.decode.following import Follower, SessionContext, Slice
from ptcap.decode.model import Gaps, Image
from ptcap.decode.pieces import Piece
from ptcap.decode.schedule import Progress, eagerly, lazily, no_such_thread
from ptcap.errors import UsageError
from ptcap.reader.session.identity import salt_of

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from ptcap.decode.code_regions import Region
    from ptcap.reader import Session

MOST_REGIONS = 256  # whose code is kept alive for the sake of native counts

_ROW = struct.Struct("<6Q")  # Range and Edge, of counts.c
_WORD = (1 << 64) - 1
_MIXER = 0x9E3779B97F4A7C15  # of edge_hash.h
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

        It is quickest before `blocks` or `edges` are read, as those are made on first use.
        """
        if size < 1:
            raise UsageError(f"a bitmap cannot have {size} entries", remedy="AFL's has 65536")
        counters, counts = bytearray(size), vars(self).get("_counts")
        if counts is None or "edges" in vars(self):  # which may have been changed since
            _hash(self.edges, counters)
        else:
            counts.add_to(counters)
        return bytes(counters.translate(_BUCKETS) if buckets else counters)

    def __getstate__(self) -> dict[str, object]:
        self._spell_out()
        return vars(self)

    def _spell_out(self) -> None:
        """A decoded coverage has only native counts, until its blocks or edges are asked for."""
        if (counts := vars(self).get("_counts")) is not None:
            for name, value in _blocks_and_edges(_name(counts)).items():
                vars(self).setdefault(name, value)
            vars(self).pop("_counts", None)

    if not TYPE_CHECKING:  # which would take any name for an attribute

        def __getattr__(self, name: str) -> object:
            if name in ("blocks", "edges"):
                self._spell_out()
            return object.__getattribute__(self, name)


def _hash(edges: Counter[Edge], counters: bytearray) -> None:
    images = {edge.image for edge in edges} | {edge.target_image for edge in edges}
    salts = {image: salt_of(image._identity) << 32 for image in images}
    for (image, offset, target_image, target, _), count in edges.items():
        mixed = (salts[image] ^ offset) * _MIXER & _WORD
        mixed = (mixed ^ mixed >> 29 ^ salts[target_image] ^ target) * _MIXER & _WORD
        index = mixed * len(counters) >> 64
        counters[index] = min(counters[index] + count, 255)


class _Named(NamedTuple):
    """Counts by image and offset, which mean the same in every process."""

    whole: Counter[Span]
    interrupted: Counter[Span]
    edges: Counter[Edge]


class _Total:
    """The counts of a session. They stay native, where they can, until their names are wanted."""

    def __init__(self) -> None:
        self.native: native.Counts | None = None
        self.named: _Named | None = None

    def add(self, counts: native.Counts | _Named) -> None:
        if isinstance(counts, _Named):
            self.named = self.named or _Named(Counter(), Counter(), Counter())
            self.named.whole.update(counts.whole)
            self.named.interrupted.update(counts.interrupted)
            self.named.edges.update(counts.edges)
        elif self.native is None:
            self.native = counts
        else:
            self.native.update(counts)
        if self.native is not None and len(self.native.graphs) > MOST_REGIONS:
            self.name()

    def name(self) -> _Named:
        if (counts := self.native) is not None:
            self.native = None
            self.add(_name(counts))
        return self.named or _Named(Counter(), Counter(), Counter())


def coverage(
    session: Session,
    *,
    tid: int | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Coverage:
    """Decode the whole session into counts of blocks and edges. The options are `profile`'s.

    One `tid` of a per-CPU trace is counted in this process, whatever the `executor`.
    """
    (context, wanted), total, gaps = last_session.ready(session, tid), _Total(), Gaps()
    ran: dict[int, int] = {}
    if tid is not None and any(stream.tid is None for stream in session.streams):
        parts = _of_one_thread(context, wanted, tid, total, progress)
    else:
        take = _take_named if executor else _take
        parts = eagerly(context, native.MODE_COVERAGE, wanted, take, total.add, executor, progress)
    for part in parts:
        context.add_gaps(part, ran.setdefault(part.tid, 0), gaps)
        ran[part.tid] += part.instructions
    if tid is not None and tid not in ran:
        raise no_such_thread(tid)
    last_session.keep(session, tid, context, wanted)
    result = Coverage.__new__(Coverage)
    if total.native is None or total.named:
        vars(result).update(_blocks_and_edges(total.name()), gaps=gaps)
    else:
        vars(result).update(_counts=total.native, gaps=gaps)
    return result


def _of_one_thread(
    context: SessionContext, wanted: list[Piece], tid: int, total: _Total, progress: Progress | None
) -> Iterator[Slice]:
    """Where threads share a stream, the counts are taken at every switch, in this process."""
    done, size = 0, sum(piece.size for piece in wanted)
    for part, follower in lazily(context, native.MODE_COVERAGE, wanted):
        counts = _take(follower)
        if part.tid == tid:
            total.add(counts)
            yield part
        if progress and part.is_first:
            progress(done := done + part.piece.size, size)


def _take(follower: Follower) -> native.Counts:
    return follower.flow.take_coverage()


def _take_named(follower: Follower) -> _Named:
    return _name(_take(follower))


def _name(counts: native.Counts) -> _Named:
    ranges, edges = counts.rows()
    regions = cast("dict[int, Region]", counts.graphs)
    homes = {key: (region.names.image, region.offset) for key, region in regions.items()}
    named = _Named(Counter(), Counter(), Counter())
    for graph, offset, last, size, is_whole, count in _ROW.iter_unpack(ranges):
        image, base = homes[graph]
        span = tuple.__new__(Span, (image, base + offset, size, base + last))
        spans = named.whole if is_whole else named.interrupted
        spans[span] = spans.get(span, 0) + count
    for graph, offset, target_graph, target, taken, count in _ROW.iter_unpack(edges):
        (image, base), (target_image, target_base) = homes[graph], homes[target_graph]
        fields = image, base + offset, target_image, target_base + target, bool(taken)
        edge = tuple.__new__(Edge, fields)
        named.edges[edge] = named.edges.get(edge, 0) + count
    return named


def _blocks_and_edges(named: _Named) -> dict[str, object]:
    _mend(named.whole, named.interrupted)
    return {"blocks": named.whole, "edges": named.edges}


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
