"""Repairs system calls that only tracing has cut short.

A tracee is woken by the signals that it ignores, and by its tracer's interrupts. The kernel
restarts most calls by itself. A few fail with EINTR instead, and a write returns what it has done.
"""

from __future__ import annotations

import ctypes

from ptcap.capture.software.thread import NO_SYSCALL, Thread
from ptcap.capture.target.ptrace import Registers

EINTR = 2**64 - 4
_ERESTARTSYS, _ERESTARTNOHAND = 2**64 - 512, 2**64 - 514
_RESTARTS = frozenset(2**64 - code for code in (512, 513, 514, 516))

# They fail with EINTR whenever they are woken, and for no other reason: semop, rt_sigtimedwait,
# io_getevents, semtimedop, and the three of epoll.
WAITS = frozenset({65, 128, 208, 220, 232, 281, 441})
_WRITE, _CLOSE, _SENDTO, _RECVFROM = 1, 3, 44, 45
_MSG_PEEK, _MSG_WAITALL = 0x2, 0x100


def is_pending(regs: Registers) -> bool:
    """Whether the kernel has yet to either restart a system call or run a signal handler."""
    return regs.rax in _RESTARTS and regs.orig_rax != NO_SYSCALL


def repair(thread: Thread) -> None:
    """At an event stop, have the kernel go on with the call. A handler still interrupts it."""
    regs = thread.regs
    waits_for_all = (
        regs.orig_rax == _RECVFROM and regs.r10 & (_MSG_PEEK | _MSG_WAITALL) == _MSG_WAITALL
    )
    if regs.rax == EINTR and regs.orig_rax not in (NO_SYSCALL, _CLOSE):
        regs.rax, thread.changed = _ERESTARTNOHAND, True
    elif (regs.orig_rax in (_WRITE, _SENDTO) or waits_for_all) and 0 < regs.rax < regs.rdx:
        thread.transfer, thread.changed = Registers.from_buffer_copy(regs), True
        regs.rsi, regs.rdx, regs.rax = regs.rsi + regs.rax, regs.rdx - regs.rax, _ERESTARTSYS


def settle(thread: Thread, *, returned: bool = False) -> None:
    """Put back a repaired transfer's registers, with all that is done by now as its result."""
    if original := thread.transfer:
        original.rax += thread.regs.rax if returned and thread.regs.rax < 2**63 else 0
        ctypes.pointer(thread.regs)[0] = original
        thread.transfer, thread.changed = None, True
