"""Repairs system calls that only tracing has cut short.

A tracee is woken by the signals that it ignores, and by its tracer's interrupts. The kernel
restarts most calls by itself. A few fail with EINTR instead: those are made again, and ended by the
tracer once their time is up. A transfer returns what it has done: the rest is asked for in further
calls, and the program sees their sum.
"""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from ptcap.capture.software.thread import Thread
from ptcap.capture.software.tracing import blocking_calls
from ptcap.capture.software.tracing.seccomp import Allowance
from ptcap.capture.target.ptrace import NO_SYSCALL, Registers

EINTR = 2**64 - 4
_ERESTARTSYS, _ERESTARTNOHAND = 2**64 - 512, 2**64 - 514
_ERESTART_RESTARTBLOCK = 2**64 - 516
_RESTARTS = frozenset(2**64 - code for code in (512, 513, 514, 516))
_CLOSE = 3
_NUDGE_AGAIN = 0.005  # seconds; any other stop of the thread's uses up an interrupt


class Transfer(NamedTuple):
    """A further call is under way. These are the program's registers, with the count so far."""

    regs: Registers


class Wait(NamedTuple):
    """The call is being made again, and times out with `result` at `deadline`, in seconds."""

    deadline: float
    result: int


# A call that a stop and a continue have interrupted fails natively too.
_STOPPED = Wait(-math.inf, EINTR)


def is_pending(regs: Registers) -> bool:
    """Whether the kernel has yet to either restart a system call or run a signal handler."""
    return regs.rax in _RESTARTS and regs.orig_rax != NO_SYSCALL


class Repairs:
    """`seconds` converts a TSC. `disturbed` hears of each difference that the program can see."""

    def __init__(
        self, seconds: Callable[[int], float], disturbed: Callable[[Thread, str], None]
    ) -> None:
        self._seconds, self._disturbed = seconds, disturbed
        self._waiting: set[Thread] = set()

    def repair(self, thread: Thread) -> None:
        """Have the kernel go on with the call, from a signal's path. A handler still ends it."""
        regs = thread.regs
        if regs.orig_rax in (NO_SYSCALL, _CLOSE):
            return
        if regs.rax == EINTR or (regs.rax in _RESTARTS and blocking_calls.is_wait(thread)):
            self._wait_on(thread)
        elif (
            regs.rax == _ERESTART_RESTARTBLOCK and Allowance.RESTART not in thread.process.allowance
        ):
            regs.rax, thread.changed = _ERESTARTNOHAND, True
            self._disturbed(thread, "a sleep began afresh, as seccomp may refuse to resume it")
        elif 0 < regs.rax < 2**63 and (rest := blocking_calls.rest_of_transfer(thread)):
            if (
                rest.orig_rax == regs.orig_rax
                or Allowance.SPLIT_VECTORS in thread.process.allowance
            ):
                thread.repair, thread.changed = Transfer(Registers.from_buffer_copy(regs)), True
                rest.rax = _ERESTARTSYS
                ctypes.pointer(regs)[0] = rest
            else:  # its seccomp filter might refuse the other call
                self._disturbed(thread, "a blocked write or read returned what it had done so far")
        elif 0 < regs.rax < 2**63 and blocking_calls.may_have_ended_early(thread):
            self._disturbed(thread, "a wait for several messages or events may have ended early")

    def returned(self, thread: Thread, *, suspect: bool) -> None:
        """A call has returned. It is `suspect` if we have interrupted the thread meanwhile."""
        regs, repair = thread.regs, thread.repair
        if isinstance(repair, Transfer):
            goes_on = regs.rax in _RESTARTS or regs.rax == EINTR or 0 < regs.rax < 2**63
            suspect |= goes_on
            if not goes_on:  # so that no later stop asks for the rest once more
                repair.regs.orig_rax = NO_SYSCALL
            repair.regs.rax += regs.rax if regs.rax < 2**63 else 0
            settle(thread)
        if suspect or (regs.rax == EINTR and blocking_calls.is_wait(thread)):
            thread.recheck = True
            self.repair(thread)

    def woken(self, thread: Thread, *, signalled: bool) -> None:
        """A call may have returned early, if another thread was `signalled` while it ran."""
        regs = thread.regs
        if blocking_calls.is_wait(thread) if regs.rax == EINTR else signalled:
            self.repair(thread)

    def stopped(self, thread: Thread) -> None:
        """Job control has stopped the thread."""
        regs = thread.regs
        ours = regs.rax == _ERESTARTNOHAND and isinstance(thread.repair, Wait)
        if ours or (regs.rax == EINTR and regs.orig_rax != NO_SYSCALL):
            regs.rax, thread.repair, thread.changed = EINTR, _STOPPED, True

    def leaving(self, thread: Thread) -> None:
        """The thread is about to be detached, and nobody will finish its repair."""
        if isinstance(thread.repair, Transfer):
            settle(thread)
            self._disturbed(thread, "a blocked write or read returned what it had done so far")
        elif thread.repair and math.isfinite(thread.repair.deadline):
            self._disturbed(thread, "a wait began its timeout afresh as the recording ended")
        thread.repair = None

    def expire(self) -> float:
        """Interrupt the calls whose time is up, and return the seconds until the next one's is."""
        now, soonest = time.monotonic(), math.inf
        for thread in list(self._waiting):
            if not isinstance(wait := thread.repair, Wait) or thread not in thread.process.threads:
                self._waiting.remove(thread)
            elif wait.deadline <= now:
                thread.nudge()
                soonest = min(soonest, _NUDGE_AGAIN)
            else:
                soonest = min(soonest, wait.deadline - now)
        return soonest

    def _wait_on(self, thread: Thread) -> None:
        now = time.monotonic()
        if not isinstance(thread.repair, Wait):
            timeout, result = blocking_calls.timeout_of(thread)
            if timeout is None:
                self._disturbed(thread, "a wait on a socket began its timeout afresh")
            elif timeout < math.inf and not thread.called_at:
                self._disturbed(thread, "a wait began its timeout afresh as the recording started")
            start = self._seconds(thread.called_at) if thread.called_at else now
            thread.repair = Wait(math.inf if timeout is None else start + timeout, result)
        deadline, result = thread.repair
        thread.regs.rax, thread.changed = result if deadline <= now else _ERESTARTNOHAND, True
        if now < deadline < math.inf:
            self._waiting.add(thread)


def settle(thread: Thread) -> None:
    """Put back the registers of a transfer that is being repaired."""
    if isinstance(thread.repair, Transfer):
        ctypes.pointer(thread.regs)[0] = thread.repair.regs
        thread.repair, thread.changed = None, True
