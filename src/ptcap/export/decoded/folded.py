"""Each call path with the instructions that its last function ran, for flame graphs."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache

from ptcap.decode import CallNode, Function, Profile
from ptcap.export import _exporter
from ptcap.export._exporter import Request
from ptcap.export.decoded import decoding
from ptcap.text import printable
from ptcap.units import format_size

# A line repeats all of its stack, so without a limit deep recursion takes quadratic space.
MAX_DEPTH = 500
CUT = "[deeper]"
SMALL = "[small calls]"
SHARES = (1, 0.1, 0.01, 0.001)  # that a warning may suggest
INLINED = "_[i]"  # as flamegraph.pl marks such frames

_FINAL_NUMBER = re.compile(r" (?=[\d.]*$)")  # which readers would take for a second count


def write(request: Request) -> str:
    profile = decoding.profile_of(request, request.session)
    share, frame_of = request.options.min_share or 0, cache(_frame)
    _expect(request, profile, share, frame_of)
    cuts: Counter[str] = Counter()
    with request.path.open("w", encoding="utf-8") as file:
        for stack, last, count in _lines(profile, share, frame_of, cuts):
            file.write(f"{';'.join((*stack, last))} {count}\n")

    if cuts[SMALL]:
        request.notes.append(
            f"calls with less than {share:g}% of the instructions are summed under {SMALL}, "
            f"{cuts[SMALL] / profile.instructions:.1%} in all"
        )
    if cuts[CUT]:
        request.notes.append(f"functions more than {MAX_DEPTH} calls deep are summed under {CUT}")
    decoding.note_unseen(request, profile.gaps)
    return f"flamegraph.pl --countname instructions {request.quoted()} > {request.quoted()}.svg"


def _lines(
    profile: Profile, share: float, frame_of: Callable[[Function], str], cuts: Counter[str]
) -> Iterator[tuple[list[str], str, int]]:
    """Each line's callers, the rest of it and its count. `cuts` gets what was summed up."""
    least = profile.instructions * share / 100
    stack: list[str] = []
    deeper: Counter[str] = Counter()  # by function, of everything above `stack`

    def small(nodes: list[CallNode]) -> int:
        counts = (node.inclusive_instructions for node in nodes) if least else ()
        total = sum(count for count in counts if count < least)
        cuts[SMALL] += total
        return total

    def take_deeper() -> Iterator[tuple[list[str], str, int]]:
        cuts[CUT] += deeper.total()
        yield from ((stack, f"{CUT};{frame}", count) for frame, count in deeper.items() if count)
        deeper.clear()

    if rest := small(profile.roots):
        yield stack, SMALL, rest
    for depth, node in profile.walk(least):
        frame, rest = frame_of(node.function), small(node.children)
        if depth >= MAX_DEPTH:
            deeper[frame] += node.instructions
            deeper[SMALL] += rest
            continue
        if deeper:
            yield from take_deeper()
        del stack[depth:]
        if node.instructions:
            yield stack, frame, node.instructions
        stack.append(frame)
        if rest:
            yield stack, SMALL, rest
    yield from take_deeper()


def _expect(
    request: Request, profile: Profile, share: float, frame_of: Callable[[Function], str]
) -> None:
    def size_with(share: float) -> int:
        lines = _lines(profile, share, frame_of, Counter())
        return sum(
            sum(map(len, stack)) + len(stack) + len(f"{last} {count}\n")
            for stack, last, count in lines
        )

    if request.warn and (size := size_with(share)) >= _exporter.HUGE:
        remedy = "for less, raise --min-share"
        for larger in SHARES:  # the larger are the quicker to try
            if larger <= share or (smaller := size_with(larger)) > _exporter.HUGE // 8:
                break
            remedy = f"with --min-share {larger:g} it would take {format_size(smaller)}"
        request.expect(size, remedy)


def _frame(function: Function) -> str:
    name = function.name + INLINED * (function.kind == "inline")
    return _FINAL_NUMBER.sub("_", printable(name).replace(";", ":"))
