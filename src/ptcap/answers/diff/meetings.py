"""Where the ways from a branch meet again: its nearest post-dominator, among the edges that ran."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from functools import cache, cached_property
from typing import TYPE_CHECKING

from ptcap.answers.coverage import coverage
from ptcap.decode import _native as native
from ptcap.decode import x86
from ptcap.decode.image_files import open_image, read_saved

if TYPE_CHECKING:
    from ptcap.answers.coverage import Edge
    from ptcap.decode.model import Image
    from ptcap.reader import Session

EXIT = -1  # stands for all that comes after the call in which a branch is

Successors = Callable[[int], set[int]]


class Meetings:
    """Branches are known by their offsets. A call is a step to the branch after it."""

    def __init__(self, sessions: tuple[Session, Session]) -> None:
        self._sessions = sessions
        self._graphs: dict[Image, Successors] = {}

    def of(self, image: Image, branch: int) -> int:
        if image not in self._graphs:
            self._graphs[image] = self._graph_of(image)
        return post_dominator(self._graphs[image], branch)

    @cached_property
    def _edges(self) -> set[Edge]:
        return {edge for session in self._sessions for edge in coverage(session).edges}

    def _graph_of(self, image: Image) -> Successors:
        file = open_image(self._sessions[0], image) or open_image(self._sessions[1], image)
        landings = {edge.target for edge in self._edges if edge.target_image == image}
        targets: dict[int, set[int]] = {}
        for edge in self._edges:
            if edge.image == image:
                target = edge.target if edge.target_image == image else EXIT
                targets.setdefault(edge.offset, set()).add(target)
        branches = [*sorted(targets), EXIT]

        def first_from(offset: int) -> int:
            return (
                offset
                if offset == EXIT
                else branches[bisect_left(branches, offset, hi=len(targets))]
            )

        @cache
        def successors(branch: int) -> set[int]:
            code = read_saved(file.path if file else None, branch, x86.LONGEST_INSTRUCTION)
            lengths, ending, _ = x86.scan_block(code, 1, 64)
            if ending in (native.ENDS_CALL, native.ENDS_INDIRECT_CALL):
                after = branch + lengths[0]
                return {first_from(after) if after in landings else EXIT}
            if ending == native.ENDS_RETURN or branch not in targets:
                return {EXIT}
            return {*map(first_from, targets[branch])}

        return successors


def post_dominator(successors: Successors, start: int) -> int:
    """The first node on every way from `start` to EXIT, or in an endless loop, back to `start`.

    It lies on any one such way, at the first place that no detour from before it goes beyond.
    """
    way = _way(successors, start, EXIT) or _way(successors, start, start) or [EXIT]
    places = {node: place for place, node in enumerate(way)}
    seen, pending, furthest = {start}, [start], 0
    for place, node in enumerate(way):
        while pending:
            for following in successors(pending.pop()):
                if following in places:
                    furthest = max(furthest, places[following])
                elif following not in seen:
                    seen.add(following)
                    pending.append(following)
        if furthest <= place:
            return node
        pending.append(node)
    return EXIT


def _way(successors: Successors, start: int, end: int) -> list[int]:
    """The nodes after `start` on a shortest way to `end`, if there is one."""
    sources: dict[int, int] = {}
    pending = deque([start])
    while pending and end not in sources:
        node = pending.popleft()
        for following in successors(node) - sources.keys():
            sources[following] = node
            pending += [following] * (following not in (start, EXIT))
    way = [end] if end in sources else []
    while way and sources[way[-1]] != start:
        way.append(sources[way[-1]])
    return way[::-1]
