"""`history --value`: the calls that took or returned a value, as lines and as JSON."""

from __future__ import annotations

import contextlib
import math
from typing import TYPE_CHECKING, NamedTuple

from ptcap import decode
from ptcap.cli import _stacks
from ptcap.errors import UsageError
from ptcap.reader.session import layout
from ptcap.text import plural

if TYPE_CHECKING:
    from ptcap.answers.calls.by_value import HeapBlock
    from ptcap.answers.crash import CrashSite
    from ptcap.decode import ValueCall
    from ptcap.reader import Session

LISTED_FRAMES = 16
CRASH_CALLS, CRASH_VALUES = 4, 2
CRASH_BLOCKS = 50_000  # of each thread's newest, which are searched without being asked
_LOWEST_POINTER = 1 << 16
_GENERAL = ("rdi", "rsi", "rax", "rbx", "rcx", "rdx", "rbp", *(f"r{n}" for n in range(8, 16)))


class Answer(NamedTuple):
    value: int | float | str
    name: str | None  # of the register or the argument that held it
    calls: list[ValueCall]
    has_more: bool
    remark: str = ""
    block: HeapBlock | None = None  # that the value lies inside: the calls are those of its start


def ask(session: Session, text: str, count: int, tid: int | None) -> Answer:
    """A register and `address` are those of the crash, and are looked for in its process."""
    if (value := _literal(text)) is not None:
        exact = _answer(session, value, None, count, None, tid)
        return _or_inside(session, exact, count, None, tid)
    crash = next((c for c in session.crashes if tid and c.tid == tid), session.crash)
    known = {**(crash.registers or {}), "address": crash.address} if crash else {}
    if not crash or (held := known.get(name := text.removeprefix("$").lower())) is None:
        raise UsageError(
            f"{text!r} is not a number, nor anything that is known of a crash in this session",
            remedy=f"give one such as 0x55d0c0de12a0 or rdi, or for a string '\"{text}\"'",
        )
    exact = _answer(session, held, name, count, crash.pid, tid)
    return _or_inside(session, exact, count, crash.pid, tid)


def of_crash(session: Session, site: CrashSite) -> list[Answer]:
    """For the pointers that the instruction used, or the call that it is in, or other registers."""
    if layout.WATCHED not in session.checksums.names or not (registers := site.crash.registers):
        return []
    from ptcap.answers.calls.by_value import pointers_given

    used = site.operands.registers if site.operands else {}
    given = pointers_given(session, site.thread.tid, site.thread.stack) if site.thread else {}
    others = {name: registers[name] for name in _GENERAL if name in registers}
    pid, tried = site.crash.pid, set[int]()
    found: list[Answer] = []
    for held, remark in (used, ""), (given, ""), (others, ", which the instruction did not use"):
        for name, value in held.items():
            if value >= _LOWEST_POINTER and value not in tried and len(found) < CRASH_VALUES:
                tried.add(value)
                answer = _answer(session, value, name, CRASH_CALLS, pid, None)
                if held is not others and name != "rsp":
                    answer = _or_inside(session, answer, CRASH_CALLS, pid, None, CRASH_BLOCKS)
                found += (
                    [answer._replace(remark=remark * bool(site.operands))] if answer.calls else []
                )
        if found:
            break
    return found


def lines(session: Session, answer: Answer) -> list[str]:
    from ptcap.cli._values import values_text
    from ptcap.reader.session.values import value_text

    value, name, calls, has_more, remark, block = answer
    is_pointer = isinstance(value, int) and (value >= _LOWEST_POINTER or name)
    subject = f"{value:#x}" if is_pointer else value_text(value)
    subject += f" ({name} at the crash{remark})" if name else ""
    if not calls:
        return [f"no recorded call took or returned {subject}"]
    which = f"the last {plural(len(calls), 'call')}" if has_more else "the calls"
    found = []
    if block:
        found.append(
            f"{subject} is at offset {int(value) - block.start:,} inside the last recorded block "
            f"that held it, of {plural(block.size, 'byte')}"
        )
        subject = f"that block's start, {block.start:#x}"
    found.append(f"{which} that took or returned {subject}, oldest first")
    for call in calls:
        process = f" of process {call.pid}" * (call.pid != call.tid)
        found.append(f"  {call.function}{values_text(call)}  in thread {call.tid}{process}")
        found += _stacks.stack_lines(call.stack, LISTED_FRAMES)
        if not call.stack:
            found.append("    (no stack: the trace does not show this call)")
        elif any(frame.is_guess for frame in call.stack):
            found.append("    (partly a guess: a stack was switched or unwound)")
    if len({call.tid for call in calls}) > 1 and session.times != "measured":
        found.append("  (calls that different threads made close together may be out of order)")
    if any(s.kind != "continuous" for stream in session.streams for s in stream.segments):
        found.append("  (only windows were recorded, so calls and outer frames may be missing)")
    return found


def as_json(answer: Answer) -> dict[str, object]:
    from ptcap.cli._values import values_json

    calls = [
        {
            name: getattr(call, name)
            for name in ("function", "pid", "tid", "took", "returned", "time")
        }
        | values_json(call)
        | {"start": call.position.instructions if call.position else None}
        | {"stack": [_stacks.frame_json(frame) for frame in call.stack]}
        for call in answer.calls
    ]
    facts = {"value": answer.value, "held_in": answer.name, "has_earlier_calls": answer.has_more}
    block = answer.block and {"start": answer.block.start, "size": answer.block.size}
    return {**facts, "inside_block": block, "calls": calls}


def _answer(
    session: Session,
    value: float | str,
    name: str | None,
    count: int,
    pid: int | None,
    tid: int | None,
) -> Answer:
    calls = decode.calls_with_value(session, value, last=count and count + 1, pid=pid, tid=tid)
    return Answer(value, name, calls[-count:], 0 < count < len(calls))


def _or_inside(
    session: Session,
    exact: Answer,
    count: int,
    pid: int | None,
    tid: int | None,
    most: int | None = None,
) -> Answer:
    """Where no call had the pointer itself, those that had the start of its block."""
    from ptcap.answers.calls.by_value import block_around

    if exact.calls or not isinstance(exact.value, int) or exact.value < _LOWEST_POINTER:
        return exact
    if not (block := block_around(session, exact.value, pid, most)):
        return exact
    around = _answer(session, block.start, exact.name, count, block.pid, tid)
    return around._replace(value=exact.value, block=block) if around.calls else exact


def _literal(text: str) -> int | float | str | None:
    if len(text) > 1 and text[0] == text[-1] == '"':
        return text[1:-1]
    with contextlib.suppress(ValueError):
        return int(text, 0)
    with contextlib.suppress(ValueError):
        return number if math.isfinite(number := float(text)) else None
    return None
