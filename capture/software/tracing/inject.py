"""Makes a stopped thread run system calls for us."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator

from ptcap.capture.software.thread import Thread
from ptcap.capture.software.tracing.stop_queue import StopQueue
from ptcap.capture.target import ptrace
from ptcap.capture.target.ptrace import NO_SYSCALL

Call = Callable[..., int]

_GETTID = 186


@contextlib.contextmanager
def injection(thread: Thread, stops: StopQueue) -> Iterator[Call]:
    """Gives a function that takes a call's number and arguments, and raises OSError as usual.

    The thread must not be at the entry of a call of its own. It gets no signal meanwhile.
    """
    instruction = thread.process.space.find(b"\x0f\x05")

    regs = ptrace.Registers.from_buffer_copy(thread.regs)

    def call(number: int, *arguments: int) -> int:
        ptrace.prepare_call(regs, instruction, number, arguments)
        ptrace.set_registers(thread.tid, regs)
        _run_to_syscall(thread.tid, stops)
        _run_to_syscall(thread.tid, stops)
        return ptrace.result_of_call(ptrace.get_registers(thread.tid, regs))

    mask = ptrace.get_sigmask(thread.tid)
    ptrace.set_sigmask(thread.tid, 2**64 - 1)
    try:
        yield call
    finally:
        thread.changed = thread.recheck = True
        thread.store()
        ptrace.set_sigmask(thread.tid, mask)


def take_back_entry(thread: Thread, stops: StopQueue) -> None:
    """Move a thread from the entry of a system call to just before it."""
    regs = thread.regs
    number, regs.orig_rax = regs.orig_rax, _GETTID  # a seccomp filter might kill for no call at all
    ptrace.set_registers(thread.tid, regs)
    _run_to_syscall(thread.tid, stops)
    regs.rip, regs.rax, regs.orig_rax = regs.rip - 2, number, NO_SYSCALL
    thread.state, thread.changed = None, True


def _run_to_syscall(tid: int, stops: StopQueue) -> None:
    deliver = 0
    while True:
        ptrace.run_to_syscall(tid, deliver)
        status = stops.wait_for(tid)
        event, number = status >> 16, os.WSTOPSIG(status)
        if not os.WIFSTOPPED(status) or event in (ptrace.EVENT_EXIT, ptrace.EVENT_EXEC):
            stops.put_back(tid, status)
            raise ProcessLookupError
        if number == ptrace.SYSCALL_STOP:
            return
        deliver = 0 if event else number  # SIGSTOP, which takes effect when the thread goes on
