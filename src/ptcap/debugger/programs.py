"""What gdb sees at one time: a process, from one exec to the next."""

from __future__ import annotations

from collections import Counter
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from ptcap.errors import UsageError
from ptcap.text import printable, process_label

if TYPE_CHECKING:
    from collections.abc import Iterator

    from ptcap.debugger.motion.track import Track
    from ptcap.decode.stacks.trails import Trails
    from ptcap.reader import Crash, Session


class Program(NamedTuple):
    """`number` counts the address spaces that the process has had, as a slice's `execs` does."""

    pid: int
    number: int


def process_of(session: Session, pid: int | None, tid: int | None) -> int | None:
    """The one that was asked for, or else the one that crashed or the target, if there is one."""
    if tid is not None:
        owners = [thread.pid for thread in session.threads if thread.tid == tid]
        if not owners or pid not in (None, *owners):
            whose = "the trace" if pid is None else f"process {pid}"
            raise UsageError(f"{whose} has no thread {tid}", remedy="`ptcap report` lists them")
        return pid or owners[-1]
    if pid is not None and pid not in {thread.pid for thread in session.threads}:
        raise UsageError(f"the trace has no process {pid}", remedy="`ptcap info` lists them")
    if pid is None and session.crash:
        return session.crash.pid
    return pid or (session.target.pid if session.target else None)


def choose(
    trails: Trails,
    pid: int | None = None,
    tid: int | None = None,
    number: int | None = None,
    position: int | None = None,
) -> tuple[Program, list[int], Track]:
    """The program that has what was given, with its threads and the one to start in."""
    from ptcap.debugger.motion.track import Track

    session, traced = trails.context.session, trails.threads()
    pid = process_of(session, pid, tid) if session.threads else None
    own = {thread.tid for thread in session.threads if thread.pid == pid}
    tids = [other for other in traced if other in own or pid is None]
    crash = next((crash for crash in session.crashes if crash.pid == pid), None)
    signalled = session.target.signalled_tid if session.target else None
    if crash and tid is None:
        signalled = crash.tid or _likeliest_thread(session, crash)
    likely = [first for first in (signalled, pid) if first and first in tids]

    def tracks() -> Iterator[tuple[Program, Track]]:
        for first in [tid] if tid is not None else [*likely, *tids]:
            trail = trails.of(first)
            count = min(trail.reach(1 << 63) - 1, 1 << 63 if position is None else position)
            owner, last = trail.checkpoints[trail.index_of(max(count, 0))].space
            program = Program(owner, last if number is None else number)
            if not (track := Track(trails, program, first)).is_empty:
                yield program, track

    found = next(tracks(), None)
    if not found:
        what = f"thread {tid}" if tid else f"program {number} of process {pid}" if number else None
        raise UsageError(
            f"{what or (f'process {pid}' if pid else 'the session')} has no code that was traced",
            remedy="`ptcap report` lists the threads, and says what is missing",
        )
    program, track = found
    if not track.is_wide:
        raise UsageError("only 64-bit programs can be shown in gdb", remedy="use `ptcap history`")
    times = [0, *trails.context.memory.process(program.pid).execs, 1 << 64]
    start, end = times[program.number : program.number + 2]
    absent = {t.tid for t in session.threads if (t.start or 0) >= end or (t.end or end) < start}
    return program, sorted({*tids} - absent | {track.tid}, key=lambda t: (t != pid, t)), track


@cache
def _likeliest_thread(session: Session, crash: Crash) -> int | None:
    """Where no tracer saw who got the signal."""
    from ptcap.answers.crash import crash_site

    thread = crash_site(session, crash, count=0, tail=1 << 16).thread
    return thread.tid if thread else None


def process_lines(session: Session, current: Program) -> list[str]:
    """The tree of processes, with a line for each program that one ran."""
    lines = [f"  {'PID':>7}  PROGRAM  COMMAND"]
    spaces = Counter(
        event.pid
        for event in session.task_events
        if event.kind == "exec" or (event.kind == "fork" and event.ppid != event.pid)
    )
    for process in session.processes:
        unknown = process_label(process.name)
        names = [" ".join(argv)[:60] if argv else unknown for argv in process.commands]
        names[-1] += f"  ({process.status})"
        for number, name in enumerate(["[forked]"] * (spaces[process.pid] > len(names)) + names, 1):
            mark, indent = " *"[(process.pid, number) == current], "  " * min(process.depth, 20)
            lines.append(printable(f"{mark} {process.pid:>7}  {number:>7}  {indent}{name}"))
    return lines
