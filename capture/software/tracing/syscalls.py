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

from ptcap.capture.software.thread import InSyscall, Thread
from ptcap.capture.software.tracing import blocking_calls, seccomp
from ptcap.capture.software.tracing.seccomp import Allowance
from ptcap.capture.target import procfs

OPEN, MMAP, MPROTECT, MUNMAP, RT_SIGRETURN, MREMAP, MADVISE, SHMAT = 2, 9, 10, 11, 15, 25, 28, 30
CLONE, FORK, VFORK, EXECVE, SHMDT, CREAT, PTRACE, PRCTL = 56, 57, 58, 59, 67, 85, 101, 157
ARCH_PRCTL, REMAP_FILE_PAGES, OPENAT, SECCOMP, EXECVEAT = 158, 216, 257, 317, 322
CLOSE, MEMFD_CREATE, PKEY_MPROTECT, CLONE3, OPENAT2 = 3, 319, 329, 435, 437
CLONES = (CLONE, CLONE3, FORK, VFORK, None)

CLONE_VM, CLONE_THREAD, _CLONE_UNTRACED = 0x100, 0x10000, 0x800000
_LEAK_CHECKER = _CLONE_UNTRACED | CLONE_VM | 0x600  # it also shares the files and the file system
_PTRACE_TRACEME, _PTRACE_ATTACHES = 0, (16, 0x4206)
GRACE = 0.001  # seconds; see signals.py

_KILLS = (62, 129, 200, 234, 297)  # kill, rt_sigqueueinfo, tkill, tgkill, rt_tgsigqueueinfo
_OPENS = (OPEN, CREAT, OPENAT, OPENAT2)
_ON_A_RANGE = (MPROTECT, PKEY_MPROTECT, MUNMAP, MREMAP, REMAP_FILE_PAGES, MADVISE)
_ALWAYS_WATCHED = (
    *(*_KILLS, OPEN, CREAT, OPENAT2, SHMAT, SHMDT, RT_SIGRETURN, PTRACE, SECCOMP),
    *(CLONE, CLONE3, FORK, VFORK, EXECVE, EXECVEAT, PRCTL),
)
_KNOWN = 470  # calls newer than this module are watched too
_LEGACY_MEMORY_CALLS = (90, 91, 117, 125, 163, 192, 219, 380, 397, 398)
_MAP_FIXED, _MREMAP_FIXED, _DISCARDING_ADVICE = 0x10, 2, (4, 8, 9, 24, 102)
_SHM_EXEC = 0o100000
_EVERYWHERE = (0, 1 << 64)

# When each call traps, in the order of the GATE_ values of the translator's layout.h.
_GATED = (
    (),
    _ALWAYS_WATCHED,
    (ARCH_PRCTL,),
    (OPENAT,),
    (MMAP,),
    (MPROTECT, PKEY_MPROTECT),
    (MREMAP,),
    (MUNMAP, MADVISE, REMAP_FILE_PAGES),
    blocking_calls.WRITES,
    blocking_calls.VECTORS,
)
_GATE_OF = {number: gate for gate, numbers in enumerate(_GATED) for number in numbers}
GATES = bytes(_GATE_OF.get(number, 0) for number in range(_KNOWN))

ON_HARDWARE, AS_ROOT = "record that part on a machine with Intel PT", "run ptcap with sudo"


class Obstacle(NamedTuple):
    """Why a process cannot be translated, or, with a `remedy`, traced at all."""

    reason: str
    remedy: str | None = None
    tid: int = 0  # a thread of that process, unless it is the one that makes the call


def clone_flags(thread: Thread) -> int:
    """The flags of the call by which the thread is making a task."""
    number, arguments = thread.state[:2] if isinstance(thread.state, InSyscall) else (None, ())
    if number == CLONE3:
        return int.from_bytes(thread.process.space.read(arguments[0], 8), "little")
    if number is None:  # the 32-bit ABI has vfork and clone as 190 and 120
        return int({190: CLONE_VM, 120: thread.regs.rbx}.get(thread.regs.orig_rax, 0))
    return arguments[0] if number == CLONE else CLONE_VM if number == VFORK else 0


def before(thread: Thread, call: InSyscall) -> Obstacle | None:
    """Prepare for a call that the thread is entering."""
    number, (first, second, third, *_) = call.number, call.arguments
    cache = thread.process.cache
    for start, end in _ranges(call):
        thread.process.space.forget(start, end)
        if cache and any(start < span.stop and span.start < end for span in cache.spans):
            return Obstacle("changes the memory where its translated code is")
    if number in _KILLS:
        thread.signals.streak = 0
    elif number == PTRACE and first in (_PTRACE_TRACEME, *_PTRACE_ATTACHES):
        reason = "is taken over by a debugger, and a process can have only one tracer"
        return Obstacle(
            reason, ON_HARDWARE, 0 if first == _PTRACE_TRACEME else _outer_id(thread, second)
        )
    elif number in (CLONE, CLONE3) and clone_flags(thread) & ~0xFF == _LEAK_CHECKER:
        remedy = "set ASAN_OPTIONS=detect_leaks=0, or the same in LSAN_OPTIONS"
        return Obstacle("starts LeakSanitizer, which has to be its only tracer", remedy)
    elif number in (CLONE, CLONE3) and clone_flags(thread) & _CLONE_UNTRACED:
        return Obstacle("starts a task that refuses to be traced", ON_HARDWARE)
    elif number in (EXECVE, EXECVEAT) and gains_privilege(_program(thread, call)):
        reason = "runs a set-id program, which tracing would deny its rights"
        return Obstacle(reason, AS_ROOT)
    elif (number, first) in ((PRCTL, 22), (SECCOMP, 0), (SECCOMP, 1)):
        strict = second == 1 if number == PRCTL else (first, second) == (0, 0)
        return confine(thread, Allowance.NOTHING if strict else _allowance(thread, third))
    elif (number, first, second) in ((PRCTL, 26, 2), (PRCTL, 59, 1), (PRCTL, 59, 2)):
        thread.process.allowance &= ~Allowance.TRANSLATE
        return Obstacle("traps its own rdtsc or syscall instructions")
    elif (number, first) == (ARCH_PRCTL, 0x5001):
        return Obstacle("uses a shadow stack")
    return None


def after(thread: Thread, call: InSyscall) -> None:
    """Take in the effects of a call that has returned."""
    number, (first, second, third, fourth, fifth, _) = call.number, call.arguments
    space, result = thread.process.space, thread.regs.rax
    if number == RT_SIGRETURN:
        thread.signals.grace_ends = time.monotonic() + GRACE
    for start, end in _ranges(call):  # again, since other threads ran meanwhile
        space.forget(start, end)
    if result > 2**64 - 4096:
        return
    if number == MADVISE and third == mmap.MADV_DONTFORK:
        space.forks_lack_code = True
    if number in (MMAP, MREMAP):
        space.forget(result, result + (second if number == MMAP else third))
    if number == MREMAP or (number in (MMAP, MPROTECT, PKEY_MPROTECT) and third & mmap.PROT_EXEC):
        # Before any thread can run there, so that none can change it unseen meanwhile.
        start = result if number in (MMAP, MREMAP) else first
        space.listener.found(start, start + (third if number == MREMAP else second))
    if number == MMAP and fourth & (mmap.MAP_SHARED | mmap.MAP_ANONYMOUS) == mmap.MAP_SHARED:
        _note_writable(thread, fifth, lasting=True)
    elif number in _OPENS:
        _note_writable(thread, result, lasting=False)
    elif number in (SHMAT, SHMDT) or (
        number is None and thread.regs.orig_rax in _LEGACY_MEMORY_CALLS
    ):
        space.forget(*_EVERYWHERE, only_shared=number is not None)
    maps_code = number == MMAP and third & mmap.PROT_EXEC and not fourth & mmap.MAP_ANONYMOUS
    if maps_code or (number == SHMAT and third & _SHM_EXEC):
        space.discover(thread.tid, fresh=range(result, result + second + mmap.PAGESIZE - 1))


def confine(thread: Thread, allowance: Allowance) -> Obstacle | None:
    """Take in a seccomp filter of the thread's."""
    thread.process.allowance &= allowance
    if Allowance.TRANSLATE in allowance:
        return None
    return Obstacle("has a seccomp filter that may refuse the translator")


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


def _ranges(call: InSyscall) -> list[tuple[int, int]]:
    """The addresses whose mappings the call may replace."""
    number, (address, size, third, fourth, fifth, _) = call.number, call.arguments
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


def _allowance(thread: Thread, address: int) -> Allowance:
    read = thread.process.space.read
    if len(header := read(address, 16)) < 16:
        return Allowance.ALL  # the call will fail: libraries probe for seccomp this way
    length, program = struct.unpack("<H6xQ", header)
    code = read(program, 8 * length)
    return Allowance.ALL if len(code) < 8 * length else seccomp.allowance_by(code)


def _outer_id(thread: Thread, tid: int) -> int:
    """Our number for the thread that this one knows as `tid`, or -1 if there is none."""
    with contextlib.suppress(OSError):
        namespace = os.readlink(f"/proc/{thread.tid}/ns/pid")
        if namespace == os.readlink("/proc/self/ns/pid"):
            return tid & 0xFFFFFFFF or -1
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                for other in (
                    procfs.threads(int(pid))
                    if os.readlink(f"/proc/{pid}/ns/pid") == namespace
                    else ()
                ):
                    if procfs.status(other).get("NSpid", "").split()[-1:] == [str(tid)]:
                        return other
    return -1


def _program(thread: Thread, call: InSyscall) -> bytes:
    """The file that an exec names, as we can reach it."""
    directory, address = call.arguments[:2] if call.number == EXECVEAT else (-1, call.arguments[0])
    path = thread.process.space.read(address, 4096).partition(b"\0")[0]
    start = b"cwd" if directory & 1 << 31 else b"fd/%d" % (directory & 0xFFFFFFFF)
    whole = b"/proc/%d/%b/%b" % (thread.tid, b"root" if path[:1] == b"/" else start, path)
    return whole.rstrip(b"/")
