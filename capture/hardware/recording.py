"""A hardware recording under way: its source, and all that watches the target beside it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence

from ptcap.capture.backend import Job
from ptcap.capture.hardware import shortfalls
from ptcap.capture.hardware.plan import Plan
from ptcap.capture.hardware.rings import MapError
from ptcap.capture.hardware.trace_writer import Source
from ptcap.capture.hardware.watch.generated_code import GeneratedCode, is_generated
from ptcap.capture.hardware.watch.new_code import Ended, Execed, Lookout, Mapped, Started
from ptcap.capture.hardware.watch.ptrace_stops import Tracer
from ptcap.capture.host import locked_memory, machine
from ptcap.capture.host.backend_choice import with_way_out
from ptcap.capture.host.diagnosis import explain_ptrace_denial
from ptcap.capture.target import procfs
from ptcap.elf.file import Elf
from ptcap.errors import FormatError

_LONGEST_WAIT = 0.1  # seconds: nothing wakes us when a process that we attached to exits
_MOST_OPEN_FILES = 512
_PF_EXITING = 4


class HardwareRecording:
    def __init__(self, job: Job, plan: Plan, open_source: Callable[[Job, Plan], Source]) -> None:
        """Start recording, and let the target go."""
        self._job, self._plan = job, plan
        self._facts = shortfalls.Facts()
        self._considered: set[int] = set()  # for a stop at their exit
        self._finished = False
        target = job.target
        if plan.trigger and target.mode == "run" and not target.seized:
            raise explain_ptrace_denial(None)
        with contextlib.ExitStack() as undo:
            self._lookout = self._open_lookout()
            undo.callback(self._lookout.close)
            self._source = open_source(job, plan)
            undo.callback(self._source.finish)
            with contextlib.suppress(OSError):
                self._facts.threads = len(target.threads())
            self._generated = GeneratedCode(job.directory, job.origin, self._source.service)
            self._tracer = Tracer(target, exiting=self._exiting, reaped=self._source.reaped)
            undo.callback(self._tracer.release)
            self._let_target_go()
            undo.pop_all()

    @property
    def size(self) -> int:
        return self._source.size

    @property
    def descriptors(self) -> Sequence[int]:
        return [*self._source.descriptors, *self._lookout.descriptors]

    @property
    def done(self) -> bool:
        all_escaped = bool(self._facts.escaped) and not self._lookout.descriptors
        return self._finished or self._source.failure is not None or all_escaped

    def service(self) -> float:
        if self._tracer.service():  # first, as other threads are overwriting the ring meanwhile
            self._facts.triggered = True
            self.finish()
            return 0
        self._source.service()
        self._take_news()
        return min(_LONGEST_WAIT, self._generated.service())

    def snapshot(self) -> None:
        self._source.snapshot()

    def pause(self) -> None:
        self._tracer.live = False
        self._source.pause()
        self._source.service()

    def resume(self) -> None:
        self._source.resume()
        self._tracer.live = True

    def finish(self) -> None:
        if self._finished:
            return
        self._finished, job = True, self._job
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._lookout.close)
            cleanup.callback(self._tracer.release)
            self._tracer.hold()
            self._source.finish()
            self._take_news()
            self._facts.has_clock = self._lookout.has_clock
            self._generated.finish()
        if self._plan.options.kernel:
            from ptcap.capture.hardware.watch.kernel_code import Kernel

            Kernel().save(job.directory, job.origin)
        job.origin.problems += shortfalls.problems(
            job, self._plan, self._facts, self._source.failure
        )
        job.origin.no_trace = shortfalls.explain_no_trace(job, self._plan, self._source.failure)

    def _open_lookout(self) -> Lookout:
        target, cpus = self._job.target, machine.online_cpus()
        try:
            with locked_memory.whole_budget():
                return Lookout(target.threads(), cpus, inherit=target.mode != "region")
        except MapError:
            raise with_way_out(
                locked_memory.explain_refusal(Lookout.locked_memory(len(cpus)))
            ) from None
        except OSError as error:
            raise shortfalls.explain_refusal(error, self._job) from None

    def _let_target_go(self) -> None:
        target = self._job.target
        if target.mode != "run":
            with contextlib.suppress(OSError):
                for area in procfs.executable_areas(target.pid):
                    self._generated.notice(target.pid, area)
            self._generated.service()  # before anyone is told that it is safe to exit
        if self._plan.trigger:
            from ptcap.capture.hardware.watch.breakpoints import Breakpoints

            self._tracer.watch_trigger(Breakpoints(self._plan.trigger))
        else:
            target.release()

    def _exiting(self, tid: int) -> None:
        if not self._finished:
            self._take_news()
            self._generated.copy(tid)

    def _take_news(self) -> None:
        for news in self._lookout.news():
            match news:
                case Mapped(_, pid, area):
                    self._mapped(pid, area)
                case Started():
                    self._facts.started += 1
                case Ended(_, pid, tid) if _lives(pid, tid):
                    self._facts.escaped.add(pid)
                case Execed(_, pid):
                    self._facts.escaped.discard(pid)  # a thread that execs takes the first one's id
                    self._generated.forget(pid)
                    self._considered.discard(pid)

    def _mapped(self, pid: int, area: procfs.Area) -> None:
        self._generated.notice(pid, area)
        files, name = self._job.origin.open_files, os.fsdecode(area.name)
        if is_generated(area):
            # Only a program that we started, as ptrace cannot let go without a stop.
            if self._job.target.mode == "run" and not self._finished:
                self._watch_exit(pid)
        elif area.is_file and name not in files and len(files) < _MOST_OPEN_FILES:
            # Now, as it may be deleted or replaced before the recording ends.
            descriptor = procfs.open_area(pid, area)
            if descriptor is not None:
                files[name] = descriptor

    def _watch_exit(self, pid: int) -> None:
        if pid not in self._considered:
            self._considered.add(pid)
            if not _checks_for_leaks(pid):
                self._tracer.watch_exit(pid)


def _lives(pid: int, tid: int) -> bool:
    """Whether a thread is there, and has not begun to exit."""
    try:
        flags = procfs.read(pid, f"task/{tid}/stat").rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return not int(flags) & _PF_EXITING


def _checks_for_leaks(pid: int) -> bool:
    """LeakSanitizer traces its own process as that exits, and fails if we already do."""
    with contextlib.suppress(OSError, FormatError):
        names = (os.path.basename(area.name) for area in procfs.executable_areas(pid))
        if any(name.startswith((b"libasan.", b"liblsan.", b"libclang_rt.")) for name in names):
            return True
        program = Elf.open(f"/proc/{pid}/exe")
        exported = program.section(".dynstr")
        return exported is not None and b"__lsan_" in program.contents(exported)
    return False
