"""The ptrace loop: takes each stop of each thread, and decides how the thread goes on."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable

from ptcap.capture.backend import Job
from ptcap.capture.software import stepper
from ptcap.capture.software.code.address_space import Watchlist
from ptcap.capture.software.code.mapped_files import MappedFiles
from ptcap.capture.software.output.files import Output
from ptcap.capture.software.thread import (
    ALIGNMENT_CHECK_FLAG,
    CODE_SEGMENT_64,
    TRAP_FLAG,
    Syscall,
    Thread,
)
from ptcap.capture.software.tracing import interruptions, seccomp, signals, syscalls
from ptcap.capture.software.tracing.inject import take_back_entry
from ptcap.capture.software.tracing.new_tasks import Births
from ptcap.capture.software.tracing.stop_all import Hold
from ptcap.capture.software.tracing.stop_queue import Events
from ptcap.capture.software.tracing.syscalls import GRACE, Obstacle
from ptcap.capture.software.tracing.tasks import Tasks
from ptcap.capture.software.translator import recovery
from ptcap.capture.software.translator.engine import Translator
from ptcap.capture.software.translator.templates import TRAP_SIGNAL, At
from ptcap.capture.target import ptrace
from ptcap.capture.target.seize import seize_all
from ptcap.reader.problems import Problem

_OPTIONS = (
    ptrace.O_TRACESYSGOOD
    | ptrace.O_TRACEFORK
    | ptrace.O_TRACEVFORK
    | ptrace.O_TRACECLONE
    | ptrace.O_TRACEEXEC
    | ptrace.O_TRACEEXIT
)
_TURN = 0.02  # seconds of work before the supervisor gets a look in
_EXECVE = Syscall(syscalls.EXECVE, (0,) * 6)
_STEPPING_FLAGS = TRAP_FLAG | ALIGNMENT_CHECK_FLAG  # they would act on the translator's code too


class Tracer:
    """Traces the target from `start` until `release`, or until no thread is left."""

    def __init__(self, job: Job, output: Output, watch: Watchlist, problems: list[Problem]) -> None:
        self.leaving = False
        self.triggered = False
        self._target, self._problems = job.target, problems
        self._translate = job.options.engine != "step"
        self._events = Events()
        self._files = MappedFiles(job.files, self._found_rseq)
        self._threads: dict[int, Thread] = {}
        self.hold = Hold(self._threads, self._proceed)
        self._births = Births(self._events, self._threads, self._problems)
        self._translator = Translator(self._events, output.paths, self.hold)
        self._tasks = Tasks(self._threads, output, self._files, watch, self._translator)
        self._postponed: set[Thread] = set()
        self._unvetted: set[int] = set()

    def start(self) -> None:
        target = self._target
        if target.mode == "run":
            ptrace.set_options(target.pid, _OPTIONS | ptrace.O_EXITKILL)
            self._tasks.adopt(target.pid, [target.pid], [target.pid], exec=True)
            self._finish_exec(self._threads[target.pid])
            return
        tids = seize_all(target.pid, _OPTIONS)
        recorded = [target.tid] if target.mode == "region" else tids
        self._unvetted = set(tids)
        self._tasks.adopt(target.pid, tids, recorded, exec=False)
        self.hold(lambda: None)
        while self.hold.actions:
            self.service()

    def service(self) -> float:
        """Handle events for a while, and return how long the caller may sleep."""
        deadline = time.monotonic() + _TURN
        while event := self._events.next(GRACE, many=len(self._threads) > 1):
            self._handle(*event)
            if time.monotonic() > deadline:
                break
        self.hold.act_if_all_stopped()
        for thread in list(self._postponed):
            if not thread.postponed or time.monotonic() > thread.grace_ends:
                self._postponed.remove(thread)
                if thread.postponed and thread.in_cache:
                    thread.nudge()
        return 0 if event or self._postponed else 1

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

    def _handle(self, tid: int, status: int) -> None:
        thread, event, number = self._threads.get(tid), status >> 16, status >> 8 & 0xFF
        try:
            if not os.WIFSTOPPED(status):
                self._ended(tid, status, reaped=True)
            elif event == ptrace.EVENT_EXEC:
                self._executed(tid)
            elif thread is None:
                self._births.unknown(tid, status)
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
        if self._births.early:
            self._births.release_orphans()
        if self.hold.actions:
            self.hold.act_if_all_stopped()

    def _signal_stop(self, thread: Thread, number: int) -> None:
        thread.load()
        if thread.in_cache:
            if number == signal.SIGSTOP and recovery.is_trapping(thread):
                return ptrace.resume(thread.tid, number)
            trapped = number == TRAP_SIGNAL and recovery.has_trapped(thread)
            at = recovery.recover(thread)
            if trapped:
                return self._proceed(thread)
            if at is At.CHECK and signals.is_fault(thread, number):
                thread.step_at = thread.regs.rip  # it can run, but not be read
                return self._proceed(thread)
        elif thread.step and stepper.sets_aside(thread, number):
            return None
        elif thread.step and not stepper.finish(thread, number):
            return self._proceed(thread)
        interruptions.settle(thread)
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
        interruptions.settle(thread)
        if thread.tid in self._unvetted:
            self._vet(thread)
        if job_control and not (self.hold.actions or self.leaving):
            thread.store()
            return ptrace.listen(thread.tid)
        thread.recheck |= job_control
        interruptions.repair(thread)
        return self._proceed(thread)

    def _syscall_stop(self, thread: Thread) -> None:
        regs = thread.load()
        if call := thread.syscall:
            thread.syscall, thread.cloning, thread.in_vfork = None, False, False
            interruptions.settle(thread, returned=True)
            syscalls.after(thread, call)
            if thread.nudged or (
                regs.rax == interruptions.EINTR and call.number in interruptions.WAITS
            ):
                thread.nudged, thread.recheck = False, True
                interruptions.repair(thread)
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
        tid, flags = ptrace.task_of_event(parent.tid), syscalls.clone_flags(parent)
        parent.cloning, parent.in_vfork = False, vfork
        with contextlib.suppress(ProcessLookupError):
            if os.WIFSTOPPED(status := self._births.first_status(tid)):
                self._adopt_child(parent, tid, flags, status)
        ptrace.run_to_syscall(parent.tid)

    def _adopt_child(self, parent: Thread, tid: int, flags: int, status: int) -> None:
        recorded = self._target.mode != "region"
        if not (recorded or flags & syscalls.CLONE_THREAD):
            return ptrace.detach(tid)
        try:
            child = self._tasks.cloned(parent, tid, flags, recorded=recorded)
        except PermissionError:
            self._yield_to(parent, Obstacle("has a child that only root may read", final=True))
            return ptrace.detach(tid)
        if child.process is parent.process or status >> 16 != ptrace.EVENT_STOP:
            return self._events.put_back(tid, status)
        child.load()
        self._with_memory(child, lambda: self._translator.inherit(child, parent.process))
        return self._proceed(child)

    def _executed(self, pid: int) -> None:
        self.hold.parked.pop(pid, None)
        former = self._threads[ptrace.task_of_event(pid)]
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
        self.hold.parked.pop(tid, None)
        if thread := self._threads.get(tid):
            self._tasks.remove(thread, exited=True)
        else:
            self._births.unknown(tid, status)
        if target.mode == "run":
            if reaped and tid == target.pid:
                target.reaped(status)
        elif thread and thread.pid == target.pid and not self._tasks.is_running(target.pid):
            target.reaped(status)

    def _proceed(self, thread: Thread) -> None:
        """Send on a stopped thread whose registers are the program's own."""
        regs, process = thread.regs, thread.process
        if self.hold.actions:
            self.hold.parked[thread.tid] = thread
        elif self.leaving:
            if not thread.syscall:
                interruptions.settle(thread)
            thread.store()
            thread.restore_mask()
            self._tasks.remove(thread, exited=False)
            ptrace.detach(thread.tid)
        elif thread.recheck and not thread.syscall:
            thread.recheck = False
            thread.store()
            ptrace.interrupt(thread.tid)
            ptrace.resume(thread.tid)
        elif thread.syscall or not thread.recorded or interruptions.is_pending(regs):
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
            self._run(thread)

    def _run(self, thread: Thread) -> None:
        """Give the thread to one of the engines."""
        regs = thread.regs
        if thread.postponed and time.monotonic() > thread.grace_ends:
            thread.restore_mask()
        in_place = regs.rip == thread.step_at or regs.eflags & _STEPPING_FLAGS
        translate = self._translate and thread.process.translating and not in_place
        if translate and self._with_memory(thread, lambda: self._translator.make_room(thread)):
            self._proceed(thread)
            return
        thread.step_at = None
        thread.log.resume(regs.rip)
        if not (translate and self._translator.enter(thread)):
            stepper.start(thread)

    def _with_memory(self, thread: Thread, action: Callable[[], bool | None]) -> bool | None:
        try:
            return action()
        except ProcessLookupError:
            raise
        except OSError as error:
            self._yield_to(thread, Obstacle(f"cannot be given a code cache ({error.strerror})"))
            return True

    def _leave(self, last: Thread | None = None) -> None:
        """`last` goes on after the others: a debugger finds its subject free to be traced."""

        def unmap_caches() -> None:
            parked = self.hold.parked
            if last and last.tid in parked:
                parked[last.tid] = parked.pop(last.tid)
            for thread in parked.values():
                self._translator.leave(thread)
            for thread in parked.values():
                with contextlib.suppress(ProcessLookupError):
                    if (
                        thread.syscall
                        and thread.syscall.number is not None
                        and not thread.sandboxed
                    ):
                        take_back_entry(thread, self._events)
                    if not thread.syscall and thread.regs.cs == CODE_SEGMENT_64:
                        interruptions.settle(thread)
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
            self._leave(thread)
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
