"""`ptcap history`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ptcap import decode
from ptcap.answers.history import leaves_threads_out
from ptcap.cli import _decoding, _show
from ptcap.cli._progress import progress
from ptcap.reader.session.directory import Session, load
from ptcap.text import plural
from ptcap.units import parse_size

if TYPE_CHECKING:
    from ptcap.decode import Frame, Gap, Place, Step, ThreadHistory

LISTED_FRAMES = 64
NAME_WIDTH = 60
CRASH_FRAMES, CRASH_STEPS, CRASH_TAIL = 10, 6, 8 << 20


@click.command("history")
@_show.session_argument
@click.option("-n", "--count", type=click.IntRange(0), default=16, help="How many to show (16).")
@click.option("-i", "--instructions", is_flag=True, help="Show instructions, not taken branches.")
@_decoding.thread_option
@click.option(
    "--tail",
    default="64M",
    metavar="SIZE",
    help="Decode this much of the end of each stream (64M), or `all`. Older frames are missing.",
)
@_show.json_option
def command(
    path: Path, count: int, instructions: bool, tid: int | None, tail: str, as_json: bool
) -> None:
    """Show the call stack that each thread ended with, and the last branches that it took.

    The stack comes from the calls and returns in the trace, so it is right even where the
    program's own stack was overwritten.

    \b
    Examples:
      ptcap history out
      ptcap history out --instructions -n 100 --tid 4242
    """
    size = None if tail == "all" else parse_size(tail)
    session = load(path)
    with progress("decoding") as update:
        threads = decode.history(
            session,
            count=count,
            every_instruction=instructions,
            tid=tid,
            tail=size,
            progress=update,
        )
    if as_json:
        facts = {"backend": session.backend, "complete": session.complete}
        timed = {"has_hardware_time": decode.has_hardware_time(session)}
        listed = {"threads": [_thread_json(thread) for thread in threads]}
        _show.echo_json({**facts, **timed, "missing": _decoding.fault_lines(session), **listed})
        return
    lines = []
    for thread in threads:
        lines += ["", *_thread_lines(thread, LISTED_FRAMES, instructions)]
    lines = lines[1:] or ["no thread ran any traced code"]
    if tid is None and leaves_threads_out(session, size):
        lines.append(f"threads that ran only before the last {tail} are left out; see --tail")
    _show.echo_lines(lines + _decoding.fault_lines(session))


def crash_lines(session: Session) -> list[str]:
    """The stack and the last few branches of the thread that crashed."""
    pid = session.target.pid if session.target else None
    tids = {thread.tid for thread in session.threads if thread.pid == pid}
    if session.target and session.target.signalled_tid in tids:
        tids = {session.target.signalled_tid}
    if len(tids) != 1:
        ends = decode.history(session, count=0, tail=1 << 16, sources=False)
        suspects = sorted((end for end in ends if end.pid == pid), key=_suspicion)
        tids = {thread.tid for thread in suspects[-1:]}
    threads = [
        thread
        for tid in tids
        for thread in decode.history(session, count=CRASH_STEPS, tid=tid, tail=CRASH_TAIL)
    ]
    return [line for t in threads for line in ("", *_thread_lines(t, CRASH_FRAMES, False), "")]


def _suspicion(thread: ThreadHistory) -> tuple[bool, bool, int]:
    """Where no tracer saw who got the signal. Those that did not are mostly waiting."""
    innermost = [frame.function.name for frame in thread.stack[:4]]
    is_plain = any(name in ("[unmapped]", "abort", "raise", "gsignal") for name in innermost)
    return is_plain, thread.interrupted is not None, thread.time or 0


def _thread_lines(thread: ThreadHistory, most_frames: int, instructions: bool) -> list[str]:
    title = f"thread {thread.tid}" + (f" ({thread.name})" if thread.name else "")
    lines = [f"{title} of process {thread.pid}" if thread.pid != thread.tid else title]
    lines.append("  stack, innermost first")
    lines += _stack_lines(thread.stack, most_frames)
    if guessed := [depth for depth, frame in enumerate(thread.stack) if frame.is_guess]:
        lines.append(f"    (a guess, up to #{guessed[-1]}: a stack was switched or unwound there)")
    elif not thread.is_stack_whole:
        lines.append("    (outer frames may be missing: not all that the thread ran was decoded)")

    steps = [*thread.steps, *filter(None, [thread.interrupted])]
    rows = [_step_row(step) for step in steps if not isinstance(step, decode.Gap)]
    listed = iter(_decoding.table(rows, "><<<<", "    "))
    if thread.steps:
        lines.append(f"  last {'instructions' if instructions else 'branches'}, oldest first")
    for step in thread.steps:
        lines.append(f"    gap: {step}" if isinstance(step, decode.Gap) else next(listed))
    if thread.interrupted:
        lines += ["  stopped at", next(listed)]
    return lines


def _stack_lines(stack: list[Frame], most: int) -> list[str]:
    """The middle of a deep stack is left out."""
    outer = most // 3
    skipped = range(most - outer, len(stack) - outer) if len(stack) > most + 1 else range(0)
    rows = []
    for depth, (function, place) in enumerate(stack):
        if depth not in skipped:
            columns = (
                _place_row(place) if place else ("", _decoding.label(function, NAME_WIDTH), "")
            )
            image = function.image.name if function.size or function.kind == "inline" else ""
            rows.append((f"#{depth}", *columns, image))
    lines = list(_decoding.table(rows, "<><<<", "    "))
    if skipped:
        lines.insert(skipped.start, f"    ... {plural(len(skipped), 'frame')} ...")
    return lines


def _step_row(step: Step) -> tuple[str, ...]:
    target = step.target
    arrow = ""
    if target:
        arrow = f"-> {_label(target)}" + ("" if target.function.size else f" {target.address:#x}")
    return (*_place_row(step.place), step.text, arrow)


def _place_row(place: Place) -> tuple[str, str, str]:
    source = f"{os.path.basename(place.source.file)}:{place.source.line}" if place.source else ""
    return f"{place.address:#x}", _label(place), source


def _label(place: Place) -> str:
    distance = str(place).removeprefix(place.function.name)
    return _decoding.label(place.function, NAME_WIDTH) + distance


def _thread_json(thread: ThreadHistory) -> dict[str, object]:
    stack = [_frame_json(frame) for frame in thread.stack]
    steps = [_step_json(step) for step in thread.steps]
    interrupted = thread.interrupted and _step_json(thread.interrupted)
    return thread._asdict() | {"stack": stack, "steps": steps, "interrupted": interrupted}


def _frame_json(frame: Frame) -> dict[str, object]:
    function, place = frame
    facts = _place_json(place) or {"function": function.name, "image": function.image.filename}
    return {**facts, "kind": function.kind, "is_guess": frame.is_guess}


def _step_json(step: Step | Gap) -> dict[str, object]:
    if isinstance(step, decode.Gap):
        return {"gap": _decoding.gap_json(step)}
    facts = {"text": step.text, "target": _place_json(step.target), "time": step.time}
    return {**(_place_json(step.place) or {}), **facts}


def _place_json(place: Place | None) -> dict[str, object] | None:
    if not place:
        return None
    file, line = place.source or (None, None)
    function = {"function": place.function.name, "image": place.function.image.filename}
    return {
        "address": place.address,
        **function,
        "offset": place.offset,
        "file": file,
        "line": line,
    }
