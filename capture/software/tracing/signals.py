"""Delivers a program's signals, at its own addresses.

A delivery costs the tracer far more than it costs the kernel, so a fast timer could leave the
program no time at all between handlers. A signal whose moment is arbitrary anyway is therefore
kept blocked until the thread has had a short grace since its last handler.
"""

from __future__ import annotations

import signal
import time

from ptcap.capture.software.thread import Thread
from ptcap.capture.software.tracing.syscalls import GRACE
from ptcap.capture.target import ptrace
from ptcap.capture.target.ptrace import NO_SYSCALL

_SI_TIMER, _SI_KERNEL = -2, 0x80
_INTERVAL_TIMERS = (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)
_NAMING_THE_INSTRUCTION = (signal.SIGILL, signal.SIGFPE, signal.SIGTRAP, signal.SIGSYS)
_FAULTS = (*_NAMING_THE_INSTRUCTION, signal.SIGSEGV, signal.SIGBUS)
_FLOOD = 32  # signals in a row, each within the grace of the one before


def is_fault(thread: Thread, number: int) -> bool:
    """Whether the thread's own instruction has raised the signal."""
    return number in _FAULTS and ptrace.get_siginfo(thread.tid).code > 0


def deliver(thread: Thread, number: int) -> ptrace.Siginfo:
    """Resume the thread with the signal. It stops again before it runs any instruction."""
    info, cache, now = ptrace.get_siginfo(thread.tid), thread.process.cache, time.monotonic()
    names_us = cache and any(info.address in span for span in cache.spans)
    if number in _NAMING_THE_INSTRUCTION and names_us:
        info.address = thread.regs.rip
        ptrace.set_siginfo(thread.tid, info)
    in_grace = now < thread.signals.grace_ends
    thread.signals.streak = thread.signals.streak + 1 if in_grace else 0
    thread.log.interrupt()
    thread.store()
    if in_grace and thread.recorded and _can_wait(thread, info):
        thread.signals.alter_mask(block=1 << number - 1)  # so the kernel queues it again
        thread.signals.postponed = True
    else:
        thread.signals.restore_mask()
        thread.signals.grace_ends = now + GRACE
    ptrace.interrupt(thread.tid)
    ptrace.resume(thread.tid, number)
    return info


def _can_wait(thread: Thread, info: ptrace.Siginfo) -> bool:
    if thread.regs.orig_rax != NO_SYSCALL:
        return False  # the call may have raised it, unblocked it or been waiting for it
    if info.code == _SI_TIMER or (info.code == _SI_KERNEL and info.signo in _INTERVAL_TIMERS):
        return True
    from_outside = info.code <= 0 and info.signo < 32 and info.signo != signal.SIGSTOP
    return from_outside and thread.signals.streak > _FLOOD
