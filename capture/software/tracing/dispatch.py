"""Decides how a stopped thread goes on: held, let go, through the kernel, or in an engine."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

from ptcap.capture.software.notices import Notices
from ptcap.capture.software.thread import ALIGNMENT_CHECK_FLAG, TRAP_FLAG, Thread
from ptcap.capture.software.tracing import interruptions, stepper
from ptcap.capture.software.tracing.departures import Departures
from ptcap.capture.software.tracing.stop_all import Hold
from ptcap.capture.software.tracing.syscalls import ON_HARDWARE, Obstacle
from ptcap.capture.software.translator.engine import Translator, is_gated
from ptcap.capture.target import ptrace
from ptcap.capture.target.ptrace import CODE_SEGMENT_64, NO_SYSCALL

_STEPPING_FLAGS = TRAP_FLAG | ALIGNMENT_CHECK_FLAG  # they would act on the translator's code too


class Dispatcher:
    def __init__(
        self,
        threads: Mapping[int, Thread],
        hold: Hold,
        departures: Departures,
        translator: Translator,
        notices: Notices,
        *,
        translate: bool,
    ) -> None:
        self.triggered = False
        self.settled: Thread | None = None  # whose state is sound, whatever fails meanwhile
        self._threads, self._hold, self._departures = threads, hold, departures
        self._translator, self._notices, self._translate = translator, notices, translate

    def proceed(self, thread: Thread) -> None:
        """Send on a stopped thread whose registers are the program's own."""
        regs = thread.regs
        if self._hold.actions and self._hold.concerns(thread):
            self._hold.parked[thread.tid] = thread
        elif self._departures.includes(thread):
            self._departures.detach(thread)
        elif thread.recheck and not thread.state:
            thread.recheck = False
            thread.store()
            ptrace.interrupt(thread.tid)
            ptrace.resume(thread.tid)
        elif thread.state or interruptions.is_pending(regs):
            thread.store()
            ptrace.run_to_syscall(thread.tid)
        elif thread.repair or not thread.recorded:
            self._return_from_call(thread)
        elif regs.cs != CODE_SEGMENT_64:
            self.yield_to(thread, Obstacle("runs 32-bit code", ON_HARDWARE))
            self.proceed(thread)
        elif regs.rip in thread.process.space.triggers:
            self.triggered = True
            self._departures.of_everyone()
            self.proceed(thread)
        else:
            self._run(thread)

    def _return_from_call(self, thread: Thread) -> None:
        """Any repair is over, and no later stop may take it up again."""
        if thread.repair:
            thread.repair, thread.regs.orig_rax, thread.changed = None, NO_SYSCALL, True
        if thread.recorded:
            self.proceed(thread)
        else:
            thread.store()
            ptrace.run_to_syscall(thread.tid)

    def _run(self, thread: Thread) -> None:
        """Give the thread to one of the engines."""
        regs, self.settled = thread.regs, thread
        if thread.signals.postponed and time.monotonic() > thread.signals.grace_ends:
            thread.signals.restore_mask()
        in_place = regs.rip == thread.step_at or regs.eflags & _STEPPING_FLAGS
        translate = self._translate and thread.process.translating and not in_place
        if translate and self.with_memory(thread, lambda: self._translator.make_room(thread)):
            self.proceed(thread)
            return
        thread.step_at = None
        thread.log.resume(regs.rip, regs.rsp)
        if in_place and is_gated(thread):
            self._log_values(thread)
            thread.store()
            ptrace.run_to_syscall(thread.tid)
        elif not (translate and self._translator.enter(thread)):
            self._log_values(thread)
            self.settled = None
            stepper.start(thread)

    def _log_values(self, thread: Thread) -> None:
        if thread.process.space.hooks.entries:
            from ptcap.capture.software.tracing.values import log_values

            log_values(thread)

    def with_memory(self, thread: Thread, action: Callable[[], bool | None]) -> bool | None:
        try:
            return action()
        except ProcessLookupError:
            raise
        except OSError as error:
            self.yield_to(thread, Obstacle(f"cannot be given a code cache ({error.strerror})"))
            return True

    def yield_to(self, cause: Thread, obstacle: Obstacle) -> None:
        thread = self._threads.get(obstacle.tid or cause.tid)
        if not thread or self._departures.includes(thread):
            return
        process = thread.process
        if obstacle.remedy:
            self._notices.let_go(thread, obstacle)
            self._departures.of_process(thread.pid, cause)
        elif self._translate and process.translating:
            process.translating = False
            self._notices.single_stepped(thread, obstacle)
            self._hold(lambda: self._translator.remove(process), process.space.pids)
