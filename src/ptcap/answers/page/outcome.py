"""What went wrong in a run: a crash, a failure or lost trace, each with its place and stack."""

from __future__ import annotations

from itertools import groupby
from typing import TYPE_CHECKING, Any

from ptcap.answers.crash import crash_site
from ptcap.answers.history import history
from ptcap.answers.page.processes import command_of
from ptcap.decode.stacks.cursor import Cursor, Position
from ptcap.errors import UsageError
from ptcap.text import plural, printable

if TYPE_CHECKING:
    from ptcap.answers.history import ThreadHistory
    from ptcap.answers.page.catalogue import Catalogue
    from ptcap.decode.model import Gaps
    from ptcap.decode.stacks.places import Frame
    from ptcap.reader import Crash, Process, Session

CRASHES_WITH_STACKS = 5
INNER_FRAMES, OUTER_FRAMES = 40, 20
ONLY_THE_END = "This is only the last place that was traced."

Alert = dict[str, Any]


def alerts(session: Session, gaps: Gaps, catalogue: Catalogue) -> list[Alert]:
    found = [_crash(session, crash, catalogue) for crash in session.crashes[:CRASHES_WITH_STACKS]]
    if rest := len(session.crashes) - len(found):
        found.append({"title": f"{plural(rest, 'more process')} crashed"})
    target = session.target
    has_failed = target and (target.returncode or target.timed_out)
    if target and has_failed and all(crash.pid != target.pid for crash in session.crashes):
        found.append(_failure(session, catalogue))
    if not session.complete or any(gap.is_error for gap in gaps):
        found.append(_loss(session, gaps, catalogue))
    return found


def _crash(session: Session, crash: Crash, catalogue: Catalogue) -> Alert:
    process = _process(session, crash.pid)
    who = f"{command_of(process)} crashed" if process and len(session.processes) > 1 else "Crashed"
    alert: Alert = {"title": f"{who} with {printable(str(crash))}"}
    site = crash_site(session, crash, count=0, tail=None)
    notes = ["A handler ran after it."] * crash.is_handled
    if not (site.thread and site.thread.stack):
        return alert | {"notes": [*notes, "The thread that crashed left no trace."]}
    notes += ["That it was this thread is a guess."] * site.is_guess
    notes += [ONLY_THE_END] * (not site.is_at_fault or bool(session.config.filter))
    end = site.thread
    return alert | _stack(end.stack, end.tid, notes + _doubts(end), catalogue)


def _failure(session: Session, catalogue: Catalogue) -> Alert:
    assert session.target
    process, status = _process(session, session.target.pid), session.target.returncode or 0
    title = f"Failed with exit status {status}"
    if session.target.timed_out:
        title = "Ran out of time"
    elif status < 0:
        title = f"Was {process.status if process else f'killed by signal {-status}'}"
    if not (ends := _ends(session, process.tids if process else [])):
        return {"title": title}

    def blame(end: ThreadHistory) -> tuple[bool, bool, bool]:
        names = {frame.function.name for frame in end.stack[:2]}
        is_signalled = bool(session.target and end.tid == session.target.signalled_tid)
        return bool(names & {"_exit", "_Exit", "runtime.exit"}), is_signalled, end.tid == end.pid

    end = max(ends, key=blame)
    is_seen = blame(end)[0] if status > 0 else not session.config.filter
    notes = [ONLY_THE_END] * (not is_seen) + _doubts(end)
    return {"title": title} | _stack(end.stack, end.tid, notes, catalogue)


def _loss(session: Session, gaps: Gaps, catalogue: Catalogue) -> Alert:
    errors = [gap for gap in gaps if gap.is_error]
    title = "The trace has gaps" if errors else "The session is incomplete"
    alert: Alert = {"title": f"{title}, so figures may be too low", "isLoss": True}
    gap = next((gap for gap in errors if gap.instructions), None)
    if not gap:
        return alert
    count = gaps.counts.total() - gaps.counts["window"]
    which = f"the first of {count:,} gaps" if gap is errors[0] and count > 1 else "a gap"
    try:
        cursor = Cursor(session, tid=gap.tid)
        cursor.seek(Position(gap.tid, gap.instructions - 1))
    except UsageError:
        return alert
    return alert | _stack(
        cursor.stack(), gap.tid, [f"Just before {which}: {gap.cause}."], catalogue
    )


def _process(session: Session, pid: int | None) -> Process | None:
    return next((process for process in session.processes if process.pid == pid), None)


def _ends(session: Session, tids: list[int]) -> list[ThreadHistory]:
    try:
        ends = history(session, count=0, tid=tids[0] if len(tids) == 1 else None, tail=None)
    except UsageError:  # it ran nothing that was traced
        return []
    return [end for end in ends if end.tid in tids and end.stack]


def _doubts(end: ThreadHistory) -> list[str]:
    if any(frame.is_guess for frame in end.stack):
        return ["Some frames are a guess: a stack was switched or unwound."]
    return [] if end.is_stack_whole else ["Outer frames may be missing."]


def _stack(stack: list[Frame], tid: int, notes: list[str], catalogue: Catalogue) -> Alert:
    """Innermost first. A frame that repeats is one entry, and a long list loses its middle."""
    frames, depth = [], 0
    for (function, place), same in groupby(stack):
        source, times = place.source if place else None, sum(1 for _ in same)
        frames.append(
            {
                "depth": depth,
                "times": times,
                "function": catalogue.number(function),
                "address": f"{place.address:#x}" if place else "",
                "file": printable(source.file) if source else "",
                "line": source.line if source else 0,
            }
        )
        depth += times
    del frames[INNER_FRAMES:-OUTER_FRAMES]
    return {"thread": tid, "stack": frames, "notes": notes}
