"""One process on its way out, as its threads reach their exit stops in any order."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ptcap.capture.crash import causes, handlers
from ptcap.capture.crash.memory import Memory
from ptcap.capture.target import procfs, ptrace
from ptcap.reader.problems import Problem
from ptcap.reader.session.crashes import CrashEntry, from_status

if TYPE_CHECKING:
    from ptcap.capture.crash.core_file import Core
    from ptcap.capture.crash.watch import Delivery

# How sure it is that a thread is the one that crashed.
_UNKNOWN, _IN_HANDLER, _WAS_SIGNALLED, _DUMPS_CORE = range(4)


class _Culprit(NamedTuple):
    certainty: int
    entry: CrashEntry
    last_signal: ptrace.Siginfo | None


class Death:
    def __init__(
        self, pid: int, status: int, directory: Path, room: Callable[[], int] | None
    ) -> None:
        self.pid = pid
        self.tids: set[int] = set()  # that have been seen to exit
        self._returncode = os.waitstatus_to_exitcode(status)
        self._culprit: _Culprit | None = None
        self._room = room
        self._core: Core | None = None
        if room:
            from ptcap.capture.crash import core_file

            self._core = core_file.Core(pid, directory)

    @property
    def size(self) -> int:
        return self._core.size if self._core else 0

    @property
    def is_crash(self) -> bool:
        return self._returncode < 0 or self._culprit is not None

    def take(
        self,
        tid: int,
        registers: ptrace.Registers,
        given: Mapping[int, Sequence[Delivery]],
        ours: Sequence[range],
    ) -> None:
        """`given` has the last signals of each thread that has yet to exit."""
        self.tids.add(tid)
        with contextlib.closing(Memory(tid, ours)) as memory:
            with contextlib.suppress(OSError):  # SIGKILL can end even an exit stop
                self._consider(tid, registers, given.get(tid, ()), memory)
            if not (self._core and self._room):
                return
            self._core.add_thread(tid, registers)
            # At once, since the kernel changes a thread's own data as it lets that go.
            if self.is_crash and not self._core.is_begun:
                hints = [registers, *(each[-1].registers for each in given.values())]
                self._core.add_memory(memory, hints[::-1], self._room())

    def finish(self) -> tuple[CrashEntry | None, list[Problem]]:
        _, entry, info = self._culprit or (0, from_status(self.pid, self._returncode, None), None)
        if not (entry and self._core):
            return entry, []
        name = self._core.finish(entry, info)
        return entry._replace(core=name), self._core.problems

    def _consider(
        self, tid: int, registers: ptrace.Registers, given: Sequence[Delivery], memory: Memory
    ) -> None:
        """Whether this is the thread that crashed, and by what."""
        last = given[-1] if given else None
        if last and last.info.signo != -self._returncode:
            last = None
        fatal = last if last and handlers.is_same_place(last.registers, registers) else None
        certainty = _DUMPS_CORE if procfs.dumps_core(tid) else _UNKNOWN
        earlier = given[:-1] if fatal else given
        first = handlers.first_cause(earlier, fatal, registers, ptrace.get_sigmask(tid), memory)
        if delivery := first or fatal:
            certainty = max(certainty, _WAS_SIGNALLED if fatal else _IN_HANDLER)
            entry = causes.describe(self.pid, tid, delivery.info, delivery.registers, memory.areas)
            is_handled = first is not None and not (
                fatal and handlers.is_only_an_echo(first, fatal)
            )
            entry = entry._replace(is_handled=is_handled, returncode=self._returncode)
        elif certainty and (bare := from_status(self.pid, self._returncode, tid)):
            entry = causes.unannounced(bare, registers)
        else:
            return
        self._weigh(_Culprit(certainty, entry, (fatal.info if fatal else None)))

    def _weigh(self, new: _Culprit) -> None:
        old = self._culprit
        if not old:
            self._culprit = new
            return
        worse, better = (old, new) if new.certainty > old.certainty else (new, old)
        # A handler's kill() can be taken by any thread.
        is_relayed = better.entry.sender == self.pid and better.entry.code == causes.SI_USER
        self._culprit = (
            better._replace(entry=worse.entry) if is_relayed and worse.entry.is_handled else better
        )
