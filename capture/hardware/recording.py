"""A hardware recording under way: its writer, and all that watches the target beside it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from typing import TYPE_CHECKING

from ptcap.capture.backend import Findings, Job
from ptcap.capture.hardware import shortfalls
from ptcap.capture.hardware.plan import Plan
from ptcap.capture.hardware.rings import MapError
from ptcap.capture.hardware.trace_writer import TraceWriter
from ptcap.capture.hardware.watch.event_copies import EventCopies, SwapGuard
from ptcap.capture.hardware.watch.generated_code import GeneratedCode, needs_copying
from ptcap.capture.hardware.watch.leak_checks import checks_for_leaks
from ptcap.capture.hardware.watch.process_facts import ProcessFacts
from ptcap.capture.hardware.watch.process_watcher import (
    Ended,
    Execed,
    Mapped,
    News,
    ProcessWatcher,
    Started,
)
from ptcap.capture.hardware.watch.ptrace_stops import PtraceStops
from ptcap.capture.host import locked_memory, machine
from ptcap.capture.host.backend_choice import with_way_out
from ptcap.capture.host.diagnosis import explain_ptrace_denial
from ptcap.capture.target import procfs

if TYPE_CHECKING:
    from ptcap.capture.hardware.watch.value_samples import ValueSamples

_LONGEST_WAIT = 0.1  # seconds: nothing wakes us when a process that we attached to exits
_EXEC_WAIT = 0.001  # nor when an exec is over


class HardwareRecording:
    def __init__(
        self, job: Job, plan: Plan, open_writer: Callable[[Job, Plan], TraceWriter]
    ) -> None:
        """Start recording, and let the target go."""
        self._job, self._plan = job, plan
        self._facts = shortfalls.Facts()
        self._considered: set[int] = set()  # for a stop at their exit
        self._processes: set[int] = set()
        self._process_facts = ProcessFacts()
        self._finished = False
        target = job.target
        self._is_inherited = target.mode != "region" and not plan.options.per_thread
        if (
            (plan.trigger or plan.options.watch_crashes)
            and target.mode == "run"
            and not target.seized
        ):
            raise explain_ptrace_denial(None)
        with contextlib.ExitStack() as undo:
            self._watcher = self._open_watcher()
            undo.callback(self._watcher.close)
            self._guard, self._copies = self._watch_copies()
            undo.callback(self._guard.close)
            self._writer = open_writer(job, plan)
            undo.callback(self._writer.finish)
            with contextlib.suppress(OSError):
                self._facts.threads = len(target.threads())
            self._generated = GeneratedCode(job.directory, self._writer.service)
            self._stops = PtraceStops(
                target, exiting=self._exiting, reaped=self._writer.reaped, crashes=job.crashes
            )
            undo.callback(self._stops.release)
            self._values = self._sample_values()
            if self._values:
                undo.callback(self._values.finish)
            self._let_target_go()
            undo.pop_all()

    @property
    def size(self) -> int:
        return self._writer.size + (self._values.size if self._values else 0)

    @property
    def descriptors(self) -> Sequence[int]:
        values = self._values.descriptors if self._values else []
        return [*self._writer.descriptors, *self._watcher.descriptors, *values]

    @property
    def done(self) -> bool:
        all_escaped = bool(self._facts.escaped) and not self._watcher.descriptors
        return self._finished or self._writer.failure is not None or all_escaped

    @property
    def processes(self) -> Collection[int]:
        if not self._finished:
            self._take_news()
        return self._processes

    def service(self) -> float:
        if self._stops.service():  # first, as other threads are overwriting the ring meanwhile
            self._facts.triggered = True
            self._stop()
            return 0
        self._writer.service()
        if self._values:
            self._values.service()
        self._take_news()
        longest = _EXEC_WAIT if self._process_facts.is_waiting else _LONGEST_WAIT
        return min(longest, self._generated.service())

    def snapshot(self) -> None:
        self._writer.snapshot()

    def pause(self) -> None:
        self._stops.live = False
        if self._values:
            self._values.switch(on=False)
        self._writer.pause()
        self._writer.service()

    def resume(self) -> None:
        self._writer.resume()
        if self._values:
            self._values.switch(on=True)
        self._stops.live = True

    def finish(self) -> Findings:
        self._stop()
        job, plan, writer, kernel = self._job, self._plan, self._writer, Findings()
        if plan.options.kernel:
            from ptcap.capture.hardware.watch.kernel_code import Kernel

            kernel = Kernel().save(job.directory)
        lacks = shortfalls.problems(job, plan, self._facts, writer.failure)
        lacks = chain(lacks, self._values.problems if self._values else ())
        lacks = chain(lacks, self._stops.problems)
        for note in self._process_facts.notes:
            job.crashes.ended(note.pid, note.returncode)
        return kernel._replace(
            problems=[*writer.problems, *self._generated.problems, *kernel.problems, *lacks],
            process_notes=self._process_facts.notes,
            saved_code=self._generated.saved_code,
            no_trace=shortfalls.explain_no_trace(job, plan, writer.failure),
        )

    def _stop(self) -> None:
        if self._finished:
            return
        self._finished = True
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._watcher.close)
            cleanup.callback(self._process_facts.close)
            cleanup.callback(self._guard.close)
            cleanup.callback(self._stops.release)
            try:
                self._stops.hold()
                if self._values:
                    self._values.finish()
            finally:
                self._writer.finish()
            self._take_news()
            self._judge_copies()
            self._facts.has_clock = self._watcher.has_clock
            self._generated.finish()

    def _sample_values(self) -> ValueSamples | None:
        if not self._plan.values:
            return None
        from ptcap.capture.hardware.watch.value_samples import ValueSamples

        return ValueSamples(self._job, self._plan.values)

    def _open_watcher(self) -> ProcessWatcher:
        target, cpus = self._job.target, machine.online_cpus()
        try:
            with locked_memory.whole_budget():
                return ProcessWatcher(target.threads(), cpus, inherit=target.mode != "region")
        except MapError:
            raise with_way_out(
                locked_memory.explain_refusal(ProcessWatcher.locked_memory(len(cpus)))
            ) from None
        except OSError as error:
            raise shortfalls.explain_refusal(error, self._job) from None

    def _watch_copies(self) -> tuple[SwapGuard, EventCopies | None]:
        target, plan = self._job.target, self._plan
        if not plan.filters and not plan.has_rare_times:
            return SwapGuard(()), None
        try:
            threads = target.threads()
            copies = EventCopies(plan.filters, target.pid, threads, self._areas())
            return SwapGuard(threads if self._is_inherited else ()), copies
        except OSError as error:
            raise shortfalls.explain_refusal(error, self._job) from None

    def _areas(self) -> list[procfs.Area]:
        try:
            return procfs.executable_areas(self._job.target.tid)
        except OSError:
            return []

    def _follow_copies(self, copies: EventCopies, batch: list[News]) -> None:
        for news in batch:
            if self._is_inherited or not isinstance(news, Started):
                copies.follow(news)
        for news in batch:
            if isinstance(news, Ended) and not procfs.is_alive(news.pid):
                copies.forget(news.pid)
        if (pid := copies.stale_pid) and not self._finished:
            copies.stale_pid = None
            if self._writer.set_filter_again(pid):
                copies.refreshed()
            else:
                self._facts.stayed_unfiltered = True

    def _judge_copies(self) -> None:
        if not (copies := self._copies):
            return
        if self._job.target.mode == "region":  # there is no news of what other threads map
            for area in self._areas():
                copies.follow(Mapped(0, self._job.target.pid, 0, area))
        facts = self._facts
        facts.unfiltered, facts.lost_news = copies.unfiltered, copies.is_unsure
        facts.stayed_unfiltered |= copies.stale_pid is not None
        facts.swapped = copies.may_swap and not self._guard.covers_all
        facts.traded = copies.may_trade and not self._guard.covers_all

    def _let_target_go(self) -> None:
        target = self._job.target
        if target.mode != "run":
            with contextlib.suppress(OSError):
                for area in procfs.executable_areas(target.pid):
                    self._generated.notice(target.pid, area)
            self._generated.service()  # before anyone is told that it is safe to exit
        if self._plan.trigger:
            from ptcap.capture.hardware.watch.breakpoints import Breakpoints

            self._stops.follow(Breakpoints(self._plan.trigger))
        elif self._plan.options.watch_crashes:
            self._stops.follow(None)
        else:
            target.release()

    def _exiting(self, tid: int) -> None:
        if not self._finished:
            self._take_news()
            self._generated.copy(tid)

    def _take_news(self) -> None:
        batch = self._watcher.news()
        self._process_facts.follow(batch)
        if self._copies:
            self._follow_copies(self._copies, batch)
        for news in batch:
            match news:
                case Mapped(_, pid, _, area):
                    self._processes.add(pid)  # in case the news of its start was lost
                    self._mapped(pid, area)
                case Started(_, pid):
                    self._facts.started += 1
                    if self._job.target.mode != "region":
                        self._processes.add(pid)
                case Ended(_, pid, tid) if procfs.is_running(tid):
                    self._facts.escaped.add(pid)
                case Ended(_, pid) if not procfs.is_alive(pid):
                    self._processes.discard(pid)
                case Execed(_, pid):
                    self._facts.escaped.discard(pid)  # a thread that execs takes the first one's id
                    self._generated.forget(pid)
                    self._considered.discard(pid)

    def _mapped(self, pid: int, area: procfs.Area) -> None:
        self._generated.notice(pid, area)
        if needs_copying(area):
            # Only a program that we started, as ptrace cannot let go without a stop.
            if self._job.target.mode == "run" and not self._finished:
                self._watch_exit(pid)
        elif area.is_file:
            self._job.files.open(pid, area)

    def _watch_exit(self, pid: int) -> None:
        if pid not in self._considered:
            self._considered.add(pid)
            if not checks_for_leaks(pid):
                self._stops.watch_exit(pid)
