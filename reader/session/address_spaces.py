"""Address spaces, replayed through fork, exec and overlapping mappings.

Nothing is copied or split as the events go by. A space keeps the indexes of the mappings made in
it, and a forked one points at its parent's as it then was. The newest mapping that covers an
address is the one that is there.
"""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ptcap.reader.model import KERNEL_PID, Mapping
from ptcap.reader.session.tasks import TaskEvent


class MappingChange(NamedTuple):
    """At `time` a process mapped `mapping` over what was there. None empties its address space."""

    time: int
    mapping: Mapping | None


class _Space:
    """One process's memory, from a fork or an exec to the next."""

    def __init__(self, start: int, parent: _Space | None = None, inherited: int = 0) -> None:
        self.start = start
        self.parent = parent
        self.inherited = inherited  # the parent's mappings with a lower index are ours too
        self.own: list[int] = []
        self._blocks: dict[int, dict[int, list[int]]] | None = None

    def newest_at(self, address: int, before: int, mappings: Sequence[Mapping]) -> int:
        """The highest index below `before` among our own mappings of `address`, or -1."""
        if self._blocks is None:
            self._blocks = self._index(mappings)
        newest = -1
        for order, blocks in self._blocks.items():
            indexes = blocks.get(address >> order)
            if indexes and (place := bisect.bisect_left(indexes, before)):
                newest = max(newest, indexes[place - 1])
        return newest

    def _index(self, mappings: Sequence[Mapping]) -> dict[int, dict[int, list[int]]]:
        """File each mapping under the aligned blocks of 2**order bytes that it is made of."""
        orders: dict[int, dict[int, list[int]]] = {}
        for index in self.own:
            at, end = mappings[index].addr, mappings[index].end
            while at < end:
                aligned = at | 1 << (end - at).bit_length() - 1
                order = (aligned & -aligned).bit_length() - 1
                orders.setdefault(order, {}).setdefault(at >> order, []).append(index)
                at += 1 << order
        return orders

    def lineage(self, before: int) -> Iterator[tuple[_Space, int]]:
        """This space and its ancestors, each with the index below which its mappings count."""
        space: _Space | None = self
        while space:
            yield space, before
            before = min(before, space.inherited)
            space = space.parent

    def indexes(self, before: int) -> list[int]:
        """Of every mapping that it has had, oldest first."""
        runs = [s.own[: bisect.bisect_left(s.own, limit)] for s, limit in self.lineage(before)]
        return [index for run in reversed(runs) for index in run]


class AddressSpaces:
    """What each process had mapped at each time. Both inputs are in time order."""

    def __init__(self, mappings: Sequence[Mapping], events: Sequence[TaskEvent]) -> None:
        self._mappings = mappings
        self._times = [mapping.time for mapping in mappings]
        self._spaces: dict[int, list[_Space]] = {}
        done = 0
        for event in events:
            done = self._replay(done, min(event.mappings, len(mappings)))
            if event.kind == "exec":
                self._spaces.setdefault(event.pid, []).append(_Space(event.time))
            elif event.kind == "fork" and event.ppid not in (None, event.pid):
                parent = self._space(event.ppid or 0, None)
                self._spaces.setdefault(event.pid, []).append(_Space(event.time, parent, done))
        self._replay(done, len(mappings))

    def _replay(self, start: int, end: int) -> int:
        for index in range(start, end):
            pid = self._mappings[index].pid
            if pid not in self._spaces:
                self._spaces[pid] = [_Space(0)]
            self._spaces[pid][-1].own.append(index)
        return max(start, end)

    def _space(self, pid: int, time: int | None) -> _Space | None:
        spaces = self._spaces.get(pid, [])
        if time is None:
            return spaces[-1] if spaces else None
        place = bisect.bisect_right(spaces, time, key=lambda space: space.start)
        return spaces[place - 1] if place else None

    def _before(self, time: int | None) -> int:
        return len(self._times) if time is None else bisect.bisect_right(self._times, time)

    def mapping_at(self, pid: int, address: int, time: int | None) -> Mapping | None:
        before = self._before(time)
        for owner in (pid, KERNEL_PID):
            if youngest := self._space(owner, time):
                for space, limit in youngest.lineage(before):
                    index = space.newest_at(address, limit, self._mappings)
                    if index >= 0:
                        return self._mappings[index]
        return None

    def mappings_at(self, pid: int, time: int | None) -> list[Mapping]:
        space = self._space(pid, time)
        indexes = space.indexes(self._before(time)) if space else []
        return visible([self._mappings[index] for index in indexes])

    def changes(self, pid: int) -> list[MappingChange]:
        changes = []
        for space in self._spaces.get(pid, []):
            changes.append(MappingChange(space.start, None))
            if space.parent:
                inherited = [self._mappings[i] for i in space.parent.indexes(space.inherited)]
                changes += [MappingChange(space.start, piece) for piece in visible(inherited)]
            changes += [MappingChange(self._times[i], self._mappings[i]) for i in space.own]
        return changes


def visible(layers: list[Mapping]) -> list[Mapping]:
    """The parts of `layers` that no later one covers, by address."""
    waiting = sorted(((m.addr, index) for index, m in enumerate(layers)), reverse=True)
    covering: list[int] = []  # a heap with the newest on top
    pieces: list[tuple[int, int, int]] = []
    at = 0
    while waiting or covering:
        if not covering:
            at = waiting[-1][0]
        while waiting and waiting[-1][0] <= at:
            heapq.heappush(covering, -waiting.pop()[1])
        index = -covering[0]
        if layers[index].end <= at:
            heapq.heappop(covering)
            continue
        end = min(layers[index].end, waiting[-1][0]) if waiting else layers[index].end
        start = pieces.pop()[1] if pieces and pieces[-1][0] == index else at
        pieces.append((index, start, end))
        at = end
    return [part_of(layers[index], start, end) for index, start, end in pieces]


def part_of(whole: Mapping, start: int, end: int) -> Mapping:
    """The piece of a mapping between two of its addresses."""
    if (start, end) == (whole.addr, whole.end):
        return whole
    skipped = start - whole.addr
    return whole._replace(
        addr=start,
        len=end - start,
        pgoff=whole.pgoff + skipped,
        image_offset=whole.image_offset + skipped if whole.image else 0,
    )
