"""The reference engine: runs one instruction where it stands, and logs where it went."""

from __future__ import annotations

import signal

from ptcap.capture.software.code import instruction_kinds as x86
from ptcap.capture.software.output.log import Kind
from ptcap.capture.software.thread import TRAP_FLAG, Stepping, Thread
from ptcap.capture.software.tracing.interruptions import EINTR
from ptcap.capture.target import ptrace

_SIGTRAP_BIT = 1 << signal.SIGTRAP - 1
_TRAP_TRACE = 2
_SYSTEM_CALLS = (b"\x0f\x05", b"\xcd\x80")
_BRANCHES = {
    x86.CALL: Kind.FAR_CALL,
    x86.INDIRECT_CALL: Kind.INDIRECT_CALL,
    x86.INDIRECT_JUMP: Kind.INDIRECT,
    x86.FAR: Kind.INDIRECT,
    x86.RETURN: Kind.RETURN,
}


def start(thread: Thread) -> None:
    """Resume the thread for one instruction, or until it enters a system call."""
    regs = thread.regs
    code, publish = thread.process.space.fetch(regs.rip, thread.tid)
    thread.store()
    # These need no decoder, which a recording of code that is all translated never imports.
    instruction = None if code[:2] in _SYSTEM_CALLS else _decode(code, regs.rip)
    kind = instruction[0] if instruction else x86.SYSCALL
    thread.log.born(publish(instruction[1] - regs.rip if instruction else 2))
    if not instruction or kind in (x86.SYSCALL, x86.LEGACY_SYSCALL):
        ptrace.run_to_syscall(thread.tid)
        return
    # The kernel would reset the handler of a SIGTRAP that is blocked when a step ends. After
    # EINTR a signal comes first anyway, under a temporary mask that must not be disturbed.
    if kind != x86.SOFTWARE_INTERRUPT and not (regs.rax == EINTR and regs.orig_rax < 2**63):
        thread.signals.alter_mask(unblock=_SIGTRAP_BIT)
    thread.state = Stepping(kind, regs.rip, *instruction[1:], bool(regs.eflags & TRAP_FLAG))
    ptrace.step(thread.tid)


def sets_aside(thread: Thread, number: int) -> bool:
    """Step again if this SIGTRAP is one that the program has blocked, and our step let in."""
    if number != signal.SIGTRAP or not (thread.signals.own_mask or 0) & _SIGTRAP_BIT:
        return False
    if (info := ptrace.get_siginfo(thread.tid)).code > 0:
        return False
    thread.signals.set_aside = info
    ptrace.step(thread.tid)
    return True


def finish(thread: Thread, step: Stepping, number: int) -> bool:
    """Log the step that signal `number` has ended. Returns whether the program gets the signal."""
    regs, thread.state = thread.regs, None
    code = ptrace.get_siginfo(thread.tid).code if number == signal.SIGTRAP else 0
    stepped = code == _TRAP_TRACE
    if step.kind == x86.SOFTWARE_INTERRUPT and regs.rip == step.next:
        thread.log.enter_kernel()
    elif stepped or regs.rip != step.ip:
        _log(thread, step)
    elif step.kind == x86.POP_FLAGS and not step.own_trap_flag:
        # The kernel has let go of the flag that it set, expecting it to be popped over.
        regs.eflags, thread.changed = regs.eflags & ~TRAP_FLAG, True
    # After these, a second step in a row would pass the kernel's trap flag off as the program's.
    thread.recheck |= step.kind in (x86.POP_FLAGS, x86.FAR)
    if stepped and step.kind == x86.PUSH_FLAGS and not step.own_trap_flag:
        space = thread.process.space
        space.write(regs.rsp + 1, bytes([space.read(regs.rsp + 1, 1)[0] & ~(TRAP_FLAG >> 8)]))
    if stepped and thread.signals.set_aside:  # it takes the place of ours, and is queued again
        ptrace.set_siginfo(thread.tid, thread.signals.set_aside)
        thread.signals.set_aside = None
        return True
    return number != 0 and (not stepped or step.own_trap_flag)


def _decode(code: bytes, ip: int) -> tuple[int, int, int]:
    """An instruction's kind, its end, and its target if it is a direct branch."""
    from iced_x86 import Decoder

    from ptcap.capture.software.code.instructions import KINDS

    instruction = Decoder(64, code, ip=ip).decode()
    return (
        KINDS.get(instruction.code, x86.PLAIN),
        instruction.next_ip,
        instruction.near_branch_target,
    )


def _log(thread: Thread, step: Stepping) -> None:
    ip, log = thread.regs.rip, thread.log
    if step.kind in (x86.CONDITIONAL, x86.COUNTED):
        log.reached(ip, outcomes=0b10 | (ip != step.next))
    elif step.kind in _BRANCHES and (step.kind, step.target) != (x86.CALL, step.next):
        log.branched(_BRANCHES[step.kind], step.next - step.ip, ip, thread.regs.rsp)
    elif step.kind == x86.JUMP or ip in (step.ip, step.next):  # a `rep` stays where it is
        log.reached(ip)
    else:  # the kernel or an aborted transaction has moved the thread
        log.interrupt()
