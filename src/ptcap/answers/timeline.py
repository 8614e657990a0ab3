"""Calls laid out along an axis, less those that are too short to see.

With hardware time, a position is nanoseconds since the trace began. Otherwise each thread starts
at 0 and moves on by 1 for each instruction, and by the nanoseconds of each long system call.
"""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ptcap.decode import _native as native
from ptcap.decode.following import RECORD, Follower, Scene, Slice
from ptcap.decode.iterators import slices
from ptcap.decode.model import Function, Gap, has_hardware_time, has_waits
from ptcap.decode.schedule import Progress, all_pieces
from ptcap.decode.stack import Stack

if TYPE_CHECKING:
    from ptcap.reader import Session

ENDLESS = (1 << 64) - 1
# In a software trace, a shorter stay in the kernel is mostly the tracer's own work.
LEAST_SOFTWARE_WAIT = 1_000_000
LENGTHS = [0, *(digit * 10**power for power in range(14) for digit in (1, 2, 5))]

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
    functions that were found running. `events` decodes it again.
    """

    def __init__(
        self, session: Session, start: int = 0, end: int = ENDLESS, progress: Progress | None = None
    ) -> None:
        self.start, self.end = start, end
        self.by_time = has_hardware_time(session)
        self.has_waits = has_waits(session)
        self.scene = Scene(session)
        self.names: dict[int, Function] = {}
        self.callers: dict[tuple[Thread, int], list[int]] = {}
        self.extent = 0
        self.instructions = 0
        self.too_short = self.too_deep = 0
        """The calls in the window that `events` left out."""
        self._progress = progress
        first_tsc = min((piece.tsc for piece in all_pieces(session) if piece.tsc), default=0)
        self.origin = self.scene.time(first_tsc) or 0
        survey = _Pass(self, ENDLESS, 0, is_survey=True)
        for _ in survey.events(self._half(0)):
            pass
        self._counts = survey.counts

    def least_for(self, most: int) -> int:
        """The smallest round length that no more than `most` calls reach."""
        fitting = (
            least for index, least in enumerate(LENGTHS) if sum(self._counts[index:]) <= most
        )
        return next(fitting, LENGTHS[-1])

    def events(self, least: int, depth: int) -> Iterator[Begin | End | Break]:
        """Each thread's in order, without calls shorter than `least` or deeper than `depth`."""
        drawing = _Pass(self, least, depth, is_survey=False)
        yield from drawing.events(self._half(1))
        self.too_short, self.too_deep = sum(drawing.counts), drawing.too_deep

    def ticks(self, nanoseconds: int) -> int:
        clock = self.scene.session.clock
        assert clock
        return min((nanoseconds << clock.shift) // clock.mult, ENDLESS)

    def _half(self, which: int) -> Progress | None:
        if not (progress := self._progress):
            return None
        return lambda done, total: progress((which * total + done) // 2, total)


class _Pass:
    """One decoding of the session. `counts` has the short calls, by their class in LENGTHS."""

    def __init__(self, timeline: Timeline, least: int, depth: int, *, is_survey: bool) -> None:
        self.timeline, self.least, self.depth, self.is_survey = timeline, least, depth, is_survey
        self.counts = array("Q", bytes(8 * len(LENGTHS)))
        self.too_deep = 0
        self.ready: list[Begin | End | Break] = []
        if timeline.by_time:
            self._limits = array("Q", map(timeline.ticks, LENGTHS))
            self._least = self._least_wait = timeline.ticks(max(least - 1, 0))
        else:
            self._limits, self._least = array("Q", LENGTHS), min(least, ENDLESS)
            waits = timeline.has_waits
            self._least_wait = timeline.ticks(LEAST_SOFTWARE_WAIT - 1) if waits else ENDLESS

    def events(self, progress: Progress | None) -> Iterator[Begin | End | Break]:
        timeline = self.timeline
        tracks: dict[Thread, _Track] = {}
        for part, follower, ran, gaps in slices(timeline.scene, native.MODE_CALLS, None, progress):
            thread = part.pid, part.tid
            if thread not in tracks:
                tracks[thread] = _Track(self, thread)
            track = tracks[thread]
            track.begin(part)
            for gap in gaps:
                track.move(part.tsc, ran)
                track.mark(gap)
            self._follow(track, part, follower, ran)
            track.move(0, ran + part.instructions)
            yield from self.ready
            self.ready.clear()
        for track in tracks.values():
            track.clear()
        timeline.extent = max((track.position for track in tracks.values()), default=0)
        timeline.instructions = sum(track.instructions for track in tracks.values())
        yield from self.ready

    def _follow(self, track: _Track, part: Slice, follower: Follower, ran: int) -> None:
        timeline, names, log = self.timeline, self.timeline.names, memoryview(part.log)
        while log:
            running = track.functions[-1] if track.functions else 0
            sizes = self._least, self._least_wait, self._window(ran + track.waited)
            kept, taken = native.sift_calls(
                log, running, timeline.by_time, *sizes, self._limits, self.counts
            )
            log = log[taken:]
            for record in RECORD.iter_unpack(kept):
                kind, flags, address, function, other, count, tsc = record
                if kind == native.RECORD_RESUME:
                    track.resume(other, tsc)
                track.move(tsc, ran + count)
                if kind == native.RECORD_GAP:
                    track.mark(timeline.scene.gap(part, record, ran))
                elif kind == native.RECORD_SUSPEND:
                    track.was_interrupted = bool(flags)
                elif function and function not in names:
                    names |= follower.functions()
                track.transfer(kind, flags, address, function, other)

    def _window(self, position: int) -> tuple[int, int]:
        """In a record's own terms. Without times, `position` is where its count starts from."""
        timeline, clock = self.timeline, self.timeline.scene.session.clock
        if clock and timeline.by_time:
            zero = clock.to_tsc(timeline.origin)
            first, last = zero + timeline.ticks(timeline.start), zero + timeline.ticks(timeline.end)
        else:
            first, last = timeline.start - position, timeline.end - position
        return (ENDLESS, 0) if last < 0 else (min(max(first, 0), ENDLESS), min(last, ENDLESS))


class _Track(Stack):
    """One thread. A frame's `Begin` is held back until it, or one above it, proves long enough."""

    def __init__(self, owner: _Pass, thread: Thread) -> None:
        super().__init__()
        self.position = self.instructions = self.waited = 0
        self.was_interrupted: bool | None = None  # None while it runs, or is lost
        self._pass, self._timeline, self._thread = owner, owner.timeline, thread
        self._frames: list[tuple[Function | str, bool, int, int]] = []  # and where each began
        self._begun = 0  # of the frames
        self._clearings = 0
        self._callers: list[int] | None = None  # whose frames are open, below the stack's
        self._is_caller = False

    def move(self, tsc: int, instructions: int) -> None:
        self.instructions = instructions
        if not self._timeline.by_time:
            self.position = instructions + self.waited
        elif time := self._timeline.scene.time(tsc):
            self.position = max(self.position, time - self._timeline.origin)

    def resume(self, earlier_tsc: int, tsc: int) -> None:
        """Draw the wait that ends now. The software backend timed its start as `earlier_tsc`."""
        timeline, was_interrupted = self._timeline, self.was_interrupted
        self.was_interrupted = None
        if was_interrupted is None or not timeline.has_waits:
            return
        began = self.position
        if timeline.by_time:
            self.move(tsc, self.instructions)
        elif earlier_tsc and not was_interrupted:
            wait = (timeline.scene.time(tsc) or 0) - (timeline.scene.time(earlier_tsc) or 0)
            self.waited += wait if wait >= LEAST_SOFTWARE_WAIT else 0
            self.move(0, self.instructions)
        if self.position > began:
            config = timeline.scene.session.config
            name = "[interrupted]" if was_interrupted else "[system call]"
            name = "[not traced]" if config.filter or config.kernel else name
            self._frames.append((name, True, began, self.instructions))
            self.left(0)

    def mark(self, gap: Gap) -> None:
        self.was_interrupted = None
        if self._timeline.start <= self.position <= self._timeline.end:
            self._pass.ready.append(Break(self._thread, self.position, gap))

    def found_caller(self, function: int) -> None:
        if self._pass.is_survey:
            key = self._thread, self._clearings
            self._timeline.callers.setdefault(key, []).append(function)
        elif self._callers and self._callers[-1] == function:
            self._callers.pop()
            self._is_caller = True

    def entered(self, function: int, called: bool) -> None:
        names, place = self._timeline.names, (self.position, self.instructions)
        if self._callers is None:
            self._callers = self._timeline.callers.get((self._thread, self._clearings), [])[::-1]
            self._frames += [(names[caller], False, *place) for caller in self._callers]
        if self._is_caller:
            self._is_caller = False
        else:
            self._frames.append((names[function], called, *place))

    def left(self, function: int) -> None:
        owner, frames, start, end = (
            self._pass,
            self._frames,
            self._timeline.start,
            self._timeline.end,
        )
        subject, _, began, instructions = frames[-1]
        if self.position >= start and began <= end:
            length = self.position - began
            if len(frames) <= self._begun or (length >= owner.least and len(frames) <= owner.depth):
                for subject, called, began, _ in frames[self._begun :]:
                    owner.ready.append(Begin(self._thread, max(began, start), subject, called))
                ran = self.instructions - instructions
                owner.ready.append(End(self._thread, min(self.position, end), ran))
                self._begun = len(frames) - 1
            elif isinstance(subject, Function) and length >= owner.least:
                owner.too_deep += 1
            elif isinstance(subject, Function):
                owner.counts[bisect_right(LENGTHS, length) - 1] += 1
        frames.pop()

    def clear(self) -> None:
        super().clear()
        while self._frames:
            self.left(0)
        self._clearings += 1
        self._callers = self.was_interrupted = None
