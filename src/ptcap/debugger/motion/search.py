"""Finds where a thread next came to an address, left a range of them, or left a call."""

from __future__ import annotations

import itertools
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING

from ptcap.decode import _native as native
from ptcap.decode import records
from ptcap.decode.following import Follower
from ptcap.decode.pieces import Extent

if TYPE_CHECKING:
    from ptcap.debugger.motion.track import Track
    from ptcap.decode.model import Image
    from ptcap.decode.stacks.trails import Checkpoint

LONGEST_BLOCK = 4096 + 15
FAN = 8  # how many times longer each stretch is than the last, and than its parts
LONGEST_STRETCH = FAN**3  # in checkpoints

_RANGE = struct.Struct("<QQQ24x")  # the graph, and the offsets of its first and last instructions


class Search:
    """A far search first counts the blocks of long stretches, which is much quicker than listing
    them. `pause` is called between steps, and may raise to give up."""

    def __init__(self, track: Track, pause: Callable[[], None]) -> None:
        self._track, self._trail, self._pause = track, track.trail, pause
        self._hits = lru_cache(4)(self._hits_after)
        self._offsets = lru_cache(4)(self._offsets_of)

    def hit(self, addresses: frozenset[int], start: int, end: int, forward: bool) -> int | None:
        """The position at one of `addresses` that is nearest to `start`, up to and with `end`."""
        track, (low, high) = self._track, (start, end) if forward else (end, start)
        if not addresses or low > high:
            return None
        at_total = high == track.total and track.address(high) in addresses
        if at_total and not forward:
            return high
        indexes = range(self._trail.index_of(low), self._trail.index_of(high) + 1)
        for index in self._likely(addresses, indexes if forward else indexes[::-1]):
            hits = self._hits(index, addresses)
            if within := hits[bisect_left(hits, low) : bisect_right(hits, high)]:
                return within[0 if forward else -1]
        return high if at_total else None

    def outside(self, addresses: range, start: int, end: int) -> int:
        """The first position from `start` that is not at one of `addresses`, or else `end`."""
        for number, block in enumerate(self._track.blocks(start)):
            if block.instructions >= end:
                break
            if not number % 4096:
                self._pause()
            if block.address in addresses and block.address + block.shape.size - 1 in addresses:
                continue
            address = block.address
            for position, code in enumerate(block.shape.codes, block.instructions):
                if position >= start and address not in addresses:
                    return min(position, end)
                address += len(code)
        return end

    def exit(self, position: int, index: int, end: int) -> int | None:
        """Where the call at `index` of this position's stack is over, if that is by `end`."""
        track, calls = self._track, self._track.calls(position)
        call = calls[index]

        def is_over(at: int) -> bool:
            self._pause()
            return not track.calls(at).holds(index, call.began)

        low, stride = position, FAN
        while not is_over(high := min(low + stride, end)):
            if high == end:
                return None
            low, stride = high, stride * FAN
        over = bisect_left(range(high), True, low + 1, key=is_over)
        if not index or track.calls(over).holds(0, calls[0].began):
            return over
        # Its fiber was put aside, and may be taken up again.
        while back := self.hit(frozenset([call.return_address]), over, end, True):
            resumed = track.calls(back)
            if len(resumed) == index and resumed.holds(index - 1, calls[index - 1].began):
                break
            over = back + 1
        return back

    def _likely(self, addresses: frozenset[int], indexes: range) -> Iterator[int]:
        """Those of the checkpoints after which one of `addresses` may have run, in order."""
        yield indexes[0]
        done, size = 1, 1
        while done < len(indexes):
            yield from self._sift(addresses, indexes[done : done + size])
            done, size = done + size, min(size * FAN, LONGEST_STRETCH)

    def _sift(self, addresses: frozenset[int], indexes: range) -> Iterator[int]:
        self._pause()
        stretch = [self._trail.checkpoints[index] for index in sorted(indexes)]
        if not any(self._covers(run, addresses) for run in _runs(stretch)):
            return
        if len(indexes) == 1:
            yield indexes[0]
            return
        size = -(-len(indexes) // FAN)
        for done in range(0, len(indexes), size):
            yield from self._sift(addresses, indexes[done : done + size])

    def _covers(self, run: Checkpoint, addresses: frozenset[int]) -> bool:
        follower = Follower(self._track.context, run.piece, native.MODE_COVERAGE, run.returns)
        for _ in follower:
            pass
        offsets = self._offsets(addresses)
        wanted = {
            graph: [offset - region.offset for offset in offsets[region.names.image]]
            for graph, region in follower.regions.items()
            if region.names.image in offsets
        }
        ranges = follower.flow.take_coverage().rows()[0] if wanted else b""
        return any(
            bisect_left(wanted[graph], first) < bisect_right(wanted[graph], last)
            for graph, first, last in _RANGE.iter_unpack(ranges)
            if graph in wanted
        )

    def _offsets_of(self, addresses: frozenset[int]) -> dict[Image, list[int]]:
        """In each image that was ever at one of them."""
        memory, pid, ordered = self._track.context.memory, self._track.pid, sorted(addresses)
        offsets: dict[Image, set[int]] = {}
        for time, mapping in memory.process(pid).changes:
            if mapping:
                span = bisect_left(ordered, mapping.addr), bisect_left(ordered, mapping.end)
                for address in ordered[slice(*span)]:
                    region, start = memory.locate(pid, time, address)
                    offsets.setdefault(region.names.image, set()).add(
                        region.offset + address - start
                    )
        return {image: sorted(own) for image, own in offsets.items()}

    def _hits_after(self, index: int, addresses: frozenset[int]) -> list[int]:
        """All from one checkpoint to the next."""
        ordered, hits = sorted(addresses), list[int]()
        for log in self._trail.logs(index, native.MODE_BLOCKS):
            starts = records.addresses_of(log.part.log).tolist()
            near = {
                start
                for start in set(starts)
                if bisect_left(ordered, start) < bisect_left(ordered, start + LONGEST_BLOCK)
            }
            data, counts = log.part.log, records.counts_of(log.part.log)
            known: dict[bytes, list[int]] = {}  # by all of a record but its count and its time
            for row in itertools.compress(itertools.count(), map(near.__contains__, starts)):
                at = row * records.RECORD.size
                if (steps := known.get(key := data[at : at + 32])) is None:
                    block = self._trail.block(log, row)
                    sizes = map(len, block.shape.codes) if block else ()
                    places = [*itertools.accumulate(sizes, initial=starts[row])][:-1]
                    steps = known[key] = [n for n, at in enumerate(places) if at in addresses]
                for step in steps:
                    hits.append(log.instructions + counts[row] + step)
        return hits


def _runs(stretch: list[Checkpoint]) -> Iterator[Checkpoint]:
    """With the pieces that follow on from each other joined."""
    run = stretch[0]
    for previous, checkpoint in itertools.pairwise(stretch):
        piece, joined = checkpoint.piece, run.piece
        if piece == previous.piece:
            continue
        *spans, (offset, size) = joined.extent.part(0, joined.size).spans or [(0, 0)]
        (start, more), *rest = piece.extent.spans
        if (piece.stream, piece.run, start) == (joined.stream, joined.run, offset + size):
            extent = Extent((*spans, (offset, size + more), *rest))
            run = run._replace(piece=joined._replace(extent=extent, size=joined.size + piece.size))
        else:
            yield run
            run = checkpoint
    yield run
