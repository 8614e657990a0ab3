"""Where a crash happened, as lines for people and as JSON."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ptcap.answers.crash import SILENT_LOOP, CrashSite, crash_site
from ptcap.cli import _decoding, _stacks, _value_calls

if TYPE_CHECKING:
    from ptcap.reader import Session

CRASH_FRAMES, CRASH_STEPS, CRASH_TAIL = 10, 6, 8 << 20


def crash_lines(session: Session) -> list[str]:
    """The stack and the last few branches of the thread that crashed."""
    if not session.crash:
        return []
    site = crash_site(session, session.crash, count=CRASH_STEPS, tail=CRASH_TAIL)
    return [*site_lines(site, CRASH_FRAMES, False), ""]


def site_lines(site: CrashSite, most_frames: int, instructions: bool) -> list[str]:
    title, lines = "the thread that crashed is not in the trace that was decoded", list[str]()
    if site.thread:
        title, *lines = _stacks.thread_lines(site.thread, most_frames, instructions)
        if site.is_guess:
            title += ", which is only the likeliest to have crashed"
        elif not site.is_at_fault:
            title += ", where its trace ends: the fault itself is not in what was decoded"
        elif site.crash.is_handled:
            title += ", up to the signal"
    if operands := site.operands:
        step = operands.instruction
        if not site.is_at_fault:
            lines += ["  faulted at", *_decoding.table([_stacks.step_row(step)], "><<<<", "    ")]
        used = [f"{name} = {value:#x}" for name, value in operands.registers.items()]
        used += [f"memory at {address:#x}" for address in operands.addresses]
        which = f"`{step.text}`" if step.target else "it"
        lines += [f"  {which} used {', '.join(used)}"] if used else []
    return ["", title, *lines, *[f"  ({SILENT_LOOP})"] * site.is_in_silent_loop]


def site_json(session: Session, site: CrashSite) -> dict[str, object]:
    operands = site.operands
    return site.crash.to_json() | {
        "thread": site.thread and _stacks.thread_json(site.thread),
        "is_thread_a_guess": site.is_guess,
        "is_thread_at_fault": site.is_at_fault,
        "is_in_silent_loop": site.is_in_silent_loop,
        "instruction": operands and _stacks.step_json(operands.instruction),
        "registers_used": operands and operands.registers,
        "addresses_used": operands and operands.addresses,
        "values": [_value_calls.as_json(found) for found in _value_calls.of_crash(session, site)],
    }
