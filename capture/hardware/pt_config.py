"""The PT event's config, from --preset and --pt, checked as the kernel's pt_event_valid() does."""

from __future__ import annotations

import re
from typing import NamedTuple

from ptcap.capture.host.pmu import Pmu
from ptcap.capture.options import Options
from ptcap.errors import UsageError

# The capability that a term needs, unless it is 0.
_NEEDS = {
    "cyc": "psb_cyc",
    "cyc_thresh": "psb_cyc",
    "psb_period": "psb_cyc",
    "mtc": "mtc",
    "mtc_period": "mtc",
    "ptw": "ptwrite",
    "fup_on_ptw": "ptwrite",
    "pwr_evt": "power_event_trace",
    "event": "event_trace",
    "notnt": "tnt_disable",
}
_BITMAPS = {
    "cyc_thresh": "cycle_thresholds",
    "psb_period": "psb_periods",
    "mtc_period": "mtc_periods",
}
_USUAL_PERIOD = 3  # perf's choice, for MTC and PSB alike
_TERM = re.compile(r"\s*(\w+)\s*(?:=\s*(0x[0-9a-fA-F]{1,16}|[0-9]{1,19})\s*)?")


class Config(NamedTuple):
    bits: int  # perf_event_attr.config
    terms: dict[str, int]
    changes: dict[str, int]  # the terms that perf must be told

    @property
    def psb_period(self) -> int:
        """Bytes between the points at which a decoder can start."""
        return 2048 << self.terms.get("psb_period", 0)

    def event(self, *, kernel: bool) -> str:
        """As perf spells it."""
        terms = ",".join(f"{name}={value}" for name, value in self.changes.items())
        return f"intel_pt/{terms}/{'uk' if kernel else 'u'}"


def configure(pmu: Pmu, options: Options) -> Config:
    """Raises UsageError for what this CPU cannot do."""
    default = _default(pmu)
    terms = default | _preset(pmu, options.preset)
    if options.sample:
        terms["psb_period"] = 0  # a sample is short, and needs a PSB in it
    terms |= _parse(pmu, options.pt or "")
    _check(pmu, terms)
    terms = {name: value for name, value in terms.items() if name in pmu.format}
    changes = {
        name: value
        for name, value in terms.items()
        if value != default.get(name, 0) or (name == "psb_period" and options.sample)
    }
    bits = sum(value << pmu.format[name].shift for name, value in terms.items())
    return Config(bits, terms, changes)


def _default(pmu: Pmu) -> dict[str, int]:
    """perf's intel_pt_default_config()."""
    terms = {"pt": 1, "branch": 1, "tsc": 1}
    if pmu.caps.get("mtc") and pmu.values("mtc_periods"):
        terms |= {"mtc": 1, "mtc_period": _usual(pmu.values("mtc_periods"))}
        if pmu.caps.get("psb_cyc") and pmu.values("psb_periods"):
            terms["psb_period"] = _usual(pmu.values("psb_periods"))
    return terms


def _usual(periods: list[int]) -> int:
    return max((period for period in periods if period <= _USUAL_PERIOD), default=periods[0])


def _preset(pmu: Pmu, name: str) -> dict[str, int]:
    if name == "coverage":
        return {"tsc": 0, "mtc": 0, "mtc_period": 0, "noretcomp": 1}
    terms = {}
    if name == "timing" and pmu.caps.get("mtc"):
        terms["mtc_period"] = min(pmu.values("mtc_periods"), default=0)
    if name == "timing" and pmu.caps.get("psb_cyc"):
        terms["cyc"] = 1
    return terms


def _parse(pmu: Pmu, text: str) -> dict[str, int]:
    terms = {}
    for part in filter(str.strip, text.split(",")):
        term = _TERM.fullmatch(part)
        if not term:
            raise UsageError(
                f"{part!r} is not a PT term", remedy="write --pt like cyc,mtc=0,psb_period=2"
            )
        name, value = term[1], term[2] or "1"
        if name not in pmu.format:
            known = ", ".join(sorted(pmu.format.keys() - {"pt"}))
            raise UsageError(f"there is no PT term {name!r}", remedy=f"choose from {known}")
        terms[name] = int(value, 16 if value.startswith("0x") else 10)
    return terms


def _check(pmu: Pmu, terms: dict[str, int]) -> None:
    for name, value in terms.items():
        if value and name in _NEEDS and not pmu.caps.get(_NEEDS[name]):
            raise UsageError(
                f"this CPU cannot do {name} (it lacks {_NEEDS[name]})",
                remedy=f"leave {name} out of --pt; `ptcap doctor` lists what the CPU has",
            )
        allowed = pmu.values(_BITMAPS[name]) if name in _BITMAPS else [0, 1]
        if name != "mtc_period" or not terms.get("mtc"):
            allowed = sorted({0, *allowed})
        if value not in allowed:
            raise UsageError(
                f"{name} cannot be {value} on this CPU",
                remedy=f"choose {', '.join(map(str, allowed))}",
            )
    if not terms["pt"]:
        raise UsageError("pt=0 would turn the other terms off", remedy="leave it out")
    if terms.get("fup_on_ptw") and not terms.get("ptw"):
        raise UsageError("fup_on_ptw does nothing without ptw", remedy="add ptw to --pt")
