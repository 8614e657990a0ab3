"""The ptrace loop: takes each stop of each thread, and makes its state the program's own."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable

from ptcap.capture.backend import Job
from ptcap.capture.host._native import read_tsc
from ptcap.capture.software.code.address_space import Watchlist
from ptcap.capture.software.code.mapped_files import MappedFiles
from ptcap.capture.software.notices import Notices
from ptcap.capture.software.output.files import Output
from ptcap.capture.software.thread import (
    Child,
    InCache,
    InSyscall,
    Stepping,
    Thread,
)
from ptcap.capture.software.tracing import interruptions, seccomp, signals, stepper, syscalls
from ptcap.capture.software.tracing.departures import Departures
from ptcap.capture.software.tracing.dispatch import Dispatcher
from ptcap.capture.software.tracing.new_tasks import NewTasks
from ptcap.capture.software.tracing.stop_all import Hold
from ptcap.capture.software.tracing.stop_queue import StopQueue
from ptcap.capture.software.tracing.syscalls import AS_ROOT, GRACE, ON_HARDWARE, Obstacle
from ptcap.capture.software.tracing.tasks import Tasks
from ptcap.capture.software.tracing.timestamps import PERIOD, Timestamps
from ptcap.capture.software.translator import recovery
from ptcap.capture.software.translator.engine import Translator
from ptcap.capture.software.translator.library import Library
from ptcap.capture.software.translator.recovery import At
from ptcap.capture.target import ptrace

_OPTIONS = (
    ptrace.O_TRACESYSGOOD
    | ptrace.O_TRACEFORK
    | ptrace.O_TRACEVFORK
    | ptrace.O_TRACECLONE
    | ptrace.O_TRACEEXEC
    | ptrace.O_TRACEEXIT
)
_TURN = 0.02  # seconds of work before the supervisor gets a look in
_EXECVE = InSyscall(syscalls.EXECVE, (0,) * 6)


class PtraceLoop:
    """Traces the target from `start` until `release`, or until no thread is left."""

    def __init__(
        self, job: Job, output: Output, watch: Watchlist, library: Library, notices: Notices
    ) -> None:
        self.threads: dict[int, Thread] = {}
        self.hold = Hold(self.threads, lambda thread: self._proceed(thread))
        self._target, self._output, self._notices = job.target, output, notices
        self._crashes = job.crashes
        self._stops = stops = StopQueue()
        self._new_tasks = NewTasks(stops, self.threads, notices)
        follows_forks = job.target.mode != "region"
        self._translator = Translator(
            stops, library, self.hold, output.meanwhile, follows_forks=follows_forks
        )
        files = MappedFiles(job.files, self._found_rseq)
        self._tasks = Tasks(self.threads, output, files, watch, self._translator)
        self._repairs = interruptions.Repairs(output.clock.seconds, notices.disturbed)
        self.departures = Departures(
            self.threads, stops, self.hold, self._tasks, self._translator, self._repairs
        )
        translate = job.options.engine != "step"
        self._dispatcher = Dispatcher(
            self.threads, self.hold, self.departures, self._translator, notices, translate=translate
        )
        self._proceed: Callable[[Thread], None] = self._dispatcher.proceed
        self._timestamps = Timestamps(self.threads, output)
        self._postponed: set[Thread] = set()
        self._unvetted: set[int] = set()
        self._wait = GRACE  # seconds for which the next stop is waited for
        self._last_event = (0, 0)

    @property
    def triggered(self) -> bool:
        return self._dispatcher.triggered

    def start(self) -> None:
        target = self._target
        if target.mode == "run":
            ptrace.set_options(target.pid, _OPTIONS | ptrace.O_EXITKILL)
            self._tasks.adopt(target.pid, [target.pid], [target.pid], exec=True)
            self._finish_exec(self.threads[target.pid])
            return
        from ptcap.capture.target.seize import seize_all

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
        while event := self._next_stop():
            self._last_event = event
            self._handle(*event)
            if time.monotonic() > deadline:
                break
        self.hold.act_if_stopped()
        for thread in list(self._postponed):
            if not thread.signals.postponed or time.monotonic() > thread.signals.grace_ends:
                self._postponed.remove(thread)
                if thread.signals.postponed and isinstance(thread.state, InCache):
                    thread.nudge()
        self._output.hand_over()
        if self._output.holds_much_code:
            self._output.forget_code(self._tasks.births())
        if self._target.pid in self.departures.pids and self._target.mode != "run":
            self._target.poll()
        patience = min(self._repairs.expire(), self._timestamps.take())
        self._wait = min(patience, PERIOD)
        return 0 if event or self._postponed else patience - self._wait

    def _next_stop(self) -> tuple[int, int] | None:
        seconds = GRACE if self._postponed else self._wait
        return self._stops.next(seconds, many=len(self.threads) > 1)

    def flush(self) -> None:
        """Send all that the stopped threads have logged to the encoder."""
        for thread in self.threads.values():
            thread.log.interrupt()
            thread.log.flush()

    def release(self, *, after_failure: bool) -> None:
        """Let every thread run on natively, and wait until they do, also after a failure of ours.

        If that fails too, they are killed: a thread cannot run translated code with no tracer.
        """
        try:
            self.departures.of_everyone()
            if after_failure:
                self._pick_up_after_failure()
            while self.threads:
                self.service()
            while event := self._stops.next(0, many=True):
                self._handle(*event)
        except BaseException:
            for thread in self.threads.values():
                with contextlib.suppress(OSError):
                    os.kill(thread.pid, signal.SIGKILL)
            raise

    def _pick_up_after_failure(self) -> None:
        """Whoever was being dealt with is still stopped, and will tell us nothing more.

        What needs memory or files is done while a thread is settled. Any other may be half way
        between two states, and must not run on like that.
        """
        settled, (tid, status) = self._dispatcher.settled, self._last_event
        if tid == self._target.pid and not os.WIFSTOPPED(status):
            self._target.reaped(status)
        for thread in list(self.threads.values()):
            with contextlib.suppress(ProcessLookupError):
                if thread.tid in self.hold.parked or not self._stops.is_forgotten(thread.tid):
                    continue
                if thread is settled:
                    self._proceed(thread)
                else:
                    os.kill(thread.pid, signal.SIGKILL)

    def _handle(self, tid: int, status: int) -> None:
        thread, event, number = self.threads.get(tid), status >> 16, status >> 8 & 0xFF
        try:
            if not os.WIFSTOPPED(status):
                self._ended(tid, status, reaped=True)
            elif event == ptrace.EVENT_EXEC:
                self._executed(tid)
            elif thread is None:
                self._new_tasks.unknown(tid, status)
            elif event != ptrace.EVENT_EXIT and self._crashes.is_outdated(tid):
                pass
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
        if self._new_tasks.early:
            self._new_tasks.release_orphans()
        if self.hold.actions:
            self.hold.act_if_stopped()
        self._dispatcher.settled = None

    def _signal_stop(self, thread: Thread, number: int) -> None:
        thread.load()
        if isinstance(state := thread.state, InCache):
            if number == signal.SIGSTOP and recovery.is_trapping(thread):
                return ptrace.resume(thread.tid, number)
            trapped = number == recovery.TRAP_SIGNAL and recovery.has_trapped(thread)
            at = recovery.recover(thread, state)
            if trapped:
                if at is At.WOKEN:
                    self._repairs.woken(thread, signalled=self._was_signalled_during_call(thread))
                return self._proceed(thread)
            if at in (At.CHECK, At.READING, At.CALLED) and signals.is_fault(thread, number):
                thread.step_at = thread.regs.rip  # the fault is ours: that memory cannot be read
                return self._proceed(thread)
        elif isinstance(state, Stepping):
            if stepper.sets_aside(thread, number):
                return None
            if not stepper.finish(thread, state, number):
                return self._proceed(thread)
        interruptions.settle(thread)
        thread.process.signalled_at = read_tsc()
        if thread.pid == self._target.pid:
            self._target.signalled[number] = thread.tid
        info = signals.deliver(thread, number)
        self._crashes.signalled(thread.pid, thread.tid, info, thread.regs)
        if thread.signals.postponed:
            self._postponed.add(thread)
        return None

    def _was_signalled_during_call(self, thread: Thread) -> bool:
        """Whether another thread of its process has taken a signal, seen to by now or not."""
        process, ours = thread.process, (recovery.TRAP_SIGNAL, ptrace.SYSCALL_STOP)
        return process.signalled_at > thread.called_at or any(
            self.threads.get(tid) in process.threads
            and 0 < status >> 8 < 0x100
            and status >> 8 not in ours
            for tid, status in self._stops.waiting()
        )

    def _event_stop(self, thread: Thread, *, job_control: bool) -> None:
        thread.load()
        thread.nudged, state = False, thread.state
        is_stepping = isinstance(state, Stepping)
        if is_stepping or (isinstance(state, InCache) and recovery.is_trapping(thread)):
            # A signal of ours may be pending, and must not be left for the program to get.
            thread.recheck |= job_control
            return (ptrace.step if is_stepping else ptrace.resume)(thread.tid)
        if isinstance(state, InCache):
            recovery.recover(thread, state)
        interruptions.settle(thread)
        if thread.tid in self._unvetted:
            self._vet(thread)
        if job_control:
            self._repairs.stopped(thread)
            if not (self.hold.concerns(thread) or self.departures.includes(thread)):
                thread.store()
                return ptrace.listen(thread.tid)
        thread.recheck |= job_control
        self._repairs.repair(thread)
        return self._proceed(thread)

    def _syscall_stop(self, thread: Thread) -> None:
        thread.load()
        if isinstance(call := thread.state, InSyscall):
            thread.state, was_nudged, thread.nudged = None, thread.nudged, False
            self._repairs.returned(thread, suspect=was_nudged)
            self._dispatcher.settled = thread
            syscalls.after(thread, call)
        else:
            self._entered_syscall(thread)
        self._proceed(thread)

    def _entered_syscall(self, thread: Thread) -> None:
        regs, cache = thread.regs, thread.process.cache
        is_native = thread.process.space.read(regs.rip - 2, 2) != b"\xcd\x80"
        number = regs.orig_rax & 0xFFFF if is_native else None
        arguments = (regs.rdi, regs.rsi, regs.rdx, regs.r10, regs.r8, regs.r9)
        child = Child.EXPECTED if number in syscalls.CLONES else Child.NONE
        thread.state = call = InSyscall(number, arguments, child, cache.changes if cache else -1)
        if not thread.repair:
            thread.called_at = read_tsc()
        if thread.recorded:
            thread.log.resume(regs.rip - 2, regs.rsp)  # if the kernel has restarted the call
            thread.log.enter_kernel()
        thread.signals.restore_mask()
        self._dispatcher.settled = thread
        if obstacle := syscalls.before(thread, call):
            self._dispatcher.yield_to(thread, obstacle)

    def _cloned(self, parent: Thread, *, vfork: bool) -> None:
        tid, flags = ptrace.task_of_event(parent.tid), syscalls.clone_flags(parent)
        call = parent.state
        assert isinstance(call, InSyscall)
        parent.state = call._replace(child=Child.AWAITED if vfork else Child.NONE)
        try:
            with contextlib.suppress(ProcessLookupError):
                if os.WIFSTOPPED(status := self._new_tasks.first_status(tid)):
                    self._adopt_child(parent, call, tid, flags, status)
        finally:
            ptrace.run_to_syscall(parent.tid)

    def _adopt_child(
        self, parent: Thread, call: InSyscall, tid: int, flags: int, status: int
    ) -> None:
        recorded = self._target.mode != "region"
        if not (recorded or flags & syscalls.CLONE_THREAD):
            return ptrace.detach(tid)
        self.departures.pids.discard(tid)  # the number of one that has gone
        try:
            child = self._tasks.cloned(parent, tid, flags, recorded=recorded)
        except PermissionError:
            self._notices.let_go(parent, Obstacle("may be read only by root", AS_ROOT), tid)
            self.departures.pids.add(tid)
            return ptrace.detach(tid)
        if child.process is parent.process or status >> 16 != ptrace.EVENT_STOP:
            return self._stops.put_back(tid, status)
        child.load()
        inherit = self._translator.inherit
        self._dispatcher.with_memory(
            child, lambda: inherit(child, parent.process, call.cache_changes)
        )
        return self._proceed(child)

    def _executed(self, pid: int) -> None:
        self.hold.parked.pop(pid, None)
        former = self.threads[ptrace.task_of_event(pid)]
        try:
            self._finish_exec(self._tasks.executed(former))
        except PermissionError:
            self._notices.let_go(
                former, Obstacle("runs a program that only root may read", AS_ROOT)
            )
            self.departures.pids.add(pid)
            ptrace.detach(pid)

    def _finish_exec(self, thread: Thread) -> None:
        thread.state = _EXECVE
        ptrace.run_to_syscall(thread.tid)

    def _exiting(self, thread: Thread) -> None:
        status = ptrace.event_message(thread.tid)
        thread.load()
        if isinstance(thread.state, InCache):
            recovery.recover(thread, thread.state)
        elif isinstance(thread.state, Stepping):
            stepper.finish(thread, thread.state, 0)
        ours = thread.process.cache.spans if thread.process.cache else ()
        self._crashes.exiting(thread.pid, thread.tid, status, thread.regs, ours)
        self._ended(thread.tid, status, reaped=False)
        ptrace.detach(thread.tid)

    def _ended(self, tid: int, status: int, *, reaped: bool) -> None:
        target = self._target
        self.hold.parked.pop(tid, None)
        if thread := self.threads.get(tid):
            self._tasks.remove(thread, exited=True)
            if not self._tasks.is_running(thread.pid):
                self._output.reaped(thread.pid, status)
        else:
            self._new_tasks.unknown(tid, status)
        if target.mode == "run":
            if reaped and tid == target.pid:
                target.reaped(status)
        elif thread and thread.pid == target.pid and not self._tasks.is_running(target.pid):
            target.reaped(status)

    def _vet(self, thread: Thread) -> None:
        self._unvetted.remove(thread.tid)
        if obstacle := syscalls.confine(thread, seccomp.allowance_of_running(thread.tid)):
            self._dispatcher.yield_to(thread, obstacle)

    def _found_rseq(self, tid: int, name: str) -> None:
        reason = f"has restartable sequences, in {name}, which only run natively"
        self._dispatcher.yield_to(self.threads[tid], Obstacle(reason, ON_HARDWARE))
