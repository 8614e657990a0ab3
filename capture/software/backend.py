"""The software backend, as the supervisor sees it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from ptcap.capture.backend import Findings, Job
from ptcap.capture.host import explain_ptrace_denial
from ptcap.capture.options import Mode, Options
from ptcap.capture.software.code.address_space import Watchlist
from ptcap.capture.software.notices import Notices
from ptcap.capture.software.output._native import PSB_PERIOD
from ptcap.capture.software.output.files import Output
from ptcap.capture.software.tracing.loop import PtraceLoop
from ptcap.capture.software.tracing.syscalls import gains_privilege
from ptcap.capture.software.translator.disk_cache import DiskCache
from ptcap.capture.software.translator.library import Library
from ptcap.capture.target import ptrace
from ptcap.capture.target.ptrace import CODE_SEGMENT_64
from ptcap.errors import NoTraceError, UnavailableError, UsageError
from ptcap.reader.problems import Problem
from ptcap.units import format_size

if TYPE_CHECKING:
    from ptcap.capture.values.plan import Hook

_LONGEST_FILTER = 60_000  # bytes, since a record's size has 16 bits
_ON_HARDWARE = "leave it out, or record on a machine with Intel PT"


class SoftwareBackend:
    """Records under ptrace, on any x86-64 CPU. Its translations serve all its recordings."""

    def __init__(self) -> None:
        self._libraries = {False: Library(DiskCache()), True: Library(None)}  # by `no_cache`

    def check(self, options: Options, mode: Mode) -> None:
        _settings(options)
        refusals = {
            "--kernel": (options.kernel, "sees only user mode"),
            "--sample": (options.sample, "has no PMU to take samples with"),
            "--buffer-size": (options.buffer_size, "has no buffer that could overflow"),
            "--perf": (options.perf, "does not run perf"),
        }
        for option, (given, why) in refusals.items():
            if given:
                raise UsageError(
                    f"the software backend {why}, so it cannot honour {option}", remedy=_ON_HARDWARE
                )
        if options.last and options.last < 2 * PSB_PERIOD:
            raise UsageError(
                f"--last {format_size(options.last)} is below two PSB periods: too few to decode",
                remedy=f"give at least {2 * PSB_PERIOD // 1024}K",
            )

    def describe(self, job: Job) -> str:
        _watchlist(job, _hooks(job))
        how = "single-stepping" if job.options.engine == "step" else "translating"
        return f"# the software backend runs no perf: it records by {how} the program under ptrace"

    def start(self, job: Job) -> SoftwareRecording:
        target = job.target
        if target.mode == "run":
            if not target.seized:
                raise explain_ptrace_denial(None)
            if ptrace.get_registers(target.pid).cs != CODE_SEGMENT_64:
                raise UnavailableError(
                    f"{target.argv[0]} is a 32-bit program, and the software backend runs none",
                    remedy="build it for x86-64, or record on a machine with Intel PT",
                )
            if not os.access(f"/proc/{target.pid}/mem", os.R_OK, effective_ids=True) or (
                gains_privilege(f"/proc/{target.pid}/exe")
            ):
                raise UnavailableError(
                    f"{target.argv[0]} is set-id or unreadable, so only root can trace it",
                    remedy="run ptcap with sudo",
                )
        return SoftwareRecording(job, self._libraries[job.options.no_cache])


class SoftwareRecording:
    descriptors: Sequence[int] = ()

    def __init__(self, job: Job, library: Library) -> None:
        self._job, self._library = job, library
        hooks = _hooks(job)
        self._watch = _watchlist(job, hooks)
        if hooks:
            from ptcap.capture.values.plan import describe

            describe(hooks, job.directory)
        timed, compress_returns = _settings(job.options)
        filters = _filter_text(self._watch)
        self._output = Output(job, timed=timed, compress_returns=compress_returns, filters=filters)
        self._loop: PtraceLoop | None = None
        self._triggered = self._has_failed = False
        self._notices = Notices()
        # A trap is answered soonest on the CPU that it has just left idle.
        self._affinity = os.sched_getaffinity(0)
        try:
            self.resume()
        except BaseException:
            self._output.close()
            raise

    @property
    def size(self) -> int:
        return self._output.size

    @property
    def done(self) -> bool:
        if self._output.error is not None:
            return True
        loop = self._loop
        return bool(
            loop and (loop.departures.everyone or (loop.departures.pids and not loop.threads))
        )

    @property
    def processes(self) -> Collection[int]:
        if not (loop := self._loop):
            return ()
        return {thread.pid for thread in loop.threads.values()} | loop.departures.pids

    def service(self) -> float:
        if self._loop:
            self._has_failed = True
            patience = self._loop.service()
            self._has_failed = False
            return patience
        self._job.target.poll()
        return 1

    def snapshot(self) -> None:
        if loop := self._loop:

            def take() -> None:
                loop.flush()
                self._output.snapshot()

            loop.hold(take)
        else:
            self._output.snapshot()

    def pause(self) -> None:
        if loop := self._loop:
            self._loop = None
            loop.release(after_failure=self._has_failed)
            self._triggered |= loop.triggered
            self._output.drain()
            os.sched_setaffinity(0, self._affinity)

    def resume(self) -> None:
        loop = PtraceLoop(self._job, self._output, self._watch, self._library, self._notices)
        try:
            loop.start()
        except BaseException:
            if self._job.target.mode != "run":
                loop.release(after_failure=True)
            raise
        self._loop = loop
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, self._job.target.cpus or self._affinity)

    def finish(self) -> Findings:
        options = self._job.options
        try:
            self.pause()
        finally:
            if options.last:
                self._output.snapshot()
            self._output.close()
        self._library.save()
        problems = self._notices.problems
        no_trace = NoTraceError(
            "the trace is empty: "
            + ("the filtered code" if options.filter else "the target")
            + " did not run while it was being recorded",
            remedy="record for longer" + ", or widen --filter" * bool(options.filter),
        )
        if options.trigger and not self._triggered:
            message = f"no thread reached {options.trigger}, so the snapshot shows the end"
            problems.append(Problem("trigger-missed", message))
        if self._output.code_replaced and not _settings(options)[0]:
            message = "the program ran an exec or changed its code, and no timestamp tells when"
            remedy = "record with timestamps: leave out --preset coverage and --pt tsc=0"
            problems.append(Problem("untimed-code", message, remedy=remedy))
        if error := self._output.error:
            cause = error.strerror if isinstance(error, OSError) else error
            remedy = "make room, or record less with --last, --filter or --max-size"
            message = f"the trace could not be written ({cause}), so the recording ended early"
            problems.append(Problem("unfinished", message, remedy=remedy))
        found = Findings(problems, self._output.saved_code, no_trace, options.engine or "translate")
        return found._replace(
            process_notes=self._output.processes.unpack(), streams=self._output.lean_streams
        )


def _settings(options: Options) -> tuple[bool, bool]:
    """Whether to write timestamps, and whether to compress returns."""
    coverage = options.preset == "coverage"
    terms = {"tsc": int(not coverage), "noretcomp": int(coverage or bool(options.filter))}
    fixed = {"pt": 1, "branch": 1, "mtc": 0, "cyc": 0, "ptw": 0, "pwr_evt": 0, "psb_period": 1}
    if options.filter:
        fixed["noretcomp"] = 1  # a call that returns unseen would leave decoders' stacks wrong
    for term in filter(None, map(str.strip, (options.pt or "").split(","))):
        name, _, text = (part.strip() for part in term.partition("="))
        value = {"": 1, "1": 1, "0": 0}.get(text.removeprefix("0x"))
        if value is None or value != fixed.get(name, value if name in terms else None):
            raise UsageError(
                f"the software backend cannot honour --pt {term}",
                remedy=f"it can change only tsc and noretcomp; {_ON_HARDWARE}",
            )
        terms[name] = value
    return bool(terms["tsc"]), not terms["noretcomp"]


def _filter_text(watch: Watchlist) -> str:
    """For the recording's settings. Empty where perf could not read it back."""
    if not watch.filters or not all(place.path for place in watch.filters):
        return ""
    from ptcap.capture.target.code_places import filter_text

    text = filter_text(watch.filters) or ""
    return text if len(os.fsencode(text)) <= _LONGEST_FILTER else ""


def _hooks(job: Job) -> Sequence[Hook]:
    if not job.options.values:
        return ()
    from ptcap.capture.target.code_places import Scope
    from ptcap.capture.values.plan import plan

    return plan(job.options.values, Scope.of(job.target))


def _watchlist(job: Job, hooks: Sequence[Hook]) -> Watchlist:
    options = job.options
    if not (options.filter or options.trigger or hooks):
        return Watchlist((), ())
    from ptcap.capture.target.code_places import Scope, resolve_filter, resolve_trigger
    from ptcap.capture.values import recipes

    scope = Scope.of(job.target)
    filters = [place for spec in options.filter for place in resolve_filter(spec, scope)]
    triggers = resolve_trigger(options.trigger, scope) if options.trigger else ()
    entries = [
        (hook.place._replace(size=1), recipes.for_arguments(number, hook.signature))
        for number, hook in enumerate(hooks)
    ]
    return Watchlist(
        filters, triggers, entries, recipes.for_results(h.signature.result for h in hooks)
    )
