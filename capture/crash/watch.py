"""Gathers the crashes of one recording.

A signal is only noted as it is delivered. Whether it was a crash is settled when its process
exits, as the memory is still there then. So a fault that is survived costs next to nothing.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ptcap.capture.target import procfs, ptrace
from ptcap.reader.problems import Problem
from ptcap.reader.session.crashes import SIGNALS, CrashEntry, from_status

if TYPE_CHECKING:
    from ptcap.capture.crash.death import Death

MOST_CRASHES = 1000  # beside the target's
_PATIENCE = 1.0  # seconds, of which the kernel needs more only to write a core of its own
_REMEMBERED = 32  # places of one thread's signals. A JVM's handler faults on purpose, many times.


class Delivery(NamedTuple):
    """A signal that a thread was given, and the program's registers at that moment."""

    info: ptrace.Siginfo
    registers: ptrace.Registers


class CrashWatch:
    def __init__(self, pid: int, directory: Path, room: Callable[[], int] | None) -> None:
        """`pid` is the target's. With `room`, cores are saved: it gives the bytes that are left."""
        self.size = 0  # of the cores
        self._pid, self._directory, self._room = pid, directory, room
        self._given: dict[int, dict[int, dict[object, Delivery]]] = {}  # by process and thread
        self._dying: dict[int, Death] = {}
        self._ends: list[Death | CrashEntry] = []
        self._doomed: set[int] = set()  # threads
        self._left_out: set[int] = set()

    def signalled(
        self, pid: int, tid: int, info: ptrace.Siginfo, registers: ptrace.Registers
    ) -> None:
        """The thread has been resumed with a signal."""
        if info.signo in SIGNALS:
            given = self._given.setdefault(pid, {}).setdefault(tid, {})
            given.pop(place := (registers.rip, registers.rsp, info.code), None)
            given[place] = Delivery(info, ptrace.Registers.from_buffer_copy(registers))
            if len(given) > _REMEMBERED:
                del given[next(iter(given))]
            if self._room:
                with contextlib.suppress(OSError):
                    self._await_if_fatal(pid, tid, info.signo)

    def is_outdated(self, tid: int) -> bool:
        """Whether a crash has killed the thread since it reported a stop other than its exit.

        To resume it then would take it through its exit stop unseen, and out of the core.
        """
        if tid not in self._doomed:
            return False
        try:
            return int(ptrace.get_siginfo(tid).code) >> 8 == ptrace.EVENT_EXIT
        except ProcessLookupError:
            return True

    def exiting(
        self,
        pid: int,
        tid: int,
        status: int,
        registers: ptrace.Registers,
        ours: Sequence[range] = (),
    ) -> None:
        """The thread is at its exit stop. `ours` is the memory that ptcap has mapped in it."""
        if (death := self._dying.get(pid)) and tid in death.tids:
            del self._dying[pid]  # another process had this id
            death = None
        given, returncode = self._given.get(pid, {}), os.waitstatus_to_exitcode(status)
        if not death and (-returncode in SIGNALS or (returncode > 0 and given)):
            death = self._begin(pid, status)
        if death:
            size, was_crash = death.size, bool(death.tids) and death.is_crash
            death.take(tid, registers, {t: [*each.values()] for t, each in given.items()}, ours)
            self._ends += [death] if death.is_crash and not was_crash else []
            self.size += death.size - size
        self._doomed.discard(tid)
        given.pop(tid, None)
        if not given:
            self._given.pop(pid, None)
            if death and not death.is_crash:
                del self._dying[pid]

    def ended(self, pid: int, returncode: int | None) -> None:
        """A process has ended, and may not have been seen to."""
        if pid not in self._dying and (entry := from_status(pid, returncode, None)):
            self.add(entry)

    def add(self, entry: CrashEntry) -> None:
        """A crash that was made out with no tracer."""
        is_known = any(end.pid == entry.pid == self._pid for end in self._ends)
        if not is_known and self._has_place_for(entry.pid):
            self._ends.append(entry)

    def finish(self) -> tuple[list[CrashEntry], list[Problem]]:
        """Complete the cores. The main crash comes first."""
        crashes, problems = [], []
        for end in self._ends:
            entry, lacks = (end, []) if isinstance(end, CrashEntry) else end.finish()
            crashes += [entry] if entry else []
            problems += lacks
        if self._left_out:
            message = f"{len(self._left_out):,} more crashes may have followed those listed"
            problems.append(Problem("many-crashes", message))
        own = next((crash for crash in crashes if crash.pid == self._pid), None)
        if own and not _passes_on(own, crashes[0]):
            crashes.sort(key=lambda crash: crash is not own)
        return crashes, problems

    def _await_if_fatal(self, pid: int, tid: int, number: int) -> None:
        """Once this thread is at its exit stop, all the others have been killed."""
        status = procfs.status(tid)
        spared = int(status.get("SigCgt", "0"), 16) | int(status.get("SigIgn", "0"), 16)
        if spared >> number - 1 & 1 or status.get("Threads") == "1":
            return
        self._doomed.update(procfs.threads(pid))
        flags = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT | ptrace.WALL
        deadline = time.monotonic() + _PATIENCE
        while not os.waitid(os.P_PID, tid, flags) and time.monotonic() < deadline:
            time.sleep(0.0002)

    def _begin(self, pid: int, status: int) -> Death | None:
        from ptcap.capture.crash.death import Death

        if not self._has_place_for(pid):
            return None
        death = Death(pid, status, self._directory, self._room and (lambda: self._share(pid)))
        self._dying[pid] = death
        return death

    def _has_place_for(self, pid: int) -> bool:
        if len(self._ends) >= MOST_CRASHES and pid != self._pid:
            self._left_out.add(pid)
        return pid not in self._left_out

    def _share(self, pid: int) -> int:
        """The trace needs room too, and goes on after any crash but the target's."""
        assert self._room
        left = max(self._room() - self.size, 0)
        return left * 7 // 8 if pid == self._pid else left // 2


def _passes_on(crash: CrashEntry, earlier: CrashEntry) -> bool:
    """Whether a process only killed itself as its child had died, as `timeout` and shells do."""
    is_own_doing = crash.sender == crash.pid and crash.signal != "SIGABRT"
    return is_own_doing and crash.returncode == earlier.returncode
