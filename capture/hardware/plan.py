"""Everything about a hardware recording that is settled before it starts."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ptcap.capture.hardware import address_filters, ring_sizes
from ptcap.capture.hardware.pt_config import Config, configure
from ptcap.capture.hardware.sampling import Sampling
from ptcap.capture.host.pmu import Pmu
from ptcap.capture.options import Options
from ptcap.capture.target.launch import find_executable
from ptcap.capture.target.process import Target
from ptcap.errors import UsageError
from ptcap.units import format_size

if TYPE_CHECKING:
    from ptcap.capture.hardware.watch.value_samples import ValuePlan
    from ptcap.capture.target.code_places import Place

DEBUG_REGISTERS = 4
VALUE_RING = ring_sizes.Sizes(data=128 << 10, aux=0)  # for each CPU


@dataclass(frozen=True)
class Plan:
    pmu: Pmu
    options: Options
    config: Config
    sampling: Sampling | None
    filters: tuple[Place, ...] = ()
    trigger: tuple[Place, ...] = ()
    values: ValuePlan | None = None

    @classmethod
    def of(cls, pmu: Pmu, options: Options) -> Plan:
        """Without the places, which depend on the target. Raises UsageError."""
        sampling = None if options.sample is None else Sampling.parse(options.sample)
        plan = cls(pmu, options, configure(pmu, options), sampling)
        plan._check_sizes()
        plan._check_filters(len(options.filter))
        return plan

    def with_places(self, target: Target) -> Plan:
        """Raises UsageError."""
        if not self.options.filter and self.options.trigger is None:
            return self
        from ptcap.capture.target.code_places import Scope, resolve_filter, resolve_trigger

        scope, spec = Scope.of(target), self.options.trigger
        places = {place for text in self.options.filter for place in resolve_filter(text, scope)}
        self._check_filters(len(places))
        trigger = [] if spec is None else resolve_trigger(spec, scope)
        if len(trigger) > DEBUG_REGISTERS:
            raise UsageError(
                f"{spec} names {len(trigger)} functions, and the CPU can watch {DEBUG_REGISTERS}",
                remedy="add its parameter types, or give an address",
            )
        return replace(self, filters=tuple(sorted(places)), trigger=tuple(trigger))

    @property
    def overwrites(self) -> bool:
        """Whether the AUX rings keep only the newest trace."""
        return bool(self.options.last or self.sampling)

    @property
    def needs_switches(self) -> bool:
        """Context switches split a CPU's trace by thread, but only given timestamps."""
        return not self.options.per_thread and bool(self.config.terms.get("tsc"))

    @property
    def has_rare_times(self) -> bool:
        """Whether the time moves only at a PSB, and when tracing restarts."""
        terms = self.config.terms
        return bool(terms.get("tsc")) and not (terms.get("mtc") or terms.get("cyc"))

    @property
    def filter_text(self) -> str | None:
        """The filters as perf and the kernel spell them, if their paths allow it."""
        if not self.filters:
            return ""
        from ptcap.capture.target.code_places import filter_text

        return filter_text(self.filters)

    def demand(self, *, busy: int, idle: int, reserved: int) -> ring_sizes.Demand:
        last, size = self.options.last, self.options.buffer_size
        option = "--last" if last else "--buffer-size" if size else None
        sample_size = self.sampling.size if self.sampling else 0
        reserved += (busy + idle) * VALUE_RING.locked * bool(self.options.values)
        return ring_sizes.Demand(busy, idle, last or size, option, sample_size, reserved)

    def _check_sizes(self) -> None:
        last, size = self.options.last, self.options.buffer_size
        in_one_piece = self.overwrites and not self.pmu.caps.get("topa_multiple_entries")
        largest = ring_sizes.LARGEST_CONTIGUOUS if in_one_piece else ring_sizes.LARGEST_AUX
        if max(last or 0, size or 0) > largest:
            raise UsageError(
                f"on this CPU, that trace buffer holds at most {format_size(largest)}",
                remedy=f"give {'--last' if last else '--buffer-size'} a smaller size",
            )
        smallest = max(ring_sizes.SMALLEST_AUX, self.sampling.size if self.sampling else 0)
        if size and size < smallest:
            raise UsageError(
                f"--buffer-size {format_size(size)} is too small",
                remedy=f"give at least {format_size(smallest)}",
            )
        window, period = self.sampling.size if self.sampling else last, self.config.psb_period
        if window and window < 2 * period:
            raise UsageError(
                f"{format_size(window)} of trace may hold no place to start decoding: "
                f"the CPU marks one every {format_size(period)}",
                remedy=f"keep at least {format_size(2 * period)}"
                + (", or pass --pt psb_period=0" if self.config.terms.get("psb_period") else ""),
            )

    def _check_filters(self, count: int) -> None:
        ranges = self.pmu.address_filters
        if count and not ranges:
            raise UsageError(
                "this CPU cannot filter by address",
                remedy="leave out --filter, or pass --backend software",
            )
        if count > ranges:
            raise UsageError(
                f"--filter needs {count} address ranges, and this CPU has only {ranges}",
                remedy="name fewer functions, or one file or range that covers them",
            )


class Planner:
    """Makes plans, and keeps the last: looking up names takes longer than a short run."""

    def __init__(self) -> None:
        self._pmu: Pmu | None = None
        self._kept: tuple[object, Plan] | None = None

    @property
    def pmu(self) -> Pmu:
        self._pmu = self._pmu or Pmu.read()
        return self._pmu

    def plan(self, options: Options, target: Target) -> Plan:
        plan = self._look_up(options, target)
        if options.values:
            from ptcap.capture.hardware.watch.value_samples import ValuePlan

            plan = replace(plan, values=ValuePlan.of(options.values, target))
        return (
            replace(plan, filters=address_filters.fit(plan.filters, target))
            if plan.filters
            else plan
        )

    def _look_up(self, options: Options, target: Target) -> Plan:
        if (
            self._kept
            and target.command
            and self._kept[0] == _basis(options, target, self._kept[1])
        ):
            return self._kept[1]
        plan = Plan.of(self.pmu, options).with_places(target)
        self._kept = _basis(options, target, plan), plan
        return plan


def _basis(options: Options, target: Target, plan: Plan) -> object:
    """All that a plan depends on."""
    command, places = target.command, (*plan.filters, *plan.trigger)
    if not places:
        return options
    if not command:
        return None
    versions = []
    for path in (find_executable(command) or "", *(place.path for place in places)):
        with contextlib.suppress(OSError):
            status = os.stat(path)
            versions.append((path, status.st_ino, status.st_ctime_ns))
    return options, command.env, command.cwd, versions
