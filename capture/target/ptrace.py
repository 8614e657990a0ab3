"""ptrace(2) for x86-64. A request on a thread that has died raises ProcessLookupError."""

from __future__ import annotations

import ctypes
import itertools
import os
import signal
from collections.abc import Iterator

from ptcap.capture.target._native import request as _request

_POKEUSER, _CONT, _SINGLESTEP, _GETREGS, _SETREGS, _DETACH, _SYSCALL = 6, 7, 9, 12, 13, 17, 24
_SETOPTIONS, _GETEVENTMSG, _GETSIGINFO, _SETSIGINFO = 0x4200, 0x4201, 0x4202, 0x4203
_SEIZE, _INTERRUPT, _LISTEN, _GETSIGMASK, _SETSIGMASK = 0x4206, 0x4207, 0x4208, 0x420A, 0x420B
_GETFPREGS, _GETREGSET = 14, 0x4204
_SECCOMP_GET_FILTER = 0x420C

EVENT_FORK, EVENT_VFORK, EVENT_CLONE, EVENT_EXEC, EVENT_EXIT, EVENT_STOP = 1, 2, 3, 4, 6, 128

O_TRACESYSGOOD = 1
O_TRACEFORK, O_TRACEVFORK, O_TRACECLONE = 1 << EVENT_FORK, 1 << EVENT_VFORK, 1 << EVENT_CLONE
O_TRACEEXEC, O_TRACEEXIT, O_EXITKILL = 1 << EVENT_EXEC, 1 << EVENT_EXIT, 1 << 20

_ARGUMENTS = ("rdi", "rsi", "rdx", "r10", "r8", "r9")
WALL = 0x40000000  # waitpid's __WALL: threads too
NO_SYSCALL = 2**64 - 1  # in orig_rax
CODE_SEGMENT_64 = 0x33  # in cs
SYSCALL_STOP = signal.SIGTRAP | 0x80
STOP_SIGNALS = frozenset({signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU})


class Registers(ctypes.Structure):
    """struct user_regs_struct."""

    rip: int

    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            *("r15", "r14", "r13", "r12", "rbp", "rbx", "r11", "r10", "r9", "r8", "rax", "rcx"),
            *("rdx", "rsi", "rdi", "orig_rax", "rip", "cs", "eflags", "rsp", "ss", "fs_base"),
            *("gs_base", "ds", "es", "fs", "gs"),
        )
    )


def prepare_call(registers: Registers, at: int, number: int, arguments: tuple[int, ...]) -> None:
    """For a system call by the instruction `at` that address."""
    registers.rip, registers.rax, registers.orig_rax = at, number, NO_SYSCALL
    for name, value in zip(_ARGUMENTS, (*arguments, 0, 0, 0, 0, 0, 0), strict=False):
        setattr(registers, name, value)


def checked(result: int) -> int:
    """The result of a system call, as a register holds it. Raises OSError as usual."""
    if result > 2**64 - 4096:
        raise OSError(2**64 - result, os.strerror(2**64 - result))
    return result


class Siginfo(ctypes.Structure):
    """siginfo_t, with the union read as a fault's address."""

    _fields_ = (
        ("signo", ctypes.c_int),
        ("errno", ctypes.c_int),
        ("code", ctypes.c_int),
        ("address", ctypes.c_uint64),
        ("rest", ctypes.c_char * 104),
    )


def seize(tid: int, options: int) -> None:
    """Become the thread's tracer, without stopping it."""
    _request(_SEIZE, tid, 0, options)


def set_options(tid: int, options: int) -> None:
    _request(_SETOPTIONS, tid, 0, options)


def interrupt(tid: int) -> None:
    """Ask for an EVENT_STOP. A thread that is stopped now makes it as soon as it is resumed."""
    _request(_INTERRUPT, tid)


def resume(tid: int, deliver: int = 0) -> None:
    _request(_CONT, tid, 0, deliver)


def step(tid: int, deliver: int = 0) -> None:
    _request(_SINGLESTEP, tid, 0, deliver)


def run_to_syscall(tid: int, deliver: int = 0) -> None:
    """Resume until the next entry to, or exit from, a system call."""
    _request(_SYSCALL, tid, 0, deliver)


def listen(tid: int) -> None:
    """Leave a thread in its job-control stop, and hear when that ends."""
    _request(_LISTEN, tid)


def detach(tid: int, deliver: int = 0) -> None:
    _request(_DETACH, tid, 0, deliver)


def get_registers(tid: int, into: Registers | None = None) -> Registers:
    registers = Registers() if into is None else into
    _request(_GETREGS, tid, 0, ctypes.addressof(registers))
    return registers


def set_registers(tid: int, registers: Registers) -> None:
    _request(_SETREGS, tid, 0, ctypes.addressof(registers))


def get_xmm(tid: int, number: int) -> bytes:
    state = ctypes.create_string_buffer(512)  # as fxsave writes it
    _request(_GETFPREGS, tid, 0, ctypes.addressof(state))
    return state.raw[160 + 16 * number :][:16]


def get_register_set(tid: int, kind: int) -> bytes:
    """As a core has it, in a note of that type."""
    state = ctypes.create_string_buffer(64 << 10)
    vector = (ctypes.c_uint64 * 2)(ctypes.addressof(state), len(state))
    _request(_GETREGSET, tid, kind, ctypes.addressof(vector))
    return state.raw[: vector[1]]


def set_debug_register(tid: int, number: int, value: int) -> None:
    offset_of_u_debugreg = 848
    _request(_POKEUSER, tid, offset_of_u_debugreg + 8 * number, value)


def event_message(tid: int) -> int:
    """A new thread's id, the former id of one that has exec'd, or an exit status."""
    message = ctypes.c_uint64()
    _request(_GETEVENTMSG, tid, 0, ctypes.addressof(message))
    return message.value


def task_of_event(tid: int) -> int:
    """`event_message` of a clone or an exec. A kill meanwhile would have replaced it."""
    message = event_message(tid)
    if get_siginfo(tid).code >> 8 == EVENT_EXIT:
        raise ProcessLookupError
    return message


def get_siginfo(tid: int) -> Siginfo:
    info = Siginfo()
    _request(_GETSIGINFO, tid, 0, ctypes.addressof(info))
    return info


def set_siginfo(tid: int, info: Siginfo) -> None:
    _request(_SETSIGINFO, tid, 0, ctypes.addressof(info))


def get_sigmask(tid: int) -> int:
    """The blocked signals, with signal N as bit N - 1."""
    mask = ctypes.c_uint64()
    _request(_GETSIGMASK, tid, 8, ctypes.addressof(mask))
    return mask.value


def set_sigmask(tid: int, mask: int) -> None:
    value = ctypes.c_uint64(mask)
    _request(_SETSIGMASK, tid, 8, ctypes.addressof(value))


def seccomp_filters(tid: int) -> Iterator[bytes]:
    """Each of the thread's filters, as an array of struct sock_filter."""
    program = ctypes.create_string_buffer(8 * 4096)  # BPF_MAXINSNS
    for index in itertools.count():
        try:
            length = _request(_SECCOMP_GET_FILTER, tid, index, ctypes.addressof(program))
        except FileNotFoundError:
            return
        yield program.raw[: 8 * length]
