"""Whether the agent can go on working in a child that installs a seccomp filter."""

import struct

from ptcap.capture.software.tracing.seccomp import allows
from ptcap.capture.target import procfs

_THREAD = 0x3D0F00  # the flags of a C library's clone
_ALWAYS = ((14, 2), (186,), (202, 0, 0), (202, 0, 1))  # rt_sigprocmask, gettid and futex
_FOR_A_TASK = ((9, 0, 8192, 3, 0x22), (11,), (158, 0x1001))  # mmap, munmap and arch_prctl
# What the agent adds to a call of the program's: clone, vfork, clone3 and execve.
_ADDED = {(56, _THREAD): _FOR_A_TASK, (58,): _FOR_A_TASK, (435,): _FOR_A_TASK, (59,): ((262,),)}


def forbids_the_agent(tid: int, address: int) -> bool:
    """The thread has a struct sock_fprog at that address."""
    try:
        length, start = struct.unpack("<H6xQ", procfs.read_memory(tid, address, 16))
        program = procfs.read_memory(tid, start, 8 * length)
        return not allows(program, *_ALWAYS) or any(
            allows(program, call) and not allows(program, *added) for call, added in _ADDED.items()
        )
    except (OSError, OverflowError, struct.error):
        return True
