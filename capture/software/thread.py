"""A traced thread, and the process that it belongs to."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, NamedTuple

from ptcap.capture.software.code.address_space import Space
from ptcap.capture.software.output.files import Output
from ptcap.capture.target import ptrace

if TYPE_CHECKING:
    from ptcap.capture.software.stepper import Step
    from ptcap.capture.software.translator.code_cache import CodeCache
    from ptcap.capture.software.translator.shared_memory import LogArea

NO_SYSCALL = 2**64 - 1
TRAP_FLAG, ALIGNMENT_CHECK_FLAG = 0x100, 0x40000
CODE_SEGMENT_64 = 0x33


class Syscall(NamedTuple):
    """A system call that runs at its own address. The number is None for the 32-bit ABI."""

    number: int | None
    arguments: tuple[int, ...]


class Process:
    """The threads that share an address space, and how their code is run."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.threads = 0
        self.cache: CodeCache | None = None
        self.translating = True  # False once it has to be single-stepped


class Thread:
    """Whenever the tracer has the thread stopped and recovered, `regs` are what they would be
    with no tracer at all: the program's own values, at the start of one of its instructions."""

    def __init__(
        self, pid: int, tid: int, process: Process, output: Output, *, recorded: bool
    ) -> None:
        self.pid = pid
        self.tid = tid
        self.process = process
        self.log = output.new_log(pid, tid, lambda: self.process.space.ranges)
        self.recorded = recorded  # if not, it runs natively, and only its system calls are watched
        self.name = b""
        self.regs = ptrace.Registers()
        self.changed = False  # whether the kernel has yet to be given `regs`
        self.sandboxed = False  # whether seccomp would refuse the translator's system calls

        self.step: Step | None = None  # the instruction being single-stepped
        self.step_at: int | None = None  # an instruction that must run in place, if it is next
        self.blocked_trap: ptrace.Siginfo | None = None  # set aside until the step ends
        self.syscall: Syscall | None = None  # set between a call's entry and exit stops
        self.transfer: ptrace.Registers | None = None  # before `interruptions.repair` changed them
        self.cloning = False  # whether it may be about to report a child
        self.in_vfork = False
        self.nudged = False  # whether we have interrupted it, and not seen the effect yet
        self.recheck = False  # whether to look for a job-control stop before going on

        self.in_cache = False
        self.area: LogArea | None = None
        self.gs_base = 0  # the program's own, while the real one points at `area`

        self.mask: int | None = None  # the program's signal mask, while the real one differs
        self.postponed = False  # whether a signal is blocked until `grace_ends`
        self.grace_ends = 0.0
        self.streak = 0  # signals in a row that came hard on the heels of the last one's handler

    def load(self) -> ptrace.Registers:
        self.changed = False
        return ptrace.get_registers(self.tid, self.regs)

    def store(self) -> None:
        if self.changed:
            self.changed = False
            ptrace.set_registers(self.tid, self.regs)

    def nudge(self) -> None:
        """Make the thread stop soon."""
        self.nudged = True
        with contextlib.suppress(ProcessLookupError):
            ptrace.interrupt(self.tid)

    def alter_mask(self, *, block: int = 0, unblock: int = 0) -> None:
        """Change the blocked signals behind the program's back, until `restore_mask`."""
        current = ptrace.get_sigmask(self.tid)
        if (wanted := (current | block) & ~unblock) != current:
            self.mask = current if self.mask is None else self.mask
            ptrace.set_sigmask(self.tid, wanted)

    def restore_mask(self) -> None:
        if self.mask is not None:
            mask, self.mask, self.postponed = self.mask, None, False
            ptrace.set_sigmask(self.tid, mask)
