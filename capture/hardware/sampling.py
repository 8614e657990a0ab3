"""--sample: the event at whose samples the newest trace is kept."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from ptcap.capture.host.perf_event import (
    PERF_TYPE_HARDWARE,
    PERF_TYPE_RAW,
    PERF_TYPE_SOFTWARE,
    open_event,
)
from ptcap.capture.host.pmu import Pmu
from ptcap.errors import UnavailableError, UsageError
from ptcap.reader.perfdata.event_attr import EventAttr, Flag
from ptcap.units import format_size, parse_size

DEFAULT_FREQUENCY = 1000
DEFAULT_SIZE = 4 << 10
LARGEST_SIZE = 60 << 10  # a sample must fit a record's 16-bit size

# By their perf_event_attr.config, with perf's other names for them.
_HARDWARE = (
    "cycles cpu-cycles",
    "instructions",
    "cache-references",
    "cache-misses",
    "branches branch-instructions",
    "branch-misses",
    "bus-cycles",
    "stalled-cycles-frontend",
    "stalled-cycles-backend",
    "ref-cycles",
)
_SOFTWARE = (
    "cpu-clock",
    "task-clock",
    "page-faults faults",
    "context-switches cs",
    "cpu-migrations migrations",
    "minor-faults",
    "major-faults",
)
EVENTS = {
    name: (kind, config)
    for kind, events in ((PERF_TYPE_HARDWARE, _HARDWARE), (PERF_TYPE_SOFTWARE, _SOFTWARE))
    for config, names in enumerate(events)
    for name in names.split()
}
_EVENT = re.compile(r"([A-Za-z][\w.-]*)(?:/([^/]*)/u?|:u)?")
_EXAMPLE = "write it like cycles, branch-misses/period=10000/ or cpu-clock/freq=100,size=8K/"


class Sampling(NamedTuple):
    name: str
    period: int  # 0 to go by `frequency`
    frequency: int
    size: int  # of the trace in each sample

    @classmethod
    def parse(cls, text: str) -> Sampling:
        match = _EVENT.fullmatch(text.strip())
        if not match:
            raise UsageError(f"{text!r} is not an event to sample", remedy=_EXAMPLE)
        terms = {"period": 0, "freq": 0, "size": DEFAULT_SIZE}
        for term in filter(None, (match[2] or "").split(",")):
            name, _, value = term.strip().removeprefix("aux-sample-").partition("=")
            if name not in terms or not re.fullmatch(r"[1-9]\d{0,17}\w*", value):
                raise UsageError(f"--sample does not understand {term!r}", remedy=_EXAMPLE)
            if name != "size" and not value.isdecimal():
                raise UsageError(f"{name} must be a whole number", remedy=_EXAMPLE)
            terms[name] = parse_size(value)
        if terms["period"] and terms["freq"]:
            raise UsageError("--sample has both a period and a freq", remedy="give one of them")
        if terms["size"] > LARGEST_SIZE:
            raise UsageError(
                f"a sample holds at most {format_size(LARGEST_SIZE)}",
                remedy="ask for less, or use --last",
            )
        return cls(match[1], terms["period"], terms["freq"] or DEFAULT_FREQUENCY, terms["size"])

    @property
    def code(self) -> tuple[int, int] | None:
        """perf_event_attr's type and config, or None for an event that only perf knows."""
        if re.fullmatch(r"r[0-9a-fA-F]{1,16}", self.name):
            return PERF_TYPE_RAW, int(self.name[1:], 16)
        return EVENTS.get(self.name)

    def attr(self, *, kernel: bool) -> EventAttr | None:
        """Without what it needs to join a PT event's group."""
        if not self.code:
            return None
        flags = Flag.EXCLUDE_GUEST | (Flag.EXCLUDE_HV if kernel else Flag.USER_ONLY)
        flags |= 0 if self.period else Flag.FREQ
        return EventAttr(*self.code, sample_period=self.period or self.frequency, flags=flags)

    def probe(self, *, kernel: bool) -> None:
        """Raises UnavailableError where perf would quietly change the event or its frequency."""
        if attr := self.attr(kernel=kernel):
            try:
                os.close(open_event(attr._replace(flags=attr.flags | Flag.DISABLED)))
            except OSError as error:
                raise self.refusal(error.strerror or "") from None

    def refusal(self, reason: str) -> UnavailableError:
        return UnavailableError(
            f"this machine cannot sample {self.name} ({reason})",
            remedy="choose another event (cpu-clock needs no counters), or a lower freq",
        )

    def event(self, *, kernel: bool) -> str:
        """As perf spells it."""
        rate = f"period={self.period}" if self.period else f"freq={self.frequency}"
        return f"{self.name}/{rate}/{'uk' if kernel else 'u'}"


def on_cpu(attr: EventAttr, cpu: int, pmu: Pmu) -> EventAttr:
    """A generic event is the large cores' own, unless its config names the PMU of other cores."""
    if attr.type != PERF_TYPE_HARDWARE:
        return attr
    return attr._replace(config=attr.config | pmu.core_types.get(cpu, 0) << 32)
