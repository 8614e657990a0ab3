"""Lets traced processes go, one or all, to run on natively with nothing of ours left in them."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from functools import partial

from ptcap.capture.software.thread import InSyscall, Thread
from ptcap.capture.software.tracing.inject import take_back_entry
from ptcap.capture.software.tracing.interruptions import Repairs
from ptcap.capture.software.tracing.stop_all import Hold
from ptcap.capture.software.tracing.stop_queue import StopQueue
from ptcap.capture.software.tracing.tasks import Tasks
from ptcap.capture.software.translator.engine import Translator
from ptcap.capture.target import ptrace
from ptcap.capture.target.ptrace import CODE_SEGMENT_64


class Departures:
    def __init__(
        self,
        threads: Mapping[int, Thread],
        stops: StopQueue,
        hold: Hold,
        tasks: Tasks,
        translator: Translator,
        repairs: Repairs,
    ) -> None:
        self.everyone = False
        self.pids: set[int] = set()  # of those that have gone alone, or are going
        self._threads, self._stops, self._hold = threads, stops, hold
        self._tasks, self._translator, self._repairs = tasks, translator, repairs

    def includes(self, thread: Thread) -> bool:
        return self.everyone or thread.pid in self.pids

    def of_everyone(self) -> None:
        if not self.everyone:
            self.everyone = True
            self._hold(partial(self._take_caches_away, None))

    def of_process(self, pid: int, cause: Thread) -> None:
        """The thread that is the `cause` goes on last: a debugger finds its subject free."""
        self.pids.add(pid)
        self._hold(partial(self._take_caches_away, cause), {pid, cause.pid})

    def detach(self, thread: Thread) -> None:
        """The thread is stopped, and its registers are the program's own."""
        if thread.state is None:
            self._repairs.leaving(thread)
        thread.store()
        thread.signals.restore_mask()
        self._tasks.remove(thread, exited=False)
        ptrace.detach(thread.tid)

    def _take_caches_away(self, cause: Thread | None) -> None:
        parked = self._hold.parked
        if cause and cause.tid in parked:
            parked[cause.tid] = parked.pop(cause.tid)
        going = list(filter(self.includes, parked.values()))
        for thread in going:
            self._translator.leave(thread)
        for thread in going:
            with contextlib.suppress(ProcessLookupError):
                call = thread.state
                if isinstance(call, InSyscall) and call.number is not None and not thread.sandboxed:
                    take_back_entry(thread, self._stops)
                is_alone = self.everyone or thread.process.space.pids <= self.pids  # not a vfork
                if thread.state is None and thread.regs.cs == CODE_SEGMENT_64 and is_alone:
                    self._repairs.leaving(thread)
                    self._translator.remove(thread.process, thread)
