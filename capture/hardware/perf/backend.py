"""The perf backend: `perf record`, attached to the target."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import shlex
import signal
from typing import TYPE_CHECKING

from ptcap.capture.backend import Job
from ptcap.capture.hardware import shortfalls
from ptcap.capture.hardware.backend import HardwareBackend
from ptcap.capture.hardware.perf.process import CONTROL, PerfProcess
from ptcap.capture.hardware.plan import Plan
from ptcap.capture.hardware.ring_sizes import Demand, Sizes
from ptcap.capture.hardware.watch.process_watcher import ProcessWatcher
from ptcap.capture.host import machine, perf_tool, probes
from ptcap.capture.host.backend_choice import with_way_out
from ptcap.capture.options import Mode
from ptcap.capture.target import procfs
from ptcap.capture.target.process import Target
from ptcap.errors import PtcapError, RecordingError, UnavailableError, UsageError
from ptcap.reader.perfdata.event_attr import Flag
from ptcap.reader.problems import Problem
from ptcap.reader.session import layout

if TYPE_CHECKING:
    from ptcap.capture.target.code_places import Place

_RINGS_REFUSED = re.compile(r"Permission error mapping pages|failed to mmap")
_WRITE_FAILED = re.compile(r"failed to write[^\n]*|No space left on device|Disk quota exceeded")
_USE_DIRECT = "pass --backend direct"


class PerfBackend(HardwareBackend):
    def _check(self, plan: Plan, mode: Mode) -> None:
        if mode == "region":
            raise UsageError(
                "perf cannot pause a region without losing its mappings",
                remedy="leave out perf= and backend=, so that the direct backend records it",
            )
        perf = perf_tool.find_perf(plan.options.perf)
        if plan.sampling and "--aux-sample" not in perf.options:
            raise UsageError(f"{perf.path} cannot take AUX samples", remedy=_USE_DIRECT)
        if plan.sampling and plan.options.filter:  # it would give the filter to both events
            raise UsageError("perf cannot combine --filter and --sample", remedy=_USE_DIRECT)

    def _describe(self, job: Job, plan: Plan) -> str:
        return shlex.join(_command(job, plan, _demand(job, plan).choices()[0]))

    def _open(self, job: Job, plan: Plan) -> PerfWriter:
        target = job.target
        try:
            demand, threads = _demand(job, plan), set(target.threads())
        except OSError as error:
            raise shortfalls.explain_refusal(error, job) from None
        writer = PerfWriter(_start(job, plan, demand))
        with contextlib.suppress(OSError):
            if born := set(target.threads()) - threads:
                writer.problems.append(shortfalls.missed_threads(born))
        if target.mode == "run" and not target.seized:
            message = (
                "ptrace was refused, so the trace begins with the code that launched the target"
            )
            writer.problems.append(Problem("launcher", message, remedy=_USE_DIRECT))
        return writer


class PerfWriter:
    def __init__(self, perf: PerfProcess) -> None:
        self.failure: Problem | None = None
        self.problems: list[Problem] = []
        self._perf = perf
        self._stopped = False

    @property
    def size(self) -> int:
        return self._perf.size

    @property
    def descriptors(self) -> list[int]:
        return []  # perf is our child, so its end is a SIGCHLD

    def service(self) -> None:
        if not self._stopped and self._perf.status() is not None:
            self._stop(expected=(0,))  # with 0, it has seen the last task exit

    def snapshot(self) -> None:
        # perf acknowledges a snapshot before it writes it, but takes no other command till then.
        if not self._stopped and not (self._perf.ask("snapshot") and self._perf.ask("enable")):
            self._stop(expected=(0,))

    def pause(self) -> None:
        self._perf.ask("disable")

    def resume(self) -> None:
        self._perf.ask("enable")

    def set_filter_again(self, pid: int) -> bool:
        return False  # perf takes no such command

    def reaped(self, pid: int, status: int) -> None:
        self._perf.reaped(pid, status)

    def finish(self) -> None:
        self.service()
        if not self._stopped:
            self._stop(expected=(0, -signal.SIGINT))

    def _stop(self, expected: tuple[int, ...]) -> None:
        self._stopped = True
        status, log = self._perf.stop()
        if failed := _WRITE_FAILED.search(log) or status == -signal.SIGXFSZ:
            cause = failed[0] if isinstance(failed, re.Match) else "the file size limit was reached"
            self.failure = Problem(
                "unfinished",
                f"perf could not write the recording to the end ({cause})",
                remedy="free some space, or choose another place with --output",
            )
        elif status not in expected:
            self.failure = Problem(
                "unfinished",
                f"perf ended before the target did ({_how_it_ended(self._perf, status, log)})",
                remedy=f"record again, or {_USE_DIRECT}",
            )


def _demand(job: Job, plan: Plan) -> Demand:
    """perf gives every CPU the same buffer, wherever the target runs."""
    cpus = len(machine.online_cpus())
    busy = len(job.target.threads()) if plan.options.per_thread else cpus
    demand = plan.demand(busy=busy, idle=0, reserved=ProcessWatcher.locked_memory(cpus))
    # Where it may, perf takes its context switches from all processes.
    trusted = (machine.setting("perf_event_paranoid") or 0) < 1 or machine.has_capability(
        machine.CAP_PERFMON, machine.CAP_SYS_ADMIN
    )
    return demand._replace(machine_wide=trusted and plan.needs_switches)


def _command(job: Job, plan: Plan, sizes: Sizes) -> list[str]:
    options, perf = plan.options, perf_tool.find_perf(plan.options.perf)
    event = plan.config.event(kernel=options.kernel)
    if plan.sampling:
        event = f"{{{event},{plan.sampling.event(kernel=options.kernel)}}}"
    command = [perf.path, "record", "-e", event]
    if plan.filters:
        command += ["--filter", _filter(plan, job.target)]
    if plan.sampling:
        command.append(f"--aux-sample={plan.sampling.size}")
    if options.last:
        command.append(f"--snapshot=e{options.last}")
    if options.per_thread:
        command.append("--per-thread")
    if "--buildid-mmap" in perf.options and probes.kernel_accepts(flags=Flag.BUILD_ID):
        command.append("--buildid-mmap")
    if "--no-bpf-event" in perf.options:  # or it takes a second to exit
        command.append("--no-bpf-event")
    output = (job.directory / layout.PERF_DATA).absolute()
    pages = f"{sizes.data // mmap.PAGESIZE},{sizes.aux // mmap.PAGESIZE}"
    return [
        *command,
        "-B",
        "-N",
        "-m",
        pages,
        CONTROL,
        "-o",
        str(output),
        "-p",
        str(job.target.pid),
    ]


def _filter(plan: Plan, target: Target) -> str:
    for place in plan.filters:
        if place.address is not None:
            raise UsageError(
                f"perf cannot filter on that part of {place.path}, which is also mapped as data",
                remedy=_USE_DIRECT,
            )
        if not _is_at_its_path(place, target):
            raise UsageError(
                f"perf cannot reach {place.path}, which is deleted or in a container",
                remedy=_USE_DIRECT,
            )
    if not plan.filter_text:
        raise UsageError(
            "perf cannot filter on a file whose path has a space or a comma", remedy=_USE_DIRECT
        )
    return plan.filter_text


def _is_at_its_path(place: Place, target: Target) -> bool:
    areas: list[procfs.Area] = []
    with contextlib.suppress(OSError):
        areas = list(filter(place.is_in, procfs.executable_areas(target.tid)))
    try:
        is_same = os.stat(place.path).st_ino == place.inode
        return is_same and all(procfs.maps_file(area, place.path) for area in areas[:1])
    except OSError:
        return False


def _start(job: Job, plan: Plan, demand: Demand) -> PerfProcess:
    """Returns once perf has opened its events, and read what the target has mapped."""
    output = job.directory / layout.PERF_DATA
    for sizes in demand.choices():
        command = _command(job, plan, sizes)
        try:
            perf = PerfProcess(command, output)
        except OSError as error:
            raise UnavailableError(
                f"cannot run {command[0]}: {error.strerror}", remedy=_USE_DIRECT
            ) from None
        if perf.ask("enable"):
            return perf
        status, log = perf.stop()
        output.unlink(missing_ok=True)
        if not _RINGS_REFUSED.search(log):
            raise _explain_failure(job, plan, _how_it_ended(perf, status, log), log)
    raise with_way_out(demand.refusal())


def _explain_failure(job: Job, plan: Plan, ending: str, log: str) -> PtcapError:
    """perf's own advice often misleads, so ask the kernel the same question."""
    try:
        os.close(probes.pt_event(plan.pmu, plan.config.bits, plan.options.kernel, job.target.tid))
    except OSError as error:
        return shortfalls.explain_refusal(error, job)
    if plan.sampling and plan.sampling.name in log:
        return plan.sampling.refusal(ending)
    return RecordingError(f"perf could not start ({ending})", remedy=_USE_DIRECT)


def _how_it_ended(perf: PerfProcess, status: int, log: str) -> str:
    if perf.hung:
        return "it stopped answering"
    lines = [line.strip() for line in log.splitlines()]
    said = [line for line in lines if line and not line.startswith(("[ perf", "Events ", "Error:"))]
    ending = f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"status {status}"
    return f"{ending}: {' '.join(said[:3])}" if said else ending
