"""Finds the fault whose handler ended a process, as Rust's, Python's and the sanitizers' do.

A handler is still running if the frame that the kernel made for it is intact, above the stack
pointer. Since an old frame can survive in a gap of the stack, the thread must also look as it does
in a handler: on the alternate stack, with other signals blocked, or raising that signal again.
"""

from __future__ import annotations

import signal
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ptcap.capture.crash.causes import SI_KERNEL
from ptcap.capture.target.ptrace import Registers

if TYPE_CHECKING:
    from ptcap.capture.crash.memory import Memory
    from ptcap.capture.crash.watch import Delivery

_DEEPEST_HANDLER = 1 << 20  # bytes of stack
# struct ucontext: uc_stack, the start of uc_mcontext, and uc_sigmask.
_SAVED = (*(f"r{n}" for n in range(8, 16)), "rdi", "rsi", "rbp", "rbx", "rdx", "rax", "rcx")
_SAVED += ("rsp", "rip")
_REGISTERS = struct.Struct(f"<{len(_SAVED)}Q")
_CONTEXT, _BEFORE_REGISTERS = struct.Struct("<Q8xQ256xQ"), 24
_UNBLOCKED_BY_ABORT = 1 << signal.SIGABRT - 1


def is_same_place(one: Registers, other: Registers) -> bool:
    return (one.rip, one.rsp) == (other.rip, other.rsp)


def first_cause(
    earlier: Sequence[Delivery], fatal: Delivery | None, now: Registers, mask: int, memory: Memory
) -> Delivery | None:
    """The signal among the `earlier` ones that led to the end, if one did."""
    first, latest = None, fatal
    stack = memory.read_mapped(now.rsp, _DEEPEST_HANDLER) if earlier else b""
    for delivery in reversed(earlier):
        if latest and _is_repeated(delivery, latest):
            first = latest = delivery
        elif (outer := _mask_outside(delivery, latest, now.rsp, mask, stack)) is not None:
            first = latest = delivery
            now, mask = delivery.registers, outer
            stack = memory.read_mapped(now.rsp, _DEEPEST_HANDLER)
    return first


def is_only_an_echo(first: Delivery, fatal: Delivery) -> bool:
    """Whether the process died just as it was at the `first` signal, by the kernel's hand."""
    return fatal.info.code > 0 and _is_repeated(first, fatal)


def _is_repeated(delivery: Delivery, later: Delivery) -> bool:
    """Its handler returned, with or without raising a signal, or had no stack to start on."""
    is_new_fault = 0 < later.info.code < SI_KERNEL and bytes(later.info) != bytes(delivery.info)
    return not is_new_fault and _packed(delivery.registers) == _packed(later.registers)


def _mask_outside(
    delivery: Delivery, later: Delivery | None, rsp: int, mask: int, stack: bytes
) -> int | None:
    """The signals that were blocked before its handler, or None if the thread has left that."""
    at = stack.find(_packed(delivery.registers), _BEFORE_REGISTERS) - _BEFORE_REGISTERS
    if at < 0 or at + _CONTEXT.size > len(stack):
        return None
    start, size, outer = _CONTEXT.unpack_from(stack, at)
    if start <= rsp + at < start + size:
        return int(outer) if start <= rsp else None
    if rsp + at > delivery.registers.rsp:  # a copy
        return None
    is_raised = later and later.info.signo == delivery.info.signo and later.info.code <= 0
    return int(outer) if is_raised or (mask ^ outer) & ~_UNBLOCKED_BY_ABORT else None


def _packed(registers: Registers) -> bytes:
    return _REGISTERS.pack(*(getattr(registers, name) for name in _SAVED))
