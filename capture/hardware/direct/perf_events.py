"""Opens the direct backend's events on every thread and CPU, with their rings."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
from typing import NamedTuple

from ptcap.capture.backend import Job
from ptcap.capture.hardware import address_filters, shortfalls
from ptcap.capture.hardware.plan import Plan
from ptcap.capture.hardware.ring_sizes import Demand, Sizes
from ptcap.capture.hardware.rings import MapError, Ring, Rings, Slot
from ptcap.capture.hardware.sampling import on_cpu
from ptcap.capture.hardware.watch.process_watcher import ProcessWatcher
from ptcap.capture.host import locked_memory, machine, probes
from ptcap.capture.host.backend_choice import with_way_out
from ptcap.capture.host.perf_event import (
    FORMAT_LOST,
    IOC_SET_FILTER,
    PERF_COUNT_SW_DUMMY,
    PERF_TYPE_SOFTWARE,
    event_id,
)
from ptcap.errors import UnavailableError
from ptcap.reader.perfdata import writer
from ptcap.reader.perfdata.attrs import Field
from ptcap.reader.perfdata.event_attr import EventAttr, Flag

_SIDE_BAND = Flag.MMAP | Flag.MMAP2 | Flag.COMM | Flag.COMM_EXEC | Flag.TASK


class Event(NamedTuple):
    descriptor: int
    id: int
    tid: int
    ring: Ring


class Kind(NamedTuple):
    """An attr, and the events that were opened with it."""

    name: str
    attr: EventAttr
    events: list[Event]


def demand_of(job: Job, plan: Plan, expected: int | None) -> Demand:
    """The CPUs that the target is pinned to get nearly all of the budget."""
    cpus = machine.online_cpus()
    if plan.options.per_thread:
        busy, idle = len(job.target.threads()), 0
    else:
        busy = len(job.target.cpus or cpus)
        idle = len(cpus) - busy
    demand = plan.demand(busy=busy, idle=idle, reserved=ProcessWatcher.locked_memory(len(cpus)))
    return demand._replace(expected=expected)


class PerfEvents:
    """All disabled. `trace` is the PT event, which leads `samples`, if there are any.

    The side-band has an event of its own, since the kernel disables the PT event when its buffer
    fills, and mappings must not be lost with the trace.
    """

    @classmethod
    def open(cls, job: Job, plan: Plan, expected: int | None) -> PerfEvents:
        """With the largest rings that the kernel allows. Raises PtcapError."""
        try:
            demand = demand_of(job, plan, expected)
            with locked_memory.whole_budget():
                for sizes in demand.choices():
                    with contextlib.suppress(MapError):
                        return cls(job, plan, sizes)
        except OSError as error:
            raise shortfalls.explain_refusal(error, job) from None
        raise with_way_out(demand.refusal())

    def __init__(self, job: Job, plan: Plan, sizes: Sizes) -> None:
        self._job, self._plan, self._sizes = job, plan, sizes
        self.per_cpu = not plan.options.per_thread
        self.threads = job.target.threads()
        # A target that ptrace cannot hold is waiting just before its exec, in our own code.
        self.wait_for_exec = job.target.mode == "run" and not job.target.seized
        cpus = machine.online_cpus() if self.per_cpu else [-1]
        self.rings = Rings(cpus, self._sizes_on, overwrite=plan.overwrites)
        self.trace, self.side_band, self.samples = self._kinds()
        try:
            with address_filters.for_kernel(plan.filters, job.target.pid) as ranges:
                for tid in self.threads:
                    with contextlib.suppress(ProcessLookupError):
                        for cpu in cpus:
                            self._open_slot((tid, cpu), ranges)
            if not self.side_band.events:
                raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH))
        except BaseException:
            self.rings.close()
            raise

    @property
    def kinds(self) -> list[Kind]:
        return [self.trace, self.side_band, *([self.samples] if self.samples else [])]

    def _sizes_on(self, cpu: int) -> Sizes:
        pinned = self._job.target.cpus
        return self._sizes.idle if self.per_cpu and pinned and cpu not in pinned else self._sizes

    def _kinds(self) -> tuple[Kind, Kind, Kind | None]:
        plan, kernel = self._plan, self._plan.options.kernel
        shared = Flag.SAMPLE_ID_ALL | Flag.EXCLUDE_HV
        if self.per_cpu and self._job.target.mode != "region":
            shared |= Flag.INHERIT
        start = Flag.DISABLED | (Flag.ENABLE_ON_EXEC if self.wait_for_exec else 0)
        modes = 0 if kernel else Flag.EXCLUDE_KERNEL
        lost = FORMAT_LOST if probes.kernel_accepts(read_format=FORMAT_LOST) else 0

        def attr(kind: int, config: int, flags: int) -> EventAttr:
            return EventAttr(kind, config, 1, writer.SAMPLE_TYPE, lost, shared | flags)

        guests = Flag.EXCLUDE_GUEST if plan.pmu.shared_with_guests else 0
        trace = attr(plan.pmu.type, plan.config.bits, start | modes | guests)
        watch = (
            _SIDE_BAND | Flag.EXCLUDE_KERNEL | (Flag.CONTEXT_SWITCH if plan.needs_switches else 0)
        )
        watch |= Flag.BUILD_ID if probes.kernel_accepts(flags=Flag.BUILD_ID) else 0
        side_band = attr(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_DUMMY, start | watch)
        samples = None
        if (sampling := plan.sampling) and (alone := sampling.attr(kernel=kernel)):
            sampled = attr(alone.type, alone.config, alone.flags)._replace(
                sample_period=alone.sample_period,
                sample_type=writer.SAMPLE_TYPE | Field.AUX,
                aux_sample_size=sampling.size,
            )
            samples = Kind(sampling.event(kernel=kernel), sampled, [])
        name = plan.config.event(kernel=kernel)
        return Kind(name, trace, []), Kind("dummy:u", side_band, []), samples

    def _open_slot(self, slot: Slot, ranges: bytes) -> None:
        # Waking at a quarter leaves three to fill while we are slow to drain.
        watermark = 0 if self._plan.overwrites else self._sizes_on(slot[1]).aux // 4
        leader = self._open(self.trace, self.trace.attr._replace(aux_watermark=watermark), slot)
        if ranges:
            try:
                fcntl.ioctl(leader, IOC_SET_FILTER, bytearray(ranges + b"\0"))
            except OSError as error:
                raise UnavailableError(
                    f"the kernel refused the address filter ({error.strerror})",
                    remedy="leave out --filter, or pass --backend software",
                ) from None
        if self.samples and self._plan.sampling:
            attr = on_cpu(self.samples.attr, slot[1], self._plan.pmu)
            try:
                self._open(self.samples, attr, slot, leader)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.EOPNOTSUPP, errno.EINVAL):
                    raise
                raise self._plan.sampling.refusal(f"on CPU {slot[1]}: {error.strerror}") from None
        self._open(self.side_band, self.side_band.attr, slot)

    def _open(self, kind: Kind, attr: EventAttr, slot: Slot, group: int = -1) -> int:
        descriptor, ring = self.rings.open(attr, slot, group)
        kind.events.append(Event(descriptor, event_id(descriptor), slot[0], ring))
        return descriptor
