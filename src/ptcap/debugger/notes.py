"""What the user is told at a stop, beyond what gdb says."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ptcap.answers.crash import SILENT_LOOP, is_in_silent_loop
from ptcap.reader.session.values import value_text

if TYPE_CHECKING:
    from ptcap.debugger.motion.track import Track
    from ptcap.debugger.state.crash import Death
    from ptcap.debugger.state.recorded import Recorded, RecordedCall
    from ptcap.decode.model import Gap
    from ptcap.reader import Crash

CHECKED_FRAMES = 256  # for a guess, from each end of the stack


def welcome(track: Track, death: Death, is_crashed: bool) -> list[str]:
    """At the end of the thread."""
    if not death.crash:
        lines = [f"At the end of thread {track.tid}'s trace.", end(track, True)]
    elif not is_crashed or (death.crash.registers and not _reaches(track, death)):
        lines = [crash(death.crash), f"Thread {track.tid}'s trace ends here, not at that crash."]
    else:
        lines = [crash(death.crash)]
        threads = [t for t in track.context.session.threads if t.pid == track.pid]
        lines += ["Which thread crashed is a guess."] * (not death.crash.tid and len(threads) > 1)
    if death.has_memory(track, track.last):
        lines.append("Variables are known here. Elsewhere only the path and the call stacks are.")
    elif death.registers(track, track.last):
        lines.append("Registers are known here; for variables too, record with --core.")
    else:
        lines.append("The trace has the path and the call stacks, but no variables.")
    if track.context.session.config.filter:
        lines.append("What ran outside --filter was not recorded, and is passed over.")
    # gdb steps by lines only within a function, which a jump to nowhere has left.
    here = track.context.memory.join(track.pid, track.time(track.last), track.address(track.last))
    step = "reverse-next" if here.code else "reverse-stepi"
    return [*filter(None, lines), f"Try bt, {step}, reverse-continue, or `help ptcap`."]


def crash(crash: Crash) -> str:
    handled = " A handler then ran, and ended it." if crash.is_handled else ""
    return f"Process {crash.pid} crashed with {crash}.{handled}"


def end(track: Track, forward: bool) -> str:
    """Why the trace goes no further, unless the thread itself does not."""
    count = track.last + 1 if forward else track.first
    if 0 < count < track.total:
        which = "after" if forward else "before"
        return f"The thread ran another program {which} this exec. `ptcap process` leads there."
    found = track.trail.gaps.get(min(count, track.total))
    verb = "ends" if forward else "begins"
    return f"The trace of thread {track.tid} {verb} here: {found.cause}." if found else ""


def gap(gap: Gap, forward: bool, has_crossed: bool) -> str:
    if has_crossed:
        return f"Crossed a gap in the trace: {gap}."
    side, command = ("after", "continue") if forward else ("before", "reverse-continue")
    return f"Stopped at a gap in the trace, just {side} here: {gap}. `{command}` crosses it."


def doubt(track: Track, position: int) -> str:
    """About the call stack."""
    calls, edge = track.calls(position), track.reach(position, False)
    depths = {*range(len(calls))[:CHECKED_FRAMES], *range(len(calls))[-CHECKED_FRAMES:]}
    frames = [calls[depth] for depth in depths]
    if any(frame.is_guess for frame in frames):
        return "The call stack here is a guess: a stack was switched or unwound."
    if edge > track.first and any(0 < frame.began <= edge for frame in frames):
        return "The outer frames here are from before a gap in the trace, and may be wrong."
    if position == track.total and is_in_silent_loop(
        track.context, track.pid, track.time(position), track.address(position)
    ):
        return f"The call stack may lack frames: {SILENT_LOOP}."
    return ""


def left(track: Track, position: int, recorded: Recorded) -> str:
    """Where a call is over, but not at the place that gdb was waiting at."""
    before = track.calls(position - 1)
    if len(before) and before[before.call_of(len(before) - 1)].return_address == track.address(
        position
    ):
        return result(track, position, recorded, "The call has returned.")
    return "The call was left without a return, as by an exception or a longjmp."


def result(track: Track, position: int, recorded: Recorded, unknown: str = "") -> str:
    if found := recorded.returned(track, position):
        return f"{found.name} returned {value_text(found.values.result)}."
    return unknown or "The call has returned. Its value was not recorded."


def call(found: RecordedCall) -> str:
    arguments, returned = found.values
    text = f"Recorded: {found.name}({', '.join(map(value_text, arguments))})"
    return text if returned is None else f"{text} -> {value_text(returned)}"


def _reaches(track: Track, death: Death) -> bool:
    is_handled = bool(death.crash and death.crash.is_handled)
    return is_handled or bool(death.registers(track, track.last))
