"""The ptrace loop: takes each stop of each thread, and decides how the thread goes on."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable

from ptcap.capture import ptrace
from ptcap.capture.backend import Job
from ptcap.capture.software import seccomp, signals, stepper, syscalls
from ptcap.capture.software.events import Events
from ptcap.capture.software.files import MappedFiles
from ptcap.capture.software.output import Output
from ptcap.capture.software.seize import OPTIONS, seize_all
from ptcap.capture.software.space import Watchlist
from ptcap.capture.software.syscalls import GRACE, Obstacle
from ptcap.capture.software.tasks import Tasks
from ptcap.capture.software.thread import CODE_SEGMENT_64, TRAP_FLAG, Syscall, Thread
from ptcap.capture.software.translator import recovery
from ptcap.capture.software.translator.engine import Translator
from ptcap.capture.software.translator.templates import TRAP_SIGNAL, At
from ptcap.reader.problems import Problem

_TURN = 0.02  # seconds of work before the supervisor gets a look in
_EXECVE = Syscall(syscalls.EXECVE, (0,) * 6)


class Tracer:
    """Traces the target from `start` until `release`, or until no thread is left."""

    def __init__(self, job: Job, output: Output, watch: Watchlist) -> None:
        self.leaving = False
        self.triggered = False
        self._target, self._problems = job.target, job.origin.problems
        self._translate = job.options.engine != "step"
        self._events = Events()
        self._files = MappedFiles(job.origin, self._found_rseq)
        self._translator = Translator(self._events, output.paths, self.hold)
        self._tasks = Tasks(output, self._files, watch, self._translator)
        self._threads = self._tasks.threads
        self._actions: list[Callable[[], None]] = []  # waiting for every thread to stop
        self._parked: dict[int, Thread] = {}
        self._postponed: set[Thread] = set()
        self._unvetted: set[int] = set()

    def start(self) -> None:
        target = self._target
        if target.mode == "run":
            ptrace.set_options(target.pid, OPTIONS | ptrace.O_EXITKILL)
            self._tasks.adopt(target.pid, [target.pid], [target.pid], exec=True)
            self._finish_exec(self._threads[target.pid])
            return
        tids = seize_all(target.pid)
        recorded = [target.tid] if target.mode == "region" else tids
        self._unvetted = set(tids)
        self._tasks.adopt(target.pid, tids, recorded, exec=False)
        self.wait_for_stop(lambda: None)

    def service(self) -> float:
        """Handle events for a while, and return how long the caller may sleep."""
        deadline = time.monotonic() + _TURN
        while event := self._events.next(GRACE, many=len(self._threads) > 1):
            self._handle(*event)
            if time.monotonic() > deadline:
                break
        self._run_actions()
        for thread in list(self._postponed):
            if not thread.postponed or time.monotonic() > thread.grace_ends:
                self._postponed.remove(thread)
                if thread.postponed and thread.in_cache:
                    thread.nudge()
        return 0 if event or self._postponed else 1

    def hold(self, action: Callable[[], None]) -> None:
        """Stop every thread, then call `action`, then let them go on."""
        if not self._actions:
            for thread in self._threads.values():
                thread.nudge()
        self._actions.append(action)

    def wait_for_stop(self, action: Callable[[], None]) -> None:
        """`hold`, returning once `action` has been called."""
        self.hold(action)
        while self._actions:
            self.service()

    def flush(self) -> None:
        """Send all that the stopped threads have logged to the encoder."""
        for thread in self._threads.values():
            thread.log.interrupt()
            thread.log.flush()

    def release(self) -> None:
        """Let every thread run on natively, and wait until they do."""
        self._leave()
        while self._threads:
            self.service()
        while event := self._events.next(0, many=True):
            self._handle(*event)
        for tid in self._events.unclaimed():
            with contextlib.suppress(ProcessLookupError):
                ptrace.detach(tid)
        self._files.close()

    def _handle(self, tid: int, status: int) -> None:
        thread, event, number = self._threads.get(tid), status >> 16, status >> 8 & 0xFF
        try:
            if not os.WIFSTOPPED(status):
                self._ended(tid, status, reaped=True)
            elif event == ptrace.EVENT_EXEC:
                self._executed(tid)
            elif thread is None:
                self._events.too_early(tid, status)
            elif number == ptrace.SYSCALL_STOP:
                self._syscall_stop(thread)
            elif not event:
                self._signal_stop(thread, number)
            elif event == ptrace.EVENT_STOP:
                self._event_stop(thread, job_control=number in ptrace.STOP_SIGNALS)
            elif event == ptrace.EVENT_EXIT:
                self._exiting(thread)
            else:
                self._cloned(thread, vfork=event == ptrace.EVENT_VFORK)
        except ProcessLookupError:
            pass  # it has been killed, and its end is among the events to come
        if self._actions:
            self._run_actions()

    def _signal_stop(self, thread: Thread, number: int) -> None:
        thread.load()
        if thread.in_cache:
            if number == signal.SIGSTOP and recovery.is_trapping(thread):
                return ptrace.resume(thread.tid, number)
            trapped = number == TRAP_SIGNAL and recovery.has_trapped(thread)
            at = recovery.recover(thread)
            if trapped:
                return self._proceed(thread, in_place=at is At.GATED)
            if at is At.CHECK and signals.is_fault(thread, number):
                return self._proceed(thread, in_place=True)  # it can run, but not be read
        elif thread.step and stepper.sets_aside(thread, number):
            return None
        elif thread.step and not stepper.finish(thread, number):
            return self._proceed(thread)
        if thread.pid == self._target.pid:
            self._target.signalled[number] = thread.tid
        signals.deliver(thread, number)
        if thread.postponed:
            self._postponed.add(thread)
        return None

    def _event_stop(self, thread: Thread, *, job_control: bool) -> None:
        thread.load()
        thread.nudged = False
        if thread.step or (thread.in_cache and recovery.is_trapping(thread)):
            # A signal of ours may be pending, and must not be left for the program to get.
            thread.recheck |= job_control
            return (ptrace.step if thread.step else ptrace.resume)(thread.tid)
        if thread.in_cache:
            recovery.recover(thread)
        if thread.tid in self._unvetted:
            self._vet(thread)
        if job_control and not (self._actions or self.leaving):
            thread.store()
            return ptrace.listen(thread.tid)
        thread.recheck |= job_control
        thread.hide_interruption()
        return self._proceed(thread)

    def _syscall_stop(self, thread: Thread) -> None:
        regs = thread.load()
        if call := thread.syscall:
            thread.syscall, thread.in_vfork = None, False
            syscalls.after(thread, call)
            if thread.nudged:
                thread.nudged, thread.recheck = False, True
        else:
            if thread.recorded:
                thread.log.resume(regs.rip - 2)  # if the kernel has restarted the call
                thread.log.enter_kernel(0)
            thread.restore_mask()
            is_native = thread.process.space.read(regs.rip - 2, 2) != b"\xcd\x80"
            arguments = (regs.rdi, regs.rsi, regs.rdx, regs.r10, regs.r8, regs.r9)
            thread.syscall = Syscall(regs.orig_rax & 0xFFFF if is_native else None, arguments)
            if obstacle := syscalls.before(thread, thread.syscall):
                self._yield_to(thread, obstacle)
        self._proceed(thread)

    def _cloned(self, parent: Thread, *, vfork: bool) -> None:
        tid, flags = ptrace.event_message(parent.tid), syscalls.clone_flags(parent)
        status, whole = self._events.wait_for(tid), self._target.mode != "region"
        if os.WIFSTOPPED(status) and not (whole or flags & syscalls.CLONE_THREAD):
            ptrace.detach(tid)
        elif os.WIFSTOPPED(status):
            self._events.put_back(tid, status)
            self._adopt_child(parent, tid, flags, status, recorded=whole)
        parent.in_vfork = vfork
        ptrace.run_to_syscall(parent.tid)

    def _adopt_child(
        self, parent: Thread, tid: int, flags: int, status: int, *, recorded: bool
    ) -> None:
        try:
            child = self._tasks.cloned(parent, tid, flags, recorded=recorded)
        except PermissionError:
            self._yield_to(parent, Obstacle("has a child that only root may read", final=True))
            return
        if child.process is not parent.process and status >> 16 == ptrace.EVENT_STOP:
            self._events.wait_for(tid)
            with contextlib.suppress(ProcessLookupError):
                child.load()
                self._with_memory(child, lambda: self._translator.inherit(child, parent.process))
                self._proceed(child)

    def _executed(self, pid: int) -> None:
        self._parked.pop(pid, None)
        former = self._threads[ptrace.event_message(pid)]
        try:
            self._finish_exec(self._tasks.executed(former))
        except PermissionError:
            self._yield_to(former, Obstacle("runs a program that only root may read", final=True))
            ptrace.detach(pid)

    def _finish_exec(self, thread: Thread) -> None:
        thread.syscall = _EXECVE
        ptrace.run_to_syscall(thread.tid)

    def _exiting(self, thread: Thread) -> None:
        status = ptrace.event_message(thread.tid)
        thread.load()
        if thread.in_cache:
            recovery.recover(thread)
        elif thread.step:
            stepper.finish(thread, 0)
        self._ended(thread.tid, status, reaped=False)
        ptrace.detach(thread.tid)

    def _ended(self, tid: int, status: int, *, reaped: bool) -> None:
        target = self._target
        self._parked.pop(tid, None)
        if thread := self._threads.get(tid):
            self._tasks.remove(thread, exited=True)
        if target.mode == "run":
            if reaped and tid == target.pid:
                target.reaped(status)
        elif thread and thread.pid == target.pid and not self._tasks.is_running(target.pid):
            target.reaped(status)

    def _proceed(self, thread: Thread, *, in_place: bool = False) -> None:
        """Send on a stopped thread whose registers are the program's own."""
        regs, process = thread.regs, thread.process
        if self._actions:
            self._parked[thread.tid] = thread
        elif self.leaving:
            thread.store()
            thread.restore_mask()
            self._tasks.remove(thread, exited=False)
            ptrace.detach(thread.tid)
        elif thread.recheck and not thread.syscall:
            thread.recheck = False
            thread.store()
            ptrace.interrupt(thread.tid)
            ptrace.resume(thread.tid)
        elif thread.syscall or not thread.recorded or thread.is_interrupted():
            thread.store()
            ptrace.run_to_syscall(thread.tid)
        elif regs.cs != CODE_SEGMENT_64:
            self._yield_to(thread, Obstacle("runs 32-bit code", final=True))
            self._proceed(thread)
        elif regs.rip in process.space.triggers:
            self.triggered = True
            self._leave()
            self._proceed(thread)
        else:
            if thread.postponed and time.monotonic() > thread.grace_ends:
                thread.restore_mask()
            if (
                self._translate
                and process.translating
                and not in_place
                and not regs.eflags & TRAP_FLAG
            ):
                if self._with_memory(thread, lambda: self._translator.make_room(thread)):
                    return self._proceed(thread)
                thread.log.resume(regs.rip)
                if self._translator.enter(thread):
                    return None
            thread.log.resume(regs.rip)
            stepper.start(thread)
        return None

    def _with_memory(self, thread: Thread, action: Callable[[], bool | None]) -> bool | None:
        try:
            return action()
        except ProcessLookupError:
            raise
        except OSError as error:
            self._yield_to(thread, Obstacle(f"cannot be given a code cache ({error.strerror})"))
            return True

    def _run_actions(self) -> None:
        while self._actions and self._all_stopped():
            actions, self._actions = self._actions, []
            for action in actions:
                action()
            parked, self._parked = self._parked, {}
            # A debugger's own call goes last, when its subject is free to be traced.
            for thread in sorted(parked.values(), key=lambda thread: thread.syscall is not None):
                with contextlib.suppress(ProcessLookupError):
                    self._proceed(thread)

    def _all_stopped(self) -> bool:
        """A vfork's parent cannot stop before its child goes on, but runs no code either."""
        threads = self._threads.values()
        return all(thread.tid in self._parked or thread.in_vfork for thread in threads)

    def _leave(self) -> None:
        def unmap_caches() -> None:
            for thread in self._parked.values():
                self._translator.leave(thread)
            for thread in self._parked.values():
                if not thread.syscall and thread.regs.cs == CODE_SEGMENT_64:
                    self._translator.remove(thread.process, thread)

        if not self.leaving:
            self.leaving = True
            self.hold(unmap_caches)

    def _yield_to(self, thread: Thread, obstacle: Obstacle) -> None:
        who = f"{os.fsdecode(thread.name)} (process {thread.pid}) {obstacle.reason}"
        process = thread.process
        if obstacle.final and not self.leaving:
            message = f"{who}: the recording ended there, and the program ran on untraced"
            remedy = "record that part on a machine with Intel PT"
            self._problems.append(Problem("unfinished", message, remedy=remedy))
            self._leave()
        elif self._translate and process.translating and not self.leaving:
            process.translating = False
            message = f"{who}, so it was single-stepped: exact, but far slower"
            self._problems.append(Problem("single-stepped", message))
            self.hold(lambda: self._translator.remove(process))

    def _vet(self, thread: Thread) -> None:
        self._unvetted.remove(thread.tid)
        if self._translate and not seccomp.permits_running(thread.tid):
            thread.sandboxed = True
            self._yield_to(thread, Obstacle("has a seccomp filter that may refuse the translator"))

    def _found_rseq(self, tid: int, name: str) -> None:
        reason = f"has restartable sequences, in {name}, which only run natively"
        self._yield_to(self._threads[tid], Obstacle(reason, final=True))
