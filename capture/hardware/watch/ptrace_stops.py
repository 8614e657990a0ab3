"""ptrace beside a hardware recording: for a trigger, for crashes, and to read memory at an exit.

Nothing is traced unless one of these needs it, since a traced process cannot be debugged.
"""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from ptcap.capture.hardware.watch.leak_checks import checks_for_leaks
from ptcap.capture.host import explain_ptrace_denial
from ptcap.capture.target import procfs, ptrace
from ptcap.capture.target.process import Target
from ptcap.capture.target.seize import seize_all
from ptcap.reader.problems import Problem

if TYPE_CHECKING:
    from ptcap.capture.crash.watch import CrashWatch
    from ptcap.capture.hardware.watch.breakpoints import Breakpoints

_FOLLOW = ptrace.O_TRACECLONE | ptrace.O_TRACEFORK | ptrace.O_TRACEVFORK
_BIRTHS = (ptrace.EVENT_CLONE, ptrace.EVENT_FORK, ptrace.EVENT_VFORK)
_GONE = (ProcessLookupError, FileNotFoundError)  # a thread can be killed even while it is stopped


class PtraceStops:
    def __init__(
        self,
        target: Target,
        *,
        exiting: Callable[[int], None],
        reaped: Callable[[int, int], None],
        crashes: CrashWatch | None = None,
    ) -> None:
        """`exiting` is given each traced thread that is about to exit. `reaped` is given the pid
        and wait status of any other child of ours that has ended."""
        self.live = True  # whether the trigger may fire
        self._target = target
        self._exiting = exiting
        self._reaped = reaped
        self._crashes = crashes
        self._unwatched: list[int] = []
        self._breakpoints: Breakpoints | None = None
        self._threads: set[int] = set()
        self._held: int | None = None  # the thread that reached the trigger

    @property
    def problems(self) -> list[Problem]:
        remedy = "set ASAN_OPTIONS=detect_leaks=0, or pass --backend software"
        what = "was not watched for crashes, as LeakSanitizer fails under ptrace"
        return [Problem("unwatched", f"process {p} {what}", remedy=remedy) for p in self._unwatched]

    def follow(self, breakpoints: Breakpoints | None) -> None:
        """Trace every thread, arm it, and let a held target go. Raises UnavailableError."""
        target, self._breakpoints = self._target, breakpoints
        options = ptrace.O_TRACEEXEC | ptrace.O_TRACEEXIT
        only = target.tid if target.mode == "region" and breakpoints else None
        options |= 0 if only else ptrace.O_TRACECLONE if target.mode == "region" else _FOLLOW
        if self._must_not_watch(target.pid):
            target.release()
        elif target.mode != "run":
            self._threads.update(seize_all(target.pid, options, only=only))
        elif target.seized:
            target.seized = False  # ours now
            self._threads.add(target.pid)
            ptrace.set_options(target.pid, options)
            if breakpoints:
                breakpoints.arm(target.pid)
            ptrace.resume(target.pid)
        else:
            raise explain_ptrace_denial(None)

    def watch_exit(self, pid: int) -> None:
        """Stop a process as it exits, if we may. One thread is enough: an exit ends them all."""
        if pid not in self._threads:
            with contextlib.suppress(OSError):
                ptrace.seize(pid, ptrace.O_TRACEEXIT)
                self._threads.add(pid)

    def service(self) -> bool:
        """Handle what is pending. Returns True, with one thread held, if the trigger has fired."""
        while self._threads and self._held is None and (stop := self._next_stop(os.WNOHANG)):
            with contextlib.suppress(*_GONE):
                self._continue(*stop)
        if self._target.mode != "run" or not self._threads:
            self._target.poll()
        return self._held is not None

    def hold(self) -> None:
        """Let no thread run any more of its own code until `release`."""
        for tid in self._threads - {self._held}:
            try:
                ptrace.interrupt(tid)
            except ProcessLookupError:
                self._threads.discard(tid)

    def release(self) -> None:
        """Detach from every thread, leaving no breakpoint and no signal of ours behind."""
        self.hold()
        if (held := self._held) is not None:
            self._held = None
            with contextlib.suppress(*_GONE):
                self._detach(held, 0)
        while self._threads and (stop := self._next_stop(0)):
            with contextlib.suppress(*_GONE):
                self._let_go(*stop)

    def _next_stop(self, flags: int) -> tuple[int, int, int] | None:
        """A stopped thread, its event and its signal; None once nothing is left to wait for."""
        while self._threads:
            try:
                tid, status = os.waitpid(-1, flags | ptrace.WALL)
            except ChildProcessError:
                self._threads.clear()
                break
            if not tid:
                break
            if os.WIFSTOPPED(status):
                self._threads.add(tid)
                with contextlib.suppress(*_GONE):
                    self._note_relatives(tid, status >> 16)
                return tid, status >> 16, os.WSTOPSIG(status)
            self._threads.discard(tid)
            if tid == self._target.pid and self._target.mode == "run":
                self._target.reaped(status)
            else:
                self._reaped(tid, status)
        return None

    def _note_relatives(self, tid: int, event: int) -> None:
        # A child's own stop can come first, and we may have let it go since.
        if event in _BIRTHS and _is_ours(child := ptrace.event_message(tid)):
            self._threads.add(child)
        elif event == ptrace.EVENT_EXEC and (former := ptrace.event_message(tid)) != tid:
            self._threads.discard(former)

    def _continue(self, tid: int, event: int, number: int) -> None:
        breakpoints = self._breakpoints
        if event == ptrace.EVENT_EXIT or (event == ptrace.EVENT_EXEC and self._must_not_watch(tid)):
            self._let_go(tid, event, number)
            return
        if breakpoints and event in (ptrace.EVENT_STOP, ptrace.EVENT_EXEC):
            breakpoints.arm(tid)
        elif breakpoints and not event and breakpoints.caused(tid, number):
            number = 0
            if not breakpoints.reached(tid):
                self._rearm_process(tid, breakpoints)
            elif self.live:
                self._held = tid
                return
        if event == ptrace.EVENT_STOP and number in ptrace.STOP_SIGNALS:
            ptrace.listen(tid)
        elif number and not event:
            self._deliver(tid, number)
        else:
            ptrace.resume(tid)

    def _must_not_watch(self, pid: int) -> bool:
        if found := not self._breakpoints and checks_for_leaks(pid):
            self._unwatched.append(pid)
        return found

    def _deliver(self, tid: int, number: int) -> None:
        if (pid := _process_of(tid)) == self._target.pid:
            self._target.signalled[number] = tid
        info, registers = ptrace.get_siginfo(tid), ptrace.get_registers(tid)
        ptrace.resume(tid, number)
        if self._crashes:
            self._crashes.signalled(pid, tid, info, registers)

    def _rearm_process(self, tid: int, breakpoints: Breakpoints) -> None:
        """The loader has changed the mappings. The other threads are armed when they stop."""
        if breakpoints.arm(tid):
            for other in self._threads.intersection(procfs.threads(tid)) - {tid}:
                with contextlib.suppress(ProcessLookupError):
                    ptrace.interrupt(other)

    def _let_go(self, tid: int, event: int, number: int) -> None:
        breakpoints = self._breakpoints
        if event == ptrace.EVENT_EXIT:
            self._exiting(tid)
            if self._crashes:
                status = ptrace.event_message(tid)
                self._crashes.exiting(_process_of(tid), tid, status, ptrace.get_registers(tid))
        elif breakpoints and event and _trap_is_pending(tid):
            # It reached a breakpoint just as it was interrupted. Untraced, it would die of it.
            ptrace.resume(tid)
            return
        ours = breakpoints and not event and breakpoints.caused(tid, number)
        self._detach(tid, 0 if event or ours else number)

    def _detach(self, tid: int, deliver: int) -> None:
        if self._breakpoints:
            self._breakpoints.disarm(tid)
        ptrace.detach(tid, deliver)
        self._threads.discard(tid)


def _process_of(tid: int) -> int:
    return int(procfs.status(tid)["Tgid"])


def _is_ours(tid: int) -> bool:
    return int(procfs.status(tid)["TracerPid"]) == os.getpid()


def _trap_is_pending(tid: int) -> bool:
    status = procfs.status(tid)
    deliverable = int(status["SigPnd"], 16) & ~int(status["SigBlk"], 16)
    return bool(deliverable >> signal.SIGTRAP - 1 & 1)
