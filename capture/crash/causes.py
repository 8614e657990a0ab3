"""A signal's cause in words, from its siginfo, the registers and the process's mappings."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Sequence
from signal import SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP, Signals

from ptcap.capture.target import procfs
from ptcap.capture.target.procfs import Area
from ptcap.capture.target.ptrace import Registers, Siginfo
from ptcap.reader.session.crashes import SIGNALS, CrashEntry

SI_USER, SI_KERNEL = 0, 0x80
SEGV_MAPERR, SEGV_ACCERR = 1, 2
_WITH_SENDER = (SI_USER, -1, -6)  # kill, sigqueue and tgkill
_LONGEST_INSTRUCTION = 15
_LARGEST_FRAME, _LARGEST_FRAME_OF_MAIN = 1 << 20, 128 << 20  # the kernel keeps that much free

# By the codes of asm-generic/siginfo.h.
_CAUSES = {
    (SIGSEGV, 3): "a bounds check failed",
    (SIGSEGV, 4): "a protection key forbids the access",
    (SIGSEGV, 10): "the shadow stack or branch tracking refused a branch",
    (
        SIGSEGV,
        SI_KERNEL,
    ): "a general-protection fault, as from a non-canonical address",
    (SIGBUS, 1): "a misaligned access",
    (SIGBUS, 2): "nothing backs the address, as past the end of a mapped file",
    (SIGBUS, 4): "a hardware memory error",
    (SIGBUS, 5): "a hardware memory error",
    (SIGBUS, SI_KERNEL): "a stack-segment fault, as from a non-canonical address in rbp or rsp",
    (SIGFPE, 1): "an integer division by zero, or one that overflowed",
    (SIGFPE, 2): "an integer overflow",
    (SIGFPE, 3): "a floating-point division by zero",
    (SIGFPE, 4): "a floating-point overflow",
    (SIGFPE, 5): "a floating-point underflow",
    (SIGFPE, 6): "an inexact floating-point result",
    (SIGFPE, 7): "an invalid floating-point operation",
    (SIGTRAP, 1): "a breakpoint",
    (SIGTRAP, 2): "a single step",
    (SIGTRAP, 4): "a hardware breakpoint",
    (SIGTRAP, SI_KERNEL): "a breakpoint instruction",
    (SIGILL, 2): "an illegal instruction, such as a compiler's trap or one that this CPU lacks",
}


def describe(
    pid: int, tid: int, info: Siginfo, registers: Registers, areas: Sequence[Area]
) -> CrashEntry:
    number, code = Signals(info.signo), info.code
    address = info.address if 0 < code < SI_KERNEL else None
    sender = _sender(pid, tid, info.address & 0xFFFFFFFF) if code in _WITH_SENDER else None
    if sender == pid:
        cause = "the program aborted" if number == SIGABRT else "the program sent it to itself"
    elif code <= 0:
        cause = f"process {sender} sent it" if sender else "it was sent, and is no fault"
    elif number == SIGSEGV and code in (SEGV_MAPERR, SEGV_ACCERR):
        cause = _page_fault(info.address, code, registers, areas)
    elif number == SIGSYS:
        cause = f"system call {registers.orig_rax & 0xFFFFFFFF} is forbidden"
    else:
        cause = _CAUSES.get((number, code), SIGNALS[number])
    return CrashEntry(number.name, code, address, pid, tid, by_name(registers), cause, sender)


def unannounced(entry: CrashEntry, registers: Registers) -> CrashEntry:
    """The kernel shows no tracer the signal with which a seccomp filter kills."""
    if entry.signal == SIGSYS.name:
        entry = entry._replace(cause=f"system call {registers.orig_rax & 0xFFFFFFFF} is forbidden")
    return entry._replace(registers=by_name(registers))


def by_name(registers: Registers) -> dict[str, int]:
    return {field[0]: getattr(registers, field[0]) for field in Registers._fields_}


def _sender(pid: int, tid: int, named: int) -> int | None:
    """The kernel names it as the receiver's namespace does, and with 0 from outside that."""
    with contextlib.suppress(OSError, KeyError):
        if named == int(procfs.status(tid)["NStgid"].split()[-1]):
            return pid
    return named or None


def _page_fault(address: int, code: int, registers: Registers, areas: Sequence[Area]) -> str:
    area = next((area for area in areas if area.start <= address < area.end), None)
    is_runnable = area and area.prot & mmap.PROT_EXEC
    if 0 <= address - registers.rip < _LONGEST_INSTRUCTION and not is_runnable:
        if code == SEGV_ACCERR:
            return "a jump to memory that is not executable"
        return "a jump to an address that is not mapped" if address else "a jump to a null pointer"
    if _is_stack_overflow(address, registers.rsp, areas):
        return "the stack overflowed"
    if code == SEGV_MAPERR:
        is_null = address < mmap.PAGESIZE
        return "a null pointer was used" if is_null else "the address is not mapped"
    if area and area.prot & (mmap.PROT_READ | mmap.PROT_WRITE) == mmap.PROT_READ:
        file = f" of {os.path.basename(os.fsdecode(area.name))}" if area.is_file else ""
        return f"a write to read-only memory{file}"
    return "the memory's protection forbids the access"


def _is_stack_overflow(address: int, rsp: int, areas: Sequence[Area]) -> bool:
    """The access is at the stack pointer, and that has come to the low end of writable memory."""
    writable = [area for area in areas if area.prot & mmap.PROT_WRITE]
    stack = next((area for area in writable if area.end > rsp), None)
    if not stack or not rsp - mmap.PAGESIZE <= address < stack.start:
        return False
    largest = _LARGEST_FRAME_OF_MAIN if stack.name == b"[stack]" else _LARGEST_FRAME
    return stack.start - rsp < largest
