"""One pass over a session that counts the calls of a function. The work is in native/census.c."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from ptcap.answers._native import Census
from ptcap.answers.calls.naming import Wanted
from ptcap.answers.timeline import LEAST_SOFTWARE_WAIT, origin_of
from ptcap.decode import _native as native
from ptcap.decode.following import SessionContext
from ptcap.decode.model import Function, Gaps, has_hardware_time, has_waits
from ptcap.decode.schedule import Progress, slices
from ptcap.decode.stacks.thread_stack import FunctionNumbers, ThreadStack

if TYPE_CHECKING:
    from ptcap.reader import Session

CUT_SHORT, BY_CHANCE = 3, 4  # the rankings after those by each measure
ALL = 1 << 62

# As in native/census.h.
FACTS = struct.Struct("<12q")
SHARE = struct.Struct("<5q8x")
PATH = struct.Struct("<6q16x")
_IS_WANTED, _IS_INLINED = 1, 2


class ThreadCensus(NamedTuple):
    entries: int
    whole: int
    cut: int
    total: tuple[int, int, int]
    cut_total: tuple[int, int, int]
    values: bytes  # words, in threes: a measure, a value other than 0, and its calls
    entry_times: bytes  # words, in twos: a time, and the index of the first call that began then
    paths: bytes
    rankings: tuple[list[bytes], ...]  # each call's facts, and then its shares
    pid: int
    tid: int


class Counted(NamedTuple):
    """`functions` are all that ran, by the numbers that paths have for them."""

    threads: list[ThreadCensus]
    functions: list[Function]
    wanted: list[Function]
    gaps: Gaps
    guesses: int
    inline: bool


def count_named(
    session: Session,
    name: str,
    *,
    inline: bool,
    keep: int,
    is_flat: bool = False,
    tid: int | None = None,
    progress: Progress | None = None,
) -> Counted:
    """For the function that a person means by `name`, which is known only once all are."""
    wanted = Wanted(name)

    def count(is_wanted: Callable[[Function], bool], inline: bool) -> Counted:
        return count_calls(session, is_wanted, inline, keep, is_flat, -1, tid, progress)

    counted = count(wanted.fits, inline)
    if not counted.wanted and not inline:
        counted = count(wanted.fits, True)
    chosen = wanted.choose(counted.functions)
    return counted if chosen == set(counted.wanted) else count(chosen.__contains__, counted.inline)


def count_calls(
    session: Session,
    is_wanted: Callable[[Function], bool],
    inline: bool,
    keep: int,
    is_flat: bool,
    only: int,
    tid: int | None,
    progress: Progress | None,
) -> Counted:
    context, gaps, kinds = SessionContext(session, inline=inline), Gaps(), bytearray()
    numbers, origin, by_time = (
        FunctionNumbers(context),
        origin_of(context),
        has_hardware_time(session),
    )
    threads: dict[int, tuple[ThreadStack, native.Spans, Census]] = {}

    def pass_on(spans: native.Spans, census: Census) -> None:
        for function in numbers.functions[len(kinds) :]:
            kinds.append(
                _IS_WANTED * is_wanted(function) | _IS_INLINED * (function.kind == "inline")
            )
        census.follow(spans.take(), kinds)

    for part, _, ran, _ in slices(context, native.MODE_CALLS, tid, progress):
        if part.tid not in threads:
            spans = native.Spans(
                numbers,
                numbers.clock,
                draws_waits=has_waits(session),
                by_time=by_time,
                origin=origin,
            )
            census = Census(keep, is_flat, only, 0 if by_time else LEAST_SOFTWARE_WAIT)
            threads[part.tid] = ThreadStack(context, part, spans=spans), spans, census
        stack, spans, census = threads[part.tid]
        context.add_gaps(part, ran, gaps)
        stack.follow(part)
        pass_on(spans, census)
    results = []
    for thread, (stack, spans, census) in sorted(threads.items()):
        stack.engine.clear()
        pass_on(spans, census)
        results.append(ThreadCensus(*census.finish(), stack.pid, thread))
    functions = numbers.functions
    wanted = [f for f, kind in zip(functions, kinds, strict=True) if kind & _IS_WANTED]
    guesses = sum(stack.engine.guesses for stack, _, _ in threads.values())
    return Counted(results, functions, wanted, gaps, guesses, inline)
