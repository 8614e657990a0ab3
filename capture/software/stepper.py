"""The reference engine: runs one instruction where it stands, and logs where it went."""

from __future__ import annotations

import signal
from typing import NamedTuple

from iced_x86 import Decoder

from ptcap.capture.software.code import instructions as x86
from ptcap.capture.software.output import log
from ptcap.capture.software.thread import TRAP_FLAG, Thread
from ptcap.capture.software.tracing.interruptions import EINTR
from ptcap.capture.target import ptrace

_SIGTRAP_BIT = 1 << signal.SIGTRAP - 1
_TRAP_TRACE = 2


class Step(NamedTuple):
    kind: int
    ip: int
    next: int
    target: int  # of a direct branch
    born: int
    own_trap_flag: bool  # whether the program is single-stepping itself


def start(thread: Thread) -> None:
    """Resume the thread for one instruction, or until it enters a system call."""
    regs = thread.regs
    code, publish = thread.process.space.fetch(regs.rip, thread.tid)
    instruction = Decoder(64, code, ip=regs.rip).decode()
    kind, born = x86.KINDS.get(instruction.code, x86.PLAIN), publish(instruction.len)
    thread.store()
    if kind in (x86.SYSCALL, x86.LEGACY_SYSCALL) or code.startswith(b"\xcd\x80"):
        thread.log.reached(regs.rip, born)
        ptrace.run_to_syscall(thread.tid)
        return
    # The kernel would reset the handler of a SIGTRAP that is blocked when a step ends. After
    # EINTR a signal comes first anyway, under a temporary mask that must not be disturbed.
    if kind != x86.SOFTWARE_INTERRUPT and not (regs.rax == EINTR and regs.orig_rax < 2**63):
        thread.alter_mask(unblock=_SIGTRAP_BIT)
    where = (regs.rip, instruction.next_ip, instruction.near_branch_target)
    thread.step = Step(kind, *where, born, bool(regs.eflags & TRAP_FLAG))
    ptrace.step(thread.tid)


def sets_aside(thread: Thread, number: int) -> bool:
    """Step again if this SIGTRAP is one that the program has blocked, and our step let in."""
    if number != signal.SIGTRAP or not (thread.mask or 0) & _SIGTRAP_BIT:
        return False
    if (info := ptrace.get_siginfo(thread.tid)).code > 0:
        return False
    thread.blocked_trap = info
    ptrace.step(thread.tid)
    return True


def finish(thread: Thread, number: int) -> bool:
    """Log the step that signal `number` has ended. Returns whether the program gets the signal."""
    step, regs = thread.step, thread.regs
    assert step
    thread.step = None
    code = ptrace.get_siginfo(thread.tid).code if number == signal.SIGTRAP else 0
    stepped = code == _TRAP_TRACE
    if step.kind == x86.SOFTWARE_INTERRUPT and regs.rip == step.next:
        thread.log.enter_kernel(step.born)
    elif stepped or regs.rip != step.ip:
        _log(thread, step)
    elif step.kind == x86.POP_FLAGS and not step.own_trap_flag:
        # The kernel has let go of the flag that it set, expecting it to be popped over.
        regs.eflags, thread.changed = regs.eflags & ~TRAP_FLAG, True
    else:
        thread.log.reached(step.ip, step.born)
    # After these, a second step in a row would pass the kernel's trap flag off as the program's.
    thread.recheck |= step.kind in (x86.POP_FLAGS, x86.FAR)
    if stepped and step.kind == x86.PUSH_FLAGS and not step.own_trap_flag:
        space = thread.process.space
        space.write(regs.rsp + 1, bytes([space.read(regs.rsp + 1, 1)[0] & ~(TRAP_FLAG >> 8)]))
    if stepped and thread.blocked_trap:  # it takes the place of ours, and is queued again
        ptrace.set_siginfo(thread.tid, thread.blocked_trap)
        thread.blocked_trap = None
        return True
    return number != 0 and (not stepped or step.own_trap_flag)


def _log(thread: Thread, step: Step) -> None:
    ip, entries = thread.regs.rip, thread.log
    if step.kind in (x86.CONDITIONAL, x86.COUNTED):
        entries.reached(ip, step.born, branches=1, taken=ip != step.next)
    elif step.kind == x86.CALL:
        entries.reached(ip, step.born, pushed=0 if step.target == step.next else step.next)
    elif step.kind == x86.INDIRECT_CALL:
        entries.jumped(ip, step.born, log.INDIRECT, pushed=step.next)
    elif step.kind in (x86.INDIRECT_JUMP, x86.FAR):
        entries.jumped(ip, step.born, log.INDIRECT)
    elif step.kind == x86.RETURN:
        entries.jumped(ip, step.born, log.RETURN)
    elif step.kind == x86.JUMP or ip in (step.ip, step.next):  # a `rep` stays where it is
        entries.reached(ip, step.born)
    else:  # the kernel or an aborted transaction has moved the thread
        entries.interrupt()
