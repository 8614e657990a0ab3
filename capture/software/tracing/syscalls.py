"""The system calls that change code, threads or what the engines can do, and what each means."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import stat
import struct
import time
from typing import NamedTuple

from ptcap.capture.software.thread import Syscall, Thread
from ptcap.capture.software.tracing import seccomp

OPEN, MMAP, MPROTECT, MUNMAP, RT_SIGRETURN, MREMAP, MADVISE, SHMAT = 2, 9, 10, 11, 15, 25, 28, 30
CLONE, FORK, VFORK, EXECVE, SHMDT, CREAT, PTRACE, PRCTL = 56, 57, 58, 59, 67, 85, 101, 157
ARCH_PRCTL, REMAP_FILE_PAGES, OPENAT, SECCOMP, EXECVEAT = 158, 216, 257, 317, 322
PKEY_MPROTECT, CLONE3, OPENAT2 = 329, 435, 437

CLONE_VM, CLONE_THREAD, _CLONE_UNTRACED = 0x100, 0x10000, 0x800000
GRACE = 0.001  # seconds; see signals.py

_KILLS = (62, 129, 200, 234, 297)  # kill, rt_sigqueueinfo, tkill, tgkill, rt_tgsigqueueinfo
_OPENS = (OPEN, CREAT, OPENAT, OPENAT2)
_ON_A_RANGE = (MPROTECT, PKEY_MPROTECT, MUNMAP, MREMAP, REMAP_FILE_PAGES, MADVISE)
_WATCHED = {
    *(*_KILLS, *_OPENS, *_ON_A_RANGE, MMAP, SHMAT, SHMDT, RT_SIGRETURN, PTRACE, SECCOMP),
    *(CLONE, CLONE3, FORK, VFORK, EXECVE, EXECVEAT, PRCTL, ARCH_PRCTL),
}
_KNOWN = 470  # calls newer than this module are watched too
_LEGACY_MEMORY_CALLS = (90, 91, 117, 125, 163, 192, 219, 380, 397, 398)
_MAP_FIXED, _MREMAP_FIXED, _DISCARDING_ADVICE = 0x10, 2, (4, 8, 9, 24, 102)
_EVERYWHERE = (0, 1 << 64)

# The translator looks up a call's row by its number, and the verdict in that by the low byte of
# its third argument. 0 means that the call traps. openat does so only when it opens for writing.
GATE_ROW_NUMBERS = bytes(2 if n == OPENAT else n not in _WATCHED for n in range(_KNOWN))
GATE_ROWS = bytes(256) + b"\1" * 256 + bytes(not flags & os.O_ACCMODE for flags in range(256))


class Obstacle(NamedTuple):
    """Why a process cannot be translated, or, if this is `final`, traced at all."""

    reason: str
    final: bool = False


def clone_flags(thread: Thread) -> int:
    """The flags of the call by which the thread is making a task."""
    number, arguments = thread.syscall or (None, ())
    if number == CLONE3:
        return int.from_bytes(thread.process.space.read(arguments[0], 8), "little")
    if number is None:  # the 32-bit ABI has vfork and clone as 190 and 120
        return int({190: CLONE_VM, 120: thread.regs.rbx}.get(thread.regs.orig_rax, 0))
    return arguments[0] if number == CLONE else CLONE_VM if number == VFORK else 0


def before(thread: Thread, call: Syscall) -> Obstacle | None:
    """Prepare for a call that the thread is entering."""
    number, (first, second, third, *_) = call
    cache = thread.process.cache
    for start, end in _ranges(call):
        thread.process.space.forget(start, end)
        ours = (cache.shared.span, cache.areas.shared.span) if cache else ()
        if any(start < span.stop and span.start < end for span in ours):
            return Obstacle("changes the memory where its translated code is")
    thread.cloning = number in (CLONE, CLONE3, FORK, VFORK, None)
    if number in _KILLS:
        thread.streak = 0
    elif number == PTRACE or (number in (CLONE, CLONE3) and clone_flags(thread) & _CLONE_UNTRACED):
        return Obstacle("is a debugger, and a process can have only one tracer", final=True)
    elif number in (EXECVE, EXECVEAT) and gains_privilege(_program(thread, call)):
        return Obstacle("runs a set-id program, which tracing would deny its rights", final=True)
    elif (number, first) in ((PRCTL, 22), (SECCOMP, 0), (SECCOMP, 1)):
        strict = second == 1 if number == PRCTL else (first, second) == (0, 0)
        if strict or not _filter_permits(thread, third):
            thread.sandboxed = True
            return Obstacle("has a seccomp filter that would refuse the translator")
    elif (number, first, second) in ((PRCTL, 26, 2), (PRCTL, 59, 1), (PRCTL, 59, 2)):
        thread.sandboxed = True
        return Obstacle("traps its own rdtsc or syscall instructions")
    elif (number, first) == (ARCH_PRCTL, 0x5001):
        return Obstacle("uses a shadow stack")
    return None


def after(thread: Thread, call: Syscall) -> None:
    """Take in the effects of a call that has returned."""
    number, (_, second, third, fourth, fifth, _) = call
    space, result = thread.process.space, thread.regs.rax
    if number == RT_SIGRETURN:
        thread.grace_ends = time.monotonic() + GRACE
    for start, end in _ranges(call):  # again, since other threads ran meanwhile
        space.forget(start, end)
    if result > 2**64 - 4096:
        return
    if number in (MMAP, MREMAP):
        space.forget(result, result + (second if number == MMAP else third))
    if number == MMAP and fourth & (mmap.MAP_SHARED | mmap.MAP_ANONYMOUS) == mmap.MAP_SHARED:
        _note_writable(thread, fifth, lasting=True)
    elif number in _OPENS:
        _note_writable(thread, result, lasting=False)
    elif number in (SHMAT, SHMDT) or (
        number is None and thread.regs.orig_rax in _LEGACY_MEMORY_CALLS
    ):
        space.forget(*_EVERYWHERE, only_shared=number is not None)
    if number == MMAP and third & mmap.PROT_EXEC and not fourth & mmap.MAP_ANONYMOUS:
        space.discover(thread.tid)


def note_descriptors(thread: Thread) -> None:
    """Take in the files that a process has open from before we saw it."""
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{thread.tid}/fd"):
            _note_writable(thread, int(descriptor), lasting=False)


def gains_privilege(path: str | bytes) -> bool:
    """Whether running this file grants rights that the kernel withholds from our tracees."""
    if os.geteuid() == 0:
        return False
    with contextlib.suppress(OSError):
        file = os.stat(path)
        return bool(
            (file.st_mode & stat.S_ISUID and file.st_uid != os.geteuid())
            or (file.st_mode & stat.S_ISGID and file.st_gid != os.getegid())
            or os.getxattr(path, "security.capability")
        )
    return False


def _ranges(call: Syscall) -> list[tuple[int, int]]:
    """The addresses whose mappings the call may replace."""
    number, (address, size, third, fourth, fifth, _) = call
    if number == MADVISE and third not in _DISCARDING_ADVICE:
        return []
    if number == MREMAP and fourth & _MREMAP_FIXED:
        return [(address, address + size), (fifth, fifth + third)]
    if number in _ON_A_RANGE or (number == MMAP and fourth & _MAP_FIXED):
        return [(address, address + size)]
    return []


def _note_writable(thread: Thread, descriptor: int, *, lasting: bool) -> None:
    """The process may be able to change its code through this descriptor."""
    link = f"/proc/{thread.tid}/fd/{descriptor}"
    with contextlib.suppress(OSError):
        if not os.lstat(link).st_mode & stat.S_IWUSR:
            return
        if re.fullmatch(r"/proc/\d+(/task/\d+)?/mem", os.readlink(link)):
            thread.process.space.written_through(None)
        else:
            thread.process.space.written_through(os.stat(link).st_ino, lasting=lasting)


def _filter_permits(thread: Thread, address: int) -> bool:
    read = thread.process.space.read
    if len(header := read(address, 16)) < 16:
        return True  # the call will fail: libraries probe for seccomp this way
    length, program = struct.unpack("<H6xQ", header)
    code = read(program, 8 * length)
    return len(code) < 8 * length or seccomp.permits(code)


def _program(thread: Thread, call: Syscall) -> bytes:
    """The file that an exec names, as we can reach it."""
    directory, address = call.arguments[:2] if call.number == EXECVEAT else (-1, call.arguments[0])
    path = thread.process.space.read(address, 4096).partition(b"\0")[0]
    start = b"cwd" if directory & 1 << 31 else b"fd/%d" % (directory & 0xFFFFFFFF)
    whole = b"/proc/%d/%b/%b" % (thread.tid, b"root" if path[:1] == b"/" else start, path)
    return whole.rstrip(b"/")
