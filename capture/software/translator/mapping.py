"""Has a process map files at the translator's addresses. FileExistsError says those are taken."""

from __future__ import annotations

import errno
import mmap
import os

from ptcap.capture.software.tracing.inject import Call
from ptcap.capture.software.tracing.syscalls import (
    CLOSE,
    MADVISE,
    MEMFD_CREATE,
    MMAP,
    MUNMAP,
    OPENAT,
)
from ptcap.capture.software.translator import _native as layout
from ptcap.capture.software.translator.shared_memory import Shared
from ptcap.capture.target.ptrace import checked

EXECUTABLE, WRITABLE = mmap.PROT_READ | mmap.PROT_EXEC, mmap.PROT_READ | mmap.PROT_WRITE
_MAP_FIXED = 0x10
_AT_FDCWD = 2**64 - 100


def map_at(call: Call, where: range, prot: int, flags: int, descriptor: int) -> None:
    _check_place(call, call(MMAP, where.start, len(where), prot, flags, descriptor, 0), where)


def map_new(call: Call, tid: int, no_name: int, where: range, code_size: int) -> Shared:
    """A memfd of the process's own making, to which it writes past `code_size`.

    `no_name` is the address of a zero byte.
    """
    last_part = code_size % len(where)
    theirs = call(MEMFD_CREATE, no_name, os.MFD_CLOEXEC)
    try:
        shared = Shared(f"/proc/{tid}/fd/{theirs}", where, last_part)
        map_at(call, where, WRITABLE if last_part else EXECUTABLE, mmap.MAP_SHARED, theirs)
        if last_part:
            call(MMAP, where.start, code_size, EXECUTABLE, mmap.MAP_SHARED | _MAP_FIXED, theirs, 0)
        call(MADVISE, where.start, len(where), mmap.MADV_DONTFORK)
    finally:
        call(CLOSE, theirs)
    return shared


def path_for(tid: int, descriptor: int) -> bytes:
    """The path by which that thread can open a file of ours, as a C string."""
    path = f"/proc/{os.getpid()}/fd/{descriptor}"
    if not os.path.samestat(os.stat(f"/proc/{tid}/root{path}"), os.fstat(descriptor)):
        raise FileNotFoundError(errno.ENOENT, "it has another /proc")
    return path.encode() + b"\0"


def map_path(
    call: Call,
    home: int,
    path: int,
    where: range,
    prot: int,
    flags: int,
    *,
    forks: bool,
    offset: int = 0,
) -> None:
    """For a single stop, in the routines of that `home`. `path` is an address."""
    access = os.O_RDWR if prot == WRITABLE else os.O_RDONLY
    regs = call.routine(
        range(home + layout.ROUTINES_MAP, home + layout.ROUTINES_SENT),
        layout.TRAP_SIGNAL,
        (OPENAT, _AT_FDCWD, path, access | os.O_CLOEXEC),
        r12=where.start,
        r13=len(where),
        r14=prot,
        r10=flags,
        r9=offset,
        r15=0 if forks else mmap.MADV_DONTFORK,
    )
    checked(regs.r8)
    _check_place(call, checked(regs.rbp), where)
    if regs.r15:
        call(MUNMAP, where.start, len(where))
        checked(regs.r15)


def _check_place(call: Call, address: int, where: range) -> None:
    if address != where.start:
        call(MUNMAP, address, len(where))
        raise FileExistsError(errno.EEXIST, "its addresses are taken")
