"""Every call: as a stream of frames that open and close, or as columns."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from ptcap.decode import _native as native
from ptcap.decode.following import SessionContext, Slice
from ptcap.decode.model import Function, Gap, Gaps
from ptcap.decode.records import SPAN_EVENT, gap_at
from ptcap.decode.schedule import Progress, slices
from ptcap.decode.stacks.thread_stack import ENDLESS, FunctionNumbers, ThreadStack
from ptcap.errors import UsageError

if TYPE_CHECKING:
    from ptcap.reader import Session


class Enter(NamedTuple):
    """A frame opens, `depth` frames above the outermost. `instructions` counts the thread's so far.

    `called` is false where the function was found running, as at the start of a trace or when its
    fiber is resumed.
    """

    pid: int
    tid: int
    function: Function
    depth: int
    time: int | None
    instructions: int
    called: bool


class Leave(NamedTuple):
    """The newest frame closes: by a return, unwinding, a switch of stack or the trace's end."""

    pid: int
    tid: int
    function: Function
    depth: int
    time: int | None
    instructions: int


def calls(
    session: Session,
    *,
    tid: int | None = None,
    progress: Progress | None = None,
    inline: bool = False,
) -> Iterator[Enter | Leave | Gap]:
    """Every frame that opens and closes. Each `Enter` has its `Leave`, properly nested."""
    context = SessionContext(session, inline=inline)
    numbers = FunctionNumbers(context)
    threads: dict[int, tuple[ThreadStack, native.Spans, Slice]] = {}

    def events(spans: native.Spans, part: Slice, ran: int) -> Iterator[Enter | Leave | Gap]:
        functions, who, new = numbers.functions, (part.pid, part.tid), tuple.__new__
        for kind, subject, depth, flags, count, time, _, _ in SPAN_EVENT.iter_unpack(spans.take()):
            if kind == native.SPAN_ENTER:
                called = bool(flags & native.SPAN_CALLED)
                yield new(Enter, (*who, functions[subject], depth, time or None, count, called))
            elif kind == native.SPAN_LEAVE:
                yield new(Leave, (*who, functions[subject], depth, time or None, count))
            else:
                yield context.gap(part, gap_at(part.log, subject), ran)

    for part, _, ran, gap in slices(context, native.MODE_CALLS, tid, progress):
        if part.tid not in threads:
            spans = native.Spans(numbers, numbers.clock)
            threads[part.tid] = ThreadStack(context, part, spans=spans), spans, part
        stack, spans, previous = threads[part.tid]
        threads[part.tid] = stack, spans, part._replace(log=b"")
        stack.begin(part)
        yield from events(spans, previous, ran)
        yield from gap
        stack.follow(part)
        yield from events(spans, part, ran)
    for stack, spans, last in threads.values():
        stack.engine.clear()
        yield from events(spans, last, 0)


@dataclass(frozen=True)
class CallTable:
    """One thread's calls in order of entry, as columns of 64-bit integers.

    `function` is an index into `functions`. `parent` is the row of the nearest call in the table
    that this one is within, or -1. `start` and `end` count the thread's instructions, so each is a
    position. Times are the session's nanoseconds, or 0, and `waited` is those in system calls.
    A call whose fiber was suspended goes on in a later row, which `continues` the earlier.

    `depth` counts the frames below a call, in the table or not. A row takes 80 bytes.
    """

    CALLED = native.SPAN_CALLED
    """One of `flags`: the row starts with the call, and was not found running or resumed."""
    SUSPENDED = native.SPAN_SUSPENDED
    """It ends with a switch to another stack."""
    UNFINISHED = native.SPAN_UNFINISHED
    """It ends with the trace, a break in it, or an exec."""
    HAS_GAP = native.SPAN_HAS_GAP

    pid: int
    tid: int
    functions: list[Function] = field(repr=False)
    gaps: Gaps
    # As SpanRow, of spans.h.
    function: memoryview = field(repr=False)
    parent: memoryview = field(repr=False)
    depth: memoryview = field(repr=False)
    flags: memoryview = field(repr=False)
    start: memoryview = field(repr=False)
    end: memoryview = field(repr=False)
    start_time: memoryview = field(repr=False)
    end_time: memoryview = field(repr=False)
    waited: memoryview = field(repr=False)
    continues: memoryview = field(repr=False)

    def __len__(self) -> int:
        return len(self.function)


_COLUMNS = 10


def call_tables(
    session: Session,
    *,
    only: Callable[[Function], bool] | None = None,
    least: int = 0,
    deepest: int | None = None,
    between: tuple[int, int] | None = None,
    tid: int | None = None,
    inline: bool = False,
    progress: Progress | None = None,
) -> list[CallTable]:
    """The calls of each thread, by thread id, with no Python object for each call.

    `only` is asked once about each function. A call is also left out if it has fewer than `least`
    instructions, has `deepest` frames or more below it, or does not touch the stretch `between`
    two counts of its thread's instructions.
    """
    if min(least, deepest or 0, *(between or ())) < 0:
        raise UsageError("a limit on calls is negative", remedy="give counts from 0 up")
    context = SessionContext(session, inline=inline)
    numbers = FunctionNumbers(context, only)
    threads: dict[int, tuple[ThreadStack, native.Spans, Gaps]] = {}
    for part, _, ran, _ in slices(context, native.MODE_CALLS, tid, progress):
        if part.tid not in threads:
            spans = native.Spans(
                numbers,
                numbers.clock,
                as_rows=True,
                least=least,
                deepest=ENDLESS if deepest is None else deepest,
                window=between or (0, ENDLESS),
            )
            threads[part.tid] = ThreadStack(context, part, spans=spans), spans, Gaps()
        stack, _, gaps = threads[part.tid]
        context.add_gaps(part, ran, gaps)
        stack.follow(part)
    tables = []
    for thread, (stack, spans, gaps) in sorted(threads.items()):
        stack.engine.clear()
        words = memoryview(spans.take()).cast("q")
        columns = (words[column::_COLUMNS] for column in range(_COLUMNS))
        tables.append(CallTable(stack.pid, thread, numbers.functions, gaps, *columns))
    return tables
