"""Where a crash happened: its thread up to the fault, and what the instruction there used."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ptcap.answers.history import TAIL, Step, ThreadHistory, history, history_until
from ptcap.decode import _native as native
from ptcap.decode import x86
from ptcap.decode.following import SessionContext
from ptcap.decode.stacks.places import Places
from ptcap.errors import UsageError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from ptcap.reader import Crash, Session

_FAULTS = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE")  # the others come after their instruction
_CODE_SEGMENT_64 = 0x33
_LONGEST_LOOP, _LONGEST_BLOCK = 256, 1024  # in blocks, and in bytes

SILENT_LOOP = "a loop or recursion with no condition leaves no trace, so its turns here are missing"


class Operands(NamedTuple):
    """The registers that an instruction read, and the addresses of the memory that it used."""

    instruction: Step
    registers: dict[str, int]
    addresses: list[int]


class CrashSite(NamedTuple):
    """`thread` ends at the fault if `is_at_fault`, and otherwise where its trace does."""

    crash: Crash
    thread: ThreadHistory | None
    is_guess: bool  # whether that is the thread that crashed
    is_at_fault: bool
    operands: Operands | None
    is_in_silent_loop: bool = False


def crash_site(
    session: Session,
    crash: Crash,
    *,
    count: int,
    every_instruction: bool = False,
    tail: int | None = TAIL,
    ends: Sequence[ThreadHistory] | None = None,
) -> CrashSite:
    """`ends` are the threads' histories with these settings, if they are at hand."""
    tid, is_guess = (crash.tid, False) if crash.tid else _suspect(session, crash.pid, ends)
    rip = (crash.registers or {}).get("rip")
    thread = None
    if tid and rip is not None and crash.is_handled:
        for reach in _reaches(session, tail):
            if thread := history_until(session, tid, rip, count, every_instruction, reach):
                break
    is_at_fault = thread is not None or not crash.is_handled
    if tid and not thread:
        if ends is None:
            ends = _end_of(session, tid, count, every_instruction, tail)
        thread = next((end for end in ends if (end.pid, end.tid) == (crash.pid, tid)), None)
    operands = None
    if crash.signal in _FAULTS and (crash.code or 0) > 0 and rip is not None:
        stopped = thread.interrupted if thread else None
        # With --filter or after a gap, the trace stops short of it.
        is_at_fault &= stopped is not None and stopped.place.address == rip
        operands = _operands(session, crash, rip, thread if is_at_fault else None)
    is_looping = False
    if thread and (last := thread.interrupted):
        context = SessionContext(session)
        is_looping = is_in_silent_loop(context, thread.pid, thread.time, last.place.address)
    return CrashSite(crash, thread, is_guess, is_at_fault, operands, is_looping)


def is_in_silent_loop(context: SessionContext, pid: int, time: int | None, address: int) -> bool:
    """Whether direct jumps and calls alone lead back here. They leave no packets to count."""
    start = address
    for turn in range(_LONGEST_LOOP):
        region, base = context.memory.locate(pid, time, start % (1 << 64))
        code = region.code[start - base : start - base + _LONGEST_BLOCK]
        lengths, ending, distance = x86.scan_block(code, len(code), 64)
        if turn and start <= address < start + sum(lengths):
            return True
        if not lengths or ending not in (native.ENDS_JUMP, native.ENDS_CALL, native.ENDS_FALL):
            break
        start += sum(lengths) if ending == native.ENDS_FALL else distance
    return False


def _reaches(session: Session, tail: int | None) -> list[int | None]:
    """A handler that looks up names, as a sanitizer's does, can fill the whole tail."""
    longest = max((stream.size for stream in session.streams), default=0)
    return [tail, *(tail * times for times in (8, 64) if tail and tail * times // 8 < longest)]


def _end_of(
    session: Session, tid: int, count: int, every_instruction: bool, tail: int | None
) -> list[ThreadHistory]:
    try:
        return history(
            session, count=count, every_instruction=every_instruction, tid=tid, tail=tail
        )
    except UsageError:  # it is not in the trace, as in a region of another thread
        return []


def _suspect(
    session: Session, pid: int, ends: Sequence[ThreadHistory] | None
) -> tuple[int | None, bool]:
    """Where no tracer saw who got the signal. Those that did not are mostly waiting."""
    tids = {thread.tid for thread in session.threads if thread.pid == pid}
    if len(tids) == 1:
        return tids.pop(), False
    if ends is None:
        ends = history(session, count=0, tail=1 << 16, sources=False)
    likeliest = max((end for end in ends if end.pid == pid), key=_suspicion, default=None)
    return likeliest.tid if likeliest else None, True


def _suspicion(thread: ThreadHistory) -> tuple[bool, bool, int]:
    innermost = [frame.function.name for frame in thread.stack[:4]]
    is_plain = any(name in ("[unmapped]", "abort", "raise", "gsignal") for name in innermost)
    return is_plain, thread.interrupted is not None, thread.time or 0


def _operands(
    session: Session, crash: Crash, rip: int, thread: ThreadHistory | None
) -> Operands | None:
    """After a jump to nowhere they are the branch's, which changed no register but rsp."""
    context, registers = SessionContext(session), crash.registers or {}
    step = thread.interrupted if thread else None
    if has_run := crash.signal == "SIGSEGV" and crash.address == rip:
        last = thread.steps[-1] if thread and thread.steps else None
        if not (isinstance(last, Step) and last.target and last.target.address == rip):
            return None
        step = last
    address = step.place.address if step else rip
    code = context.memory.join(crash.pid, thread.time if thread else None, address).code
    if not code or registers.get("cs") != _CODE_SEGMENT_64:
        return None
    if not step:
        places = Places(context, crash.pid, 0, True)
        step = Step(places.within(rip, *places.locate(rip)), x86.as_text(code, rip, 64), None, None)
    return Operands(step, *x86.used_by(code, address, registers, has_run=has_run))
