"""Threads' stacks and last steps, as lines for people and as JSON."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ptcap import decode
from ptcap.cli import _decoding
from ptcap.text import plural

if TYPE_CHECKING:
    from ptcap.decode import Frame, Gap, Place, Step, ThreadHistory

NAME_WIDTH = 60


def thread_lines(thread: ThreadHistory, most_frames: int, instructions: bool) -> list[str]:
    title = f"thread {thread.tid}" + (f" ({thread.name})" if thread.name else "")
    lines = [f"{title} of process {thread.pid}" if thread.pid != thread.tid else title]
    lines.append("  stack, innermost first")
    lines += stack_lines(thread.stack, most_frames)
    if guessed := [depth for depth, frame in enumerate(thread.stack) if frame.is_guess]:
        lines.append(f"    (a guess, up to #{guessed[-1]}: a stack was switched or unwound there)")
    elif not thread.is_stack_whole:
        lines.append("    (outer frames may be missing: not all that the thread ran was decoded)")

    steps = [*thread.steps, *filter(None, [thread.interrupted])]
    rows = [step_row(step) for step in steps if not isinstance(step, decode.Gap)]
    listed = iter(_decoding.table(rows, "><<<<", "    "))
    if thread.steps:
        lines.append(f"  last {'instructions' if instructions else 'branches'}, oldest first")
    for step in thread.steps:
        lines.append(f"    gap: {step}" if isinstance(step, decode.Gap) else next(listed))
    if thread.interrupted:
        lines += ["  stopped at", next(listed)]
    return lines


def stack_lines(stack: list[Frame], most: int) -> list[str]:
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


def step_row(step: Step) -> tuple[str, ...]:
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


def thread_json(thread: ThreadHistory) -> dict[str, object]:
    stack = [frame_json(frame) for frame in thread.stack]
    steps = [step_json(step) for step in thread.steps]
    interrupted = thread.interrupted and step_json(thread.interrupted)
    return thread._asdict() | {"stack": stack, "steps": steps, "interrupted": interrupted}


def frame_json(frame: Frame) -> dict[str, object]:
    function, place = frame
    facts = _place_json(place) or {"function": function.name, "image": function.image.filename}
    return {**facts, "kind": function.kind, "is_guess": frame.is_guess}


def step_json(step: Step | Gap) -> dict[str, object]:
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
