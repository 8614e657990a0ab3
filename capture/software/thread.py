"""A traced thread, the state that it is running in, and the process that it belongs to."""

from __future__ import annotations

import contextlib
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from ptcap.capture.software.code.address_space import Space
from ptcap.capture.software.output.files import Output
from ptcap.capture.software.output.log import Kind
from ptcap.capture.software.tracing.seccomp import Allowance
from ptcap.capture.target import ptrace

if TYPE_CHECKING:
    from ptcap.capture.software.tracing.interruptions import Transfer, Wait
    from ptcap.capture.software.translator.code_cache import CodeCache
    from ptcap.capture.software.translator.log_areas import LogArea

TRAP_FLAG, ALIGNMENT_CHECK_FLAG = 0x100, 0x40000


class InCache(NamedTuple):
    """It runs translated code, so its registers are not the program's until it is recovered."""

    entered_at: int
    gs_base: int  # the program's own, while the real one points at the thread's area
    notes: list[tuple[int, Kind, int]]  # entries with a TSC, each after so much of its own log


class Stepping(NamedTuple):
    """It runs one instruction where that stands."""

    kind: int
    ip: int
    next: int
    target: int  # of a direct branch
    own_trap_flag: bool  # whether the program is single-stepping itself


class Child(Enum):
    """What a system call is doing about a new task."""

    NONE = auto()
    EXPECTED = auto()  # it may be about to report one
    AWAITED = auto()  # a vfork, which cannot stop until its child has gone on


class InSyscall(NamedTuple):
    """It is between the entry and exit stops of a call that runs at its own address."""

    number: int | None  # None for the 32-bit ABI
    arguments: tuple[int, ...]
    child: Child = Child.NONE
    cache_changes: int = 0  # as it was entered, for a fork


# None is between two of the program's instructions: stopped, or resumed only to stop again.
RunState = InCache | Stepping | InSyscall | None


class Process:
    """The threads that share an address space, and how their code is run."""

    def __init__(self, space: Space, parent: Process | None = None) -> None:
        self.space = space
        self.threads: set[Thread] = set()
        self.cache: CodeCache | None = None
        self.translating = True  # False once it has to be single-stepped
        self.allowance: Allowance = parent.allowance if parent else Allowance.ALL  # by seccomp
        self.signalled_at = 0  # the TSC when a thread last stopped for a signal of the program's


class Signals:
    """What the tracer is doing to a thread's signals, behind the program's back."""

    def __init__(self, tid: int) -> None:
        self.own_mask: int | None = None  # the program's, while the real one differs
        self.postponed = False  # whether a signal is blocked until `grace_ends`
        self.grace_ends = 0.0
        self.streak = 0  # signals in a row that came hard on the heels of the last one's handler
        self.set_aside: ptrace.Siginfo | None = None  # a blocked SIGTRAP, until a step ends
        self._tid = tid

    def alter_mask(self, *, block: int = 0, unblock: int = 0) -> None:
        """Change the blocked signals, until `restore_mask`."""
        current = ptrace.get_sigmask(self._tid)
        if (wanted := (current | block) & ~unblock) != current:
            self.own_mask = current if self.own_mask is None else self.own_mask
            ptrace.set_sigmask(self._tid, wanted)

    def restore_mask(self) -> None:
        if self.own_mask is not None:
            mask, self.own_mask, self.postponed = self.own_mask, None, False
            ptrace.set_sigmask(self._tid, mask)


class Thread:
    """Whenever the tracer has the thread stopped and recovered, `regs` are what they would be
    with no tracer at all: the program's own values, at the start of one of its instructions."""

    def __init__(
        self, pid: int, tid: int, process: Process, output: Output, *, recorded: bool
    ) -> None:
        self.pid = pid
        self.tid = tid
        self.process = process
        self.name = b""
        self.recorded = recorded  # if not, it runs natively, and only its system calls are watched
        self.log = output.new_log(pid, tid, lambda: process.space.ranges)
        self.area: LogArea | None = None
        self.signals = Signals(tid)

        self.state: RunState = None
        self.regs = ptrace.Registers()
        self.called_at = 0  # the TSC of its last system call, or 0 if that came before we did
        self.repair: Transfer | Wait | None = None  # of that call, which tracing has cut short

        # What has to happen before it goes on.
        self.changed = False  # the kernel must be given `regs`
        self.recheck = False  # it must stop once more, to show a job-control stop or a signal
        self.step_at: int | None = None  # this instruction must run in place, if it is next
        self.nudged = False  # we have interrupted it, and must see the effect

    @property
    def sandboxed(self) -> bool:
        """Whether the translator's system calls may be refused. A filter can be any thread's."""
        return Allowance.TRANSLATE not in self.process.allowance

    @property
    def child(self) -> Child:
        return self.state.child if isinstance(self.state, InSyscall) else Child.NONE

    def load(self) -> ptrace.Registers:
        self.changed = False
        return ptrace.get_registers(self.tid, self.regs)

    def store(self) -> None:
        if self.changed:
            ptrace.set_registers(self.tid, self.regs)
            self.changed = False

    def nudge(self) -> None:
        """Make the thread stop soon."""
        self.nudged = True
        with contextlib.suppress(ProcessLookupError):
            ptrace.interrupt(self.tid)

    def note_birth(self, born: int) -> None:
        """From where it is now, the thread may reach code that decoders know from this TSC."""
        if isinstance(self.state, InCache) and self.area:
            self.state.notes.append((len(self.area.entries()), Kind.BORN, born))
        elif self.recorded:
            self.log.born(born)
