"""What the perf and direct backends have in common."""

from __future__ import annotations

import abc

from ptcap.capture.backend import Job
from ptcap.capture.hardware.plan import Plan, Planner
from ptcap.capture.hardware.recording import HardwareRecording
from ptcap.capture.hardware.trace_writer import TraceWriter
from ptcap.capture.host import probes
from ptcap.capture.options import Mode, Options
from ptcap.errors import UsageError


class HardwareBackend(abc.ABC):
    def __init__(self) -> None:
        self._planner = Planner()

    def check(self, options: Options, mode: Mode) -> None:
        if options.engine:
            raise UsageError(
                "--engine belongs to the software backend", remedy="add --backend software"
            )
        if options.values and (options.last or options.sample):
            raise UsageError(
                "on hardware --values needs the whole trace: no --last, --trigger or --sample",
                remedy="leave that out, or pass --backend software",
            )
        plan = Plan.of(self._planner.pmu, options)
        if options.kernel:
            probes.open_pt(plan.pmu, kernel=True)
        self._check(plan, mode)
        if plan.sampling:
            plan.sampling.probe(kernel=options.kernel)

    def describe(self, job: Job) -> str:
        return self._describe(job, self._planner.plan(job.options, job.target))

    def start(self, job: Job) -> HardwareRecording:
        return HardwareRecording(job, self._planner.plan(job.options, job.target), self._open)

    @abc.abstractmethod
    def _check(self, plan: Plan, mode: Mode) -> None:
        """Refuse what the hardware can do, but this backend cannot."""

    @abc.abstractmethod
    def _describe(self, job: Job, plan: Plan) -> str: ...

    @abc.abstractmethod
    def _open(self, job: Job, plan: Plan) -> TraceWriter:
        """Start recording the target, without letting it go."""
