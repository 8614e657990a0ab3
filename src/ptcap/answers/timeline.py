"""Calls laid out along an axis, less those that are too short to see.

With hardware time, a position is nanoseconds since the trace began. Otherwise each thread starts
at 0 and moves on by 1 for each instruction, and by the nanoseconds of each long system call.
On one clock, a software trace has nanoseconds too, spread over the instructions between its times.
"""

from __future__ import annotations

import struct
from bisect import bisect_right
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ptcap.decode import _native as native
from ptcap.decode.following import SessionContext, Slice
from ptcap.decode.model import Function, Gap, has_hardware_time, has_waits
from ptcap.decode.records import SPAN_EVENT, gap_at
from ptcap.decode.schedule import Progress, all_pieces, slices
from ptcap.decode.stacks.thread_stack import ENDLESS, FunctionNumbers, ThreadStack

if TYPE_CHECKING:
    from ptcap.reader import Session

# In a software trace, a shorter stay in the kernel is mostly the tracer's own work.
LEAST_SOFTWARE_WAIT = 1_000_000
LENGTHS = [0, *(digit * 10**power for power in range(14) for digit in (1, 2, 5))]
_MARK = struct.Struct("<QQ")  # Mark, of stacks/spans.h

Thread = tuple[int, int]  # pid and tid


class Begin(NamedTuple):
    """A call begins, or a wait, which has a name in place of a function."""

    thread: Thread
    position: int
    subject: Function | str
    called: bool


class End(NamedTuple):
    """The thread's newest `Begin` ends, after `instructions` of its own and its callees'."""

    thread: Thread
    position: int
    instructions: int


class Break(NamedTuple):
    thread: Thread
    position: int
    gap: Gap


class Timeline:
    """The calls that touch the window from `start` to `end`, cut to fit it.

    Making one decodes the session, to learn `extent`, how long the calls are, and who called the
    functions that were found running. `events` decodes it again. `one_clock` takes a further
    pass, before those.
    """

    def __init__(
        self,
        session: Session,
        start: int = 0,
        end: int = ENDLESS,
        progress: Progress | None = None,
        inline: bool = False,
        one_clock: bool = False,
    ) -> None:
        self.start, self.end = start, end
        self.is_spread = one_clock and session.times == "inflated"
        self.by_time = has_hardware_time(session) or self.is_spread
        self.has_waits = has_waits(session)
        self.extent = self.instructions = self.guesses = 0
        self.too_short = self.too_deep = 0
        """The calls in the window that `events` left out."""
        self._context = context = SessionContext(session, inline=inline)
        self._numbers = FunctionNumbers(context)
        self._progress = progress
        self._origin = origin_of(context)
        self._passes = 0
        self._ran: dict[Thread, int] = {}
        self._marks: dict[Thread, bytes] = {}
        self._survey: dict[Thread, native.Spans] = {}
        if self.is_spread:
            self._marks = self._marks_of(self._surveyed())
        self._survey = self._surveyed()

    @property
    def threads(self) -> int:
        return sum(map(bool, self._ran.values()))

    def count_of(self, least: int) -> int:
        """At most how many calls are that long or longer."""
        return sum(_too_short(self._survey)[bisect_right(LENGTHS, least) - 1 :])

    def least_for(self, most: int) -> int:
        """The smallest round length that no more than `most` calls reach."""
        counts = _too_short(self._survey)
        fitting = (least for index, least in enumerate(LENGTHS) if sum(counts[index:]) <= most)
        return next(fitting, LENGTHS[-1])

    def events(self, least: int, depth: int) -> Iterator[Begin | End | Break]:
        """Each thread's in order, without calls shorter than `least` or deeper than `depth`."""
        drawn: dict[Thread, native.Spans] = {}
        yield from self._pass(drawn, least, depth)
        self.too_short = sum(_too_short(drawn))
        self.too_deep = sum(spans.too_deep for spans in drawn.values())

    def _surveyed(self) -> dict[Thread, native.Spans]:
        spans: dict[Thread, native.Spans] = {}
        for _ in self._pass(spans, ENDLESS, 0):
            pass
        return spans

    def _marks_of(self, survey: dict[Thread, native.Spans]) -> dict[Thread, bytes]:
        """No time follows a thread's last instructions. They get 1 ns each, if it lived so long."""
        ends = {thread[:2]: thread.end for thread in self._context.session.threads}
        found = {thread: spans.take_marks() for thread, spans in survey.items()}
        for thread, marks in found.items():
            if marks:
                count, time = _MARK.unpack(marks[-_MARK.size :])
                end = min(time + self._ran[thread] - count, ends.get(thread) or ENDLESS, ENDLESS)
                found[thread] += _MARK.pack(self._ran[thread], max(end, time + 1) & ENDLESS)
        return found

    def _pass(
        self, spans: dict[Thread, native.Spans], least: int, depth: int
    ) -> Iterator[Begin | End | Break]:
        """Decode the session, and leave each thread's spans in `spans`."""
        context = self._context
        stacks: dict[Thread, ThreadStack] = {}
        progress = self._share_of_progress()
        for part, _, ran, gaps in slices(context, native.MODE_CALLS, None, progress):
            thread = part.pid, part.tid
            if thread not in stacks:
                spans[thread] = self._new_spans(thread, least, depth)
                stacks[thread] = ThreadStack(context, part, spans=spans[thread])
            stacks[thread].begin(part)
            for gap in gaps:
                stacks[thread].engine.move_on(0, part.tsc)
                yield from self._taken(thread, spans[thread])
                if self.start <= spans[thread].position <= self.end:
                    yield Break(thread, spans[thread].position, gap)
            stacks[thread].follow(part)
            yield from self._taken(thread, spans[thread], part, ran)
        for thread, stack in stacks.items():
            stack.engine.clear()
            yield from self._taken(thread, spans[thread])
        self.extent = max((own.position for own in spans.values()), default=0)
        self._ran = {thread: stack.instructions for thread, stack in stacks.items()}
        self.instructions = sum(self._ran.values())
        self.guesses = sum(stack.engine.guesses for stack in stacks.values())

    def _new_spans(self, thread: Thread, least: int, depth: int) -> native.Spans:
        return native.Spans(
            self._numbers,
            self._numbers.clock,
            least=least,
            deepest=depth,
            window=(self.start, self.end),
            least_wait=0 if self.by_time else LEAST_SOFTWARE_WAIT,
            draws_waits=self.has_waits,
            by_time=self.by_time,
            origin=self._origin,
            callers=self._survey[thread].callers if self._survey else None,
            notes_marks=self.is_spread and not self._marks,
            marks=self._marks.get(thread, b""),
        )

    def _taken(
        self, thread: Thread, spans: native.Spans, part: Slice | None = None, ran: int = 0
    ) -> Iterator[Begin | End | Break]:
        functions = self._numbers.functions
        for kind, subject, _, flags, _, _, position, count in SPAN_EVENT.iter_unpack(spans.take()):
            if kind == native.SPAN_ENTER:
                what = functions[subject] if subject >= 0 else self._name_of_wait(subject)
                yield Begin(thread, position, what, bool(flags & native.SPAN_CALLED))
            elif kind == native.SPAN_LEAVE:
                yield End(thread, position, count)
            elif part and self.start <= position <= self.end:
                gap = self._context.gap(part, gap_at(part.log, subject), ran)
                yield Break(thread, position, gap)

    def _name_of_wait(self, subject: int) -> str:
        config = self._context.session.config
        if config.filter or config.kernel:
            return "[not traced]"
        return "[interrupted]" if subject == native.SPAN_INTERRUPTION else "[system call]"

    def _share_of_progress(self) -> Progress | None:
        which, passes = self._passes, 2 + self.is_spread
        self._passes += 1
        if not (progress := self._progress):
            return None
        return lambda done, total: progress((which * total + done) // passes, total)


def origin_of(context: SessionContext) -> int:
    """The time at which the trace began, or 0."""
    tscs = (piece.tsc for piece in all_pieces(context.session) if piece.tsc)
    return context.time(min(tscs, default=0)) or 0


def _too_short(threads: dict[Thread, native.Spans]) -> list[int]:
    """The calls that were, by their class in LENGTHS."""
    counts = (memoryview(spans.too_short()).cast("Q") for spans in threads.values())
    return [*map(sum, zip(*counts, strict=True))]
