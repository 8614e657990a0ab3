"""A timeline of each thread's calls, waits and gaps, for Perfetto.

A call's category is its image. It has `debug.instructions`, callees included, and may have
`debug.inlined`, or `debug.found_running` where the call itself is not in the trace. A wait has the
category `wait`, and is `[system call]`, `[interrupted]`, or with --filter or --kernel `[not
traced]`. A gap is an instant, `[gap: KIND]`, with `debug.cause`. A fiber's slices end when it is
suspended, and begin again when it resumes. What was left out is under Global Track Events.
"""

from __future__ import annotations

from functools import lru_cache
from typing import BinaryIO

from ptcap.answers.timeline import LEAST_SOFTWARE_WAIT, Begin, Break, End, Thread, Timeline
from ptcap.decode import Function, Gaps
from ptcap.decode.model import KEPT_GAPS, guess_note
from ptcap.decode.stacks.thread_stack import ENDLESS
from ptcap.errors import SessionError, UsageError
from ptcap.export._exporter import Request
from ptcap.export.decoded import decoding
from ptcap.export.decoded.perfetto_protobuf import TraceWriter
from ptcap.export.raw.trace_and_code import traced_pids
from ptcap.reader.session.directory import Session
from ptcap.text import plural, printable
from ptcap.units import parse_time

MOST_CALLS = 200_000  # without --min-duration
MAX_DEPTH = 500  # Perfetto nests no more than 512 slices
BYTES_FOR_A_CALL = 53  # its two events
REMEMBERED_EVENTS = 1 << 16


def write(request: Request) -> str:
    session, options = request.session, request.options
    decoding.require_branches(session)
    start, end = _nanoseconds(options.start, 0), _nanoseconds(options.end, ENDLESS)
    least = _nanoseconds(options.min_duration, 0)
    if start >= end:
        raise UsageError(
            f"--start {_spelled(start)} is not before --end {_spelled(end)}",
            remedy="both count from the beginning of the trace",
        )
    if options.one_clock and session.times == "none":
        raise SessionError(
            f"{session.path} has no times, so its threads have no clock in common",
            remedy="record with --preset default",
        )
    views = bool(options.inline), bool(options.one_clock)
    timeline = Timeline(session, start, end, request.progress, *views)
    decoding.require_instructions(session, timeline.instructions > 0)
    if start > timeline.extent:
        raise UsageError(
            f"--start is {_spelled(start)}, but the timeline ends at {_spelled(timeline.extent)}",
            remedy="give an earlier time, with its unit",
        )
    if options.min_duration is None:
        least = timeline.least_for(MOST_CALLS)
    remedy = "for less, raise --min-duration, or narrow it with --start and --end"
    request.expect(timeline.count_of(least) * BYTES_FOR_A_CALL, remedy)

    with request.path.open("wb") as file:
        drawing = _Drawing(session, file)
        for event in timeline.events(least, MAX_DEPTH):
            drawing.add(event)
        _note_layout(request, timeline)
        _note_omissions(request, timeline, least, drawing)
        drawing.explain(start, request.notes)
    return f"xdg-open https://ui.perfetto.dev  # then Open trace file: {request.quoted()}"


class _Drawing:
    def __init__(self, session: Session, file: BinaryIO) -> None:
        self.gaps = Gaps()
        self.calls = 0
        self._writer = TraceWriter(file)
        self._names = {thread.tid: printable(thread.name or "") for thread in session.threads}
        # Around a switch, estimated times can give a moment of the trace to any other process.
        known = traced_pids(session) | {mapping.pid for mapping in session.mappings}
        self._unrelated = {thread.pid for thread in session.threads} - known
        self._tracks: dict[Thread, int] = {}
        self._pids: set[int] = set()
        self._beginning = lru_cache(REMEMBERED_EVENTS)(self._new_beginning)
        self._ending = lru_cache(REMEMBERED_EVENTS)(self._writer.ending)

    def add(self, event: Begin | End | Break) -> None:
        if event.thread[0] in self._unrelated:
            return
        track = self._tracks.get(event.thread) or self._new_track(event.thread)
        if isinstance(event, Begin):
            self.calls += isinstance(event.subject, Function)
            encoded = self._beginning(track, event.subject, event.called)
        elif isinstance(event, End):
            encoded = self._ending(track, instructions=event.instructions)
        else:
            gap = event.gap
            self.gaps.add(gap)
            if self.gaps.counts[gap.kind] > KEPT_GAPS:
                return
            cause = printable(str(gap))
            encoded = self._writer.instant(track, f"[gap: {gap.kind}]", "gap", cause=cause)
        self._writer.write(event.position, encoded)

    def explain(self, position: int, notes: list[str]) -> None:
        """Each note is the name of a track, where whoever opens the file sees it."""
        for note in map(printable, notes):
            instant = self._writer.instant(self._writer.track(f"ptcap: {note}"), note, "note")
            self._writer.write(position, instant)

    def _new_track(self, thread: Thread) -> int:
        pid, tid = thread
        if pid not in self._pids:
            self._pids.add(pid)
            self._writer.process(pid, self._names.get(pid, ""))
        self._tracks[thread] = self._writer.thread(pid, tid, self._names.get(tid, ""))
        return self._tracks[thread]

    def _new_beginning(self, track: int, subject: Function | str, called: bool) -> bytes:
        if isinstance(subject, str):
            return self._writer.beginning(track, subject, "wait")
        details = {} if called else {"found_running": True}
        details |= {"inlined": True} if subject.kind == "inline" else {}
        name, image = printable(subject.name), printable(subject.image.name)
        return self._writer.beginning(track, name, image, **details)


def _note_layout(request: Request, timeline: Timeline) -> None:
    session = request.session
    if timeline.is_spread:
        request.notes += [
            "all threads are on one clock, whose times include the overhead of tracing",
            "between system calls and the tracer's looks, 1 ms or more apart, times are estimated "
            "from instruction counts",
        ]
        if session.config.filter:
            request.notes.append("time spent outside --filter is spread over the calls around it")
        return
    if timeline.by_time:
        if not session.config.cyc:
            request.notes.append(
                "times are coarse; to time short calls, record with --preset timing"
            )
        return
    layout = "laid out by instruction count: each thread starts at 0, and 1 ns is 1 instruction"
    if timeline.has_waits:
        request.notes += [
            f"a software trace is {layout}",
            f"a system call of {_spelled(LEAST_SOFTWARE_WAIT)} or more adds its measured time, "
            "the tracer's included",
        ]
    elif session.config.tsc and session.config.filter:
        request.notes.append(f"a software trace is {layout}; to see waits, record without --filter")
    else:
        request.notes.append(
            f"a trace without times is {layout}; to see waits, record with --preset default"
        )
    if timeline.threads > 1 and session.times == "inflated":
        request.notes.append(
            f"the {timeline.threads:,} threads do not line up; --one-clock puts them on one clock"
        )


def _note_omissions(request: Request, timeline: Timeline, least: int, drawing: _Drawing) -> None:
    if timeline.start or timeline.end < timeline.extent:
        window = f"{_spelled(timeline.start)} to {_spelled(min(timeline.end, timeline.extent))}"
        request.notes.append(f"shows {window}, of {_spelled(timeline.extent)}")
    if timeline.too_short:
        request.notes.append(
            f"left out {plural(timeline.too_short, 'call')} shorter than {_spelled(least)}, and "
            f"kept {drawing.calls:,}; see more with --start and --end, or --min-duration"
        )
    if timeline.too_deep:
        request.notes.append(
            f"left out {plural(timeline.too_deep, 'call')} more than {MAX_DEPTH} deep, which "
            "Perfetto cannot show"
        )
    if max(drawing.gaps.counts.values(), default=0) > KEPT_GAPS:
        request.notes.append(f"only the first {KEPT_GAPS:,} gaps of each kind are marked")
    request.notes += [guess_note(timeline.guesses)] * bool(timeline.guesses)
    decoding.note_unseen(request, drawing.gaps)


def _nanoseconds(time: float | str | None, default: int) -> int:
    return default if time is None else min(round(parse_time(time) * 1e9), ENDLESS)


def _spelled(nanoseconds: int) -> str:
    """As the options take it."""
    for unit, size in (("s", 10**9), ("ms", 10**6), ("us", 10**3)):
        if nanoseconds >= size:
            return f"{nanoseconds / size:.3f}".rstrip("0").rstrip(".") + unit
    return f"{nanoseconds}ns"
