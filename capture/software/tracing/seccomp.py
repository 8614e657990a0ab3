"""Whether a seccomp filter lets a process be translated, found by running the filter."""

from __future__ import annotations

import operator
import os
import struct
from collections.abc import Callable, Sequence
from enum import Flag, auto
from functools import reduce

from ptcap.capture.target import procfs, ptrace

_AUDIT_ARCH_X86_64 = 0xC000003E
_ALLOWING = (0x7FFF0000, 0x7FFC0000)  # SECCOMP_RET_ALLOW, SECCOMP_RET_LOG
_INSTRUCTION_POINTER = (8, 12)  # offsets in struct seccomp_data

# What the translator makes a process call: rt_sigprocmask, gettid and tkill to trap, and
# memfd_create, mmap, close, madvise, mremap and munmap for its memory.
_NEEDED = (
    *((14, 2), (186,), (200, 1, 16), (319, 0, 1)),
    *((9, 0, 4096, prot, flags, 3) for prot in (3, 5) for flags in (0x01, 0x11)),
    *((3, 3), (28, 0, 4096, 10), (25,), (11,)),
)


class Allowance(Flag):
    """What a filter lets the tracer do, by the system calls that each takes."""

    NOTHING = 0
    TRANSLATE = auto()
    SHARE_UNITS = auto()
    REUSE_MEMORY = auto()
    SPLIT_VECTORS = auto()  # into single buffers, to continue a transfer
    RESTART = auto()  # a sleep, which only tracing wakes for a signal that is ignored
    ALL = TRANSLATE | SHARE_UNITS | REUSE_MEMORY | SPLIT_VECTORS | RESTART


_CALLS: dict[Allowance, Sequence[tuple[int, ...]]] = {
    Allowance.TRANSLATE: _NEEDED,
    Allowance.SHARE_UNITS: ((257, 2**64 - 100, 0, os.O_CLOEXEC), (9, 0, 4096, 5, 0x02, 3)),
    Allowance.REUSE_MEMORY: (
        *((257, 2**64 - 100, 0, access | os.O_CLOEXEC) for access in (os.O_RDONLY, os.O_RDWR)),
        *((9, 0, 4096, 5, 0x22, 2**64 - 1), (9, 0, 4096, 3, 0x01, 3, 4096)),
    ),
    Allowance.SPLIT_VECTORS: ((1, 3), (44, 3), (45, 3)),  # write, sendto, recvfrom
    Allowance.RESTART: ((219,),),
}

_ARITHMETIC: dict[int, Callable[[int, int], int]] = {
    0x00: operator.add,
    0x10: operator.sub,
    0x40: operator.or_,
    0x50: operator.and_,
    0x70: operator.rshift,
    0xA0: operator.xor,
}
_TESTS: dict[int, Callable[[int, int], int]] = {
    0x10: operator.eq,
    0x20: operator.gt,
    0x30: operator.ge,
    0x40: operator.and_,
}


def allowance_by(program: bytes) -> Allowance:
    """What this array of struct sock_filter allows."""
    allowance = Allowance.NOTHING
    for part, calls in _CALLS.items():
        if allows(program, *calls):
            allowance |= part
    return allowance


def allows(program: bytes, *calls: tuple[int, ...]) -> bool:
    """Whether it allows all these calls, each a number and its first arguments."""
    code = list(struct.iter_unpack("<HBBI", program))
    return all(_verdict(code, *call) & 0xFFFF0000 in _ALLOWING for call in calls)


def allowance_of_running(tid: int) -> Allowance:
    """The same for the filters of a stopped thread. They are unreadable without CAP_SYS_ADMIN."""
    theirs, ours = procfs.status(tid), procfs.status(os.getpid())
    if all(theirs.get(key) == ours.get(key) for key in ("Seccomp", "Seccomp_filters")):
        return Allowance.ALL  # it shares our container's filter, if there is one
    if theirs["Seccomp"] == "1":
        return Allowance.NOTHING
    try:
        return reduce(operator.and_, map(allowance_by, ptrace.seccomp_filters(tid)), Allowance.ALL)
    except OSError:
        return Allowance.ALL if theirs["Seccomp"] == "0" else Allowance.NOTHING


def _verdict(code: list[tuple[int, ...]], number: int, *arguments: int) -> int:
    """Run classic BPF. Anything that is not modelled, the caller's address too, reads as a kill."""
    data = struct.pack(
        "<iI7Q", number, _AUDIT_ARCH_X86_64, 0, *arguments, *[0] * (6 - len(arguments))
    )
    accumulator = position = 0
    while position < len(code):
        opcode, if_true, if_false, constant = code[position]
        position += 1
        group, operation = opcode & 0x0F, opcode & 0xF0
        if opcode == 0x20 and constant not in _INSTRUCTION_POINTER:
            accumulator = int.from_bytes(data[constant : constant + 4], "little")
        elif group == 0x04 and operation in _ARITHMETIC:
            accumulator = _ARITHMETIC[operation](accumulator, constant) % 2**32
        elif opcode == 0x05:
            position += constant
        elif group == 0x05 and operation in _TESTS:
            position += if_true if _TESTS[operation](accumulator, constant) else if_false
        else:
            return constant if opcode == 0x06 else 0
    return 0
