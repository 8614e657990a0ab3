"""The notes of an x86-64 ELF core, as linux/elfcore.h and the kernel's binfmt_elf.c have them."""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

from ptcap.capture.target import procfs, ptrace

_PRSTATUS, _FPREGSET, _PRPSINFO, _AUXV, _X86_XSTATE = 1, 2, 3, 6, 0x202
_SIGINFO, _FILE = 0x53494749, 0x46494C45
_STATUS = struct.Struct("<iiih2xQQ4i64x216si4x")  # struct elf_prstatus, with no times
_PROCESS = struct.Struct("<BcBb4xQII4i16s80s")  # struct elf_prpsinfo
_SIZES_ON_AMD = (2432, 2440)  # to the end of AVX-512, or of PKRU
_END_OF_AVX, _SIZE_OF_MPX = 832, 256


class ThreadState(NamedTuple):
    tid: int
    ids: tuple[int, ...]  # of the parent, the process group and the session
    blocked: int
    registers: bytes
    vectors: bytes  # as notes

    @classmethod
    def of(cls, tid: int, registers: ptrace.Registers) -> ThreadState:
        """Raises OSError."""
        vectors = _note(_FPREGSET, ptrace.get_register_set(tid, _FPREGSET))
        try:
            vectors += _note(
                _X86_XSTATE, _as_on_intel(ptrace.get_register_set(tid, _X86_XSTATE)), b"LINUX"
            )
        except ProcessLookupError:
            raise
        except OSError:
            pass  # the CPU has no XSAVE
        return cls(tid, _ids(tid), ptrace.get_sigmask(tid), bytes(registers), vectors)

    @property
    def size(self) -> int:
        return len(self.status(0)) + len(self.vectors)

    def status(self, number: int) -> bytes:
        facts = number, 0, 0, number, 0, self.blocked, self.tid, *self.ids, self.registers, 1
        return _note(_PRSTATUS, _STATUS.pack(*facts))


def of_process(pid: int, tid: int, files: Sequence[procfs.Area]) -> bytes:
    """Its command, its auxiliary vector and its mapped files. Raises OSError."""
    status = procfs.status(tid)
    user, group = (int(status[key].split()[0]) for key in ("Uid", "Gid"))
    command = procfs.read(tid, "cmdline").replace(b"\0", b" ").rstrip()[:79]
    facts = _PROCESS.pack(0, b"R", 0, 0, 0, user, group, pid, *_ids(tid), procfs.comm(pid), command)
    words = [len(files), mmap.PAGESIZE]
    words += [word for f in files for word in (f.start, f.end, f.offset // mmap.PAGESIZE)]
    names = b"".join(file.name + b"\0" for file in files)
    mapped = struct.pack(f"<{len(words)}Q", *words) + names
    return _note(_PRPSINFO, facts) + _note(_AUXV, procfs.read(tid, "auxv")) + _note(_FILE, mapped)


def join(
    threads: Sequence[ThreadState], process: bytes, number: int, info: ptrace.Siginfo | None
) -> bytes:
    """The first thread took signal `number`."""
    first, *others = threads
    signal = _note(_SIGINFO, bytes(info)) if info else b""
    rest = (thread.status(number) + thread.vectors for thread in others)
    return b"".join([first.status(number), signal, process, first.vectors, *rest])


def _as_on_intel(state: bytes) -> bytes:
    """AMD's XSAVE area has no room for MPX, and gdb before 14 then reads nothing past xmm."""
    is_amds = len(state) in _SIZES_ON_AMD
    return state[:_END_OF_AVX] + bytes(_SIZE_OF_MPX) + state[_END_OF_AVX:] if is_amds else state


def _ids(tid: int) -> tuple[int, ...]:
    return int(procfs.status(tid)["PPid"]), os.getpgid(tid), os.getsid(tid)


def _note(kind: int, content: bytes, owner: bytes = b"CORE") -> bytes:
    head = struct.pack("<III8s", len(owner) + 1, len(content), kind, owner)
    return head + content + bytes(-len(content) % 4)
