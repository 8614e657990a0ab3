"""Makes a stopped thread run system calls for us."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from ptcap.capture.software.thread import TRAP_FLAG, Thread
from ptcap.capture.software.tracing.stop_queue import StopQueue
from ptcap.capture.target import ptrace
from ptcap.capture.target.ptrace import NO_SYSCALL

_GETTID = 186
_EVERY_SIGNAL = 2**64 - 1


class Call:
    """Makes system calls, which raise OSError as usual."""

    def __init__(self, thread: Thread, stops: StopQueue) -> None:
        self._thread, self._stops = thread, stops
        self._instruction = thread.process.space.find(b"\x0f\x05")
        self._regs = ptrace.Registers.from_buffer_copy(thread.regs)
        self._regs.eflags &= ~TRAP_FLAG
        self._has_ended = False

    def __call__(self, number: int, *arguments: int, deliver: int = 0) -> int:
        thread, regs = self._thread, self._regs
        ptrace.prepare_call(regs, self._instruction, number, arguments)
        ptrace.set_registers(thread.tid, regs)
        self._run_until(ptrace.SYSCALL_STOP, deliver)
        self._run_until(ptrace.SYSCALL_STOP)
        return ptrace.checked(ptrace.get_registers(thread.tid, regs).rax)

    def routine(
        self, code: range, signal: int, first_call: tuple[int, ...], **values: int
    ) -> ptrace.Registers:
        """Run code that makes several calls for one stop, with these values in its registers.

        It starts with a system call, and ends by unblocking `signal` and sending it to itself.
        """
        tid, regs = self._thread.tid, ptrace.Registers.from_buffer_copy(self._regs)
        ptrace.prepare_call(regs, code.start, first_call[0], first_call[1:])
        for name, value in values.items():
            setattr(regs, name, value)
        ptrace.set_registers(tid, regs)
        self._run_until(signal)
        ptrace.set_sigmask(tid, _EVERY_SIGNAL)
        if ptrace.get_registers(tid, regs).rip != code.stop:
            self(_GETTID, deliver=signal)  # this one is the program's, so the kernel keeps it
        return regs

    def _run_until(self, wanted: int, deliver: int = 0) -> None:
        """No clean-up may take a thread that has been killed on from its exit stop."""
        if self._has_ended:
            raise ProcessLookupError
        try:
            _run_until(wanted, self._thread, self._stops, deliver)
        except ProcessLookupError:
            self._has_ended = True
            raise


@contextlib.contextmanager
def injection(thread: Thread, stops: StopQueue) -> Iterator[Call]:
    """The thread must not be at the entry of a call of its own. It gets no signal meanwhile."""
    call = Call(thread, stops)
    # These stops would use up an interrupt, and pass over the restart of a call that has failed.
    thread.recheck |= thread.nudged or thread.regs.rax >= 2**63
    mask = ptrace.get_sigmask(thread.tid)
    ptrace.set_sigmask(thread.tid, _EVERY_SIGNAL)
    try:
        yield call
    finally:
        thread.changed = True
        thread.store()
        ptrace.set_sigmask(thread.tid, mask)


def take_back_entry(thread: Thread, stops: StopQueue) -> None:
    """Move a thread from the entry of a system call to just before it."""
    regs = thread.regs
    number, regs.orig_rax = regs.orig_rax, _GETTID  # a seccomp filter might kill for no call at all
    ptrace.set_registers(thread.tid, regs)
    _run_until(ptrace.SYSCALL_STOP, thread, stops)
    regs.rip, regs.rax, regs.orig_rax = regs.rip - 2, number, NO_SYSCALL
    thread.state, thread.changed = None, True


def _run_until(wanted: int, thread: Thread, stops: StopQueue, deliver: int = 0) -> None:
    """`wanted` is a signal, or SYSCALL_STOP."""
    resume = ptrace.run_to_syscall if wanted == ptrace.SYSCALL_STOP else ptrace.resume
    while True:
        resume(thread.tid, deliver)
        status = stops.wait_for(thread.tid)
        event, number = status >> 16, os.WSTOPSIG(status)
        if not os.WIFSTOPPED(status) or event in (ptrace.EVENT_EXIT, ptrace.EVENT_EXEC):
            stops.put_back(thread.tid, status)
            raise ProcessLookupError
        if number == wanted:
            return
        deliver = 0 if event else number  # SIGSTOP, which takes effect when the thread goes on
        thread.recheck = True
