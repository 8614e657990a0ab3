"""The process being recorded: starting or finding it, pinning it, and learning how it ended."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterable

from ptcap.capture.options import Cpus, Mode
from ptcap.capture.target import procfs, ptrace
from ptcap.capture.target.launch import Command, Launch
from ptcap.errors import RecordingError, UsageError


class Target:
    """A process to record.

    In `run` mode it is the supervisor's child, and starts out held. Where ptrace is allowed it is
    `seized`, and held at its exec stop. Otherwise it is held just before its exec.
    In the other modes it is running, and nobody traces it yet.
    """

    def __init__(self, mode: Mode, pid: int, tid: int, argv: list[str]) -> None:
        self.mode = mode
        self.pid = pid
        self.tid = tid  # for a region, the one thread to record
        self.argv = argv
        self.cpus: list[int] | None = None  # None when affinity is left alone
        self.seized = False
        self.ended = False
        self.returncode: int | None = None
        self.signalled: dict[int, int] = {}  # the last thread that a tracer gave each signal to
        self.command: Command | None = None  # how it was started, in `run` mode
        self._launch: Launch | None = None
        self._affinities: dict[int, set[int]] = {}  # from before `pin`
        self._pinned_to: set[int] = set()

    @classmethod
    def launch(cls, command: Command, cpus: Cpus) -> Target:
        """Start `command`, pinned and held before its first instruction."""
        launch = Launch(command)
        target = cls("run", launch.pid, launch.pid, command.argv)
        target.command, target._launch = command, launch
        try:
            os.sched_setaffinity(target.pid, command.affinity)
            target.pin(cpus)
            target._hold_at_exec(launch)
        except BaseException:
            target.kill()
            raise
        return target

    @classmethod
    def find(cls, mode: Mode, tid: int) -> Target:
        """The running process that has thread `tid`."""
        from ptcap.capture.target.processes import command_line

        try:
            pid = int(procfs.status(tid)["Tgid"])
            target = cls(mode, pid, tid if mode == "region" else pid, command_line(pid) or [""])
        except (FileNotFoundError, ProcessLookupError):
            raise RecordingError(
                f"there is no process {tid}", remedy="look up its id with ps or pgrep"
            ) from None
        target.poll()
        if target.ended:
            raise RecordingError(f"process {tid} has already exited")
        return target

    def threads(self) -> list[int]:
        """The threads to record, as of now."""
        return procfs.threads(self.pid) if self.mode == "attach" else [self.tid]

    def pin(self, cpus: Cpus) -> None:
        """Confine the threads to `cpus`, until `unpin`."""
        if cpus == "all":
            return
        allowed = os.sched_getaffinity(self.tid)
        if cpus == "auto":
            cpus = (self._idle_cpu(allowed),)
        self._pinned_to = set(cpus)
        try:
            for tid in [self.tid] if self.mode == "run" else _family([self.pid]):
                with contextlib.suppress(ProcessLookupError):
                    self._affinities[tid] = os.sched_getaffinity(tid)
            for tid in self.threads():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(tid, cpus)
            granted = os.sched_getaffinity(self.tid)
        except PermissionError:
            raise RecordingError(
                f"process {self.pid} belongs to another user", remedy="run ptcap with sudo"
            ) from None
        except OSError:
            granted = set()
        if refused := sorted(set(cpus) - granted):
            self.unpin()
            raise UsageError(
                f"CPU {refused[0]} is offline, absent or outside this cpuset",
                remedy=f"choose among CPUs {','.join(map(str, sorted(allowed)))}",
            )
        self.cpus = list(cpus)

    def unpin(self, others: Iterable[int] = ()) -> None:
        """Give the threads their affinity back, and those born since the first thread's.

        One that the program has moved elsewhere meanwhile stays there. `others` are processes
        that descend from the target, though their parents may be gone.
        """
        before, self._affinities = self._affinities, {}
        pids = [*others, *([] if self.ended else [self.pid])]
        for tid in _family(pids) if self.tid in before and pids else ():
            with contextlib.suppress(OSError):
                if os.sched_getaffinity(tid) <= self._pinned_to:
                    os.sched_setaffinity(tid, before.get(tid, before[self.tid]))

    def release(self) -> None:
        """Let a held target run, with no tracer. A backend that stays attached skips this."""
        if self.seized:
            self.seized = False
            with contextlib.suppress(ProcessLookupError):
                ptrace.detach(self.pid)
        elif self._launch:
            self._launch.proceed()
            self._launch.check()

    def poll(self) -> None:
        """Notice, without blocking, whether a target that we do not trace has ended."""
        if self.ended:
            return
        if self.mode == "run":
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self.reaped(status)
            return
        try:
            state = procfs.status(self.pid)
            self.ended = state["State"][0] in "ZX" and state["Threads"] == "1"
        except (FileNotFoundError, ProcessLookupError):
            self.ended = True

    def reaped(self, status: int) -> None:
        """Note the wait status with which the process ended."""
        self.ended, self.returncode = True, os.waitstatus_to_exitcode(status)

    def send_signal(self, number: int) -> None:
        if not self.ended:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        """End a target that we started, and reap it. Any other is left alone."""
        if self._launch:
            self._launch.close()
            self.send_signal(signal.SIGKILL)
            while not self.ended:
                self._reap_killed()

    def _reap_killed(self) -> None:
        """Its traced threads must be reaped before it can be, and may have stopped to exit."""
        try:
            tids = procfs.threads(self.pid)
            pid, status = os.waitpid(-1, ptrace.WALL | os.WNOHANG)
        except OSError:  # a tracer took its status, and failed before it could tell us
            tids, pid, status = [], self.pid, signal.SIGKILL
        if pid == self.pid and not os.WIFSTOPPED(status):
            self.reaped(status)
        elif not pid:
            for tid in tids:
                with contextlib.suppress(OSError):
                    ptrace.detach(tid)
            time.sleep(0.001)

    def _idle_cpu(self, allowed: set[int]) -> int:
        if self.mode == "run":
            # The scheduler has just put the new process on the idlest CPU that it knows of.
            chosen = procfs.current_cpu(self.tid)
            return chosen if chosen in allowed else min(allowed)
        from ptcap.capture.target.processes import idlest_cpu

        return idlest_cpu(allowed)

    def _hold_at_exec(self, launch: Launch) -> None:
        try:
            ptrace.seize(self.pid, ptrace.O_TRACEEXEC | ptrace.O_EXITKILL)
        except OSError:
            return
        self.seized = True
        launch.proceed()
        while os.WIFSTOPPED(status := os.waitpid(self.pid, 0)[1]):
            event, number = status >> 16, os.WSTOPSIG(status)
            if event == ptrace.EVENT_EXEC:
                launch.close()
                return
            if event == ptrace.EVENT_STOP and number in ptrace.STOP_SIGNALS:
                ptrace.listen(self.pid)
            else:
                ptrace.resume(self.pid, 0 if event else number)
        self.reaped(status)
        launch.check()
        raise RecordingError(f"{self.argv[0]} was killed before its first instruction")


def _family(pids: Iterable[int]) -> list[int]:
    """The threads of these processes and of their descendants."""
    from ptcap.capture.target.processes import with_descendants

    found = []
    for pid in with_descendants(pids):
        with contextlib.suppress(OSError):
            found += procfs.threads(pid)
    return found
