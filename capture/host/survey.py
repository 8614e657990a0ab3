"""Everything that `ptcap doctor` reports."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass

from ptcap.capture.host import cache_folder, diagnosis, locked_memory, machine, perf_tool, probes
from ptcap.capture.host.pmu import Pmu
from ptcap.errors import UnavailableError
from ptcap.units import format_size

# The checks that each backend depends on.
_NEEDS = {
    "perf": ("pmu", "access", "locked-memory", "perf"),
    "direct": ("pmu", "access", "locked-memory"),
    "software": ("ptrace",),
}
_BITMAPS = ("mtc_periods", "cycle_thresholds", "psb_periods")
_COUNTS = ("max_subleaf", "num_address_ranges")


@dataclass(frozen=True)
class Check:
    """The outcome of one probe. `detail` is what was found, or the cause of the failure."""

    name: str  # pmu, access, kernel-tracing, locked-memory, perf, ptrace or attach
    ok: bool
    detail: str
    remedy: str | None = None


@dataclass(frozen=True)
class Cache:
    """The software backend's translation cache. Sizes are in bytes."""

    path: str
    size: int
    limit: int
    problem: str | None  # why it is not used


@dataclass(frozen=True)
class Capabilities:
    """What this machine lets this user record."""

    cpu: str
    kernel: str
    backends: tuple[str, ...]  # those that can record
    default_backend: str | None  # what `auto` picks; None if it stops with an error
    checks: tuple[Check, ...]  # without those that an earlier failure makes pointless
    pt: dict[str, bool | int | list[int]] | None  # by their names in sysfs; None without PT
    cache: Cache | None = None


def capabilities(*, perf: str | os.PathLike[str] | None = None) -> Capabilities:
    """Find out what can be recorded here, by trying. `perf` is the perf to try."""
    checks: dict[str, Check] = {}

    def check(name: str, probe: Callable[[], str]) -> bool:
        try:
            checks[name] = Check(name, True, probe())
        except UnavailableError as error:
            checks[name] = Check(name, False, error.problem, error.remedy)
        return checks[name].ok

    has_pmu = check("pmu", _pmu)
    if has_pmu and check("access", _access):
        check("kernel-tracing", _kernel_tracing)
        check("locked-memory", _locked_memory)
    check("perf", lambda: _perf(os.fspath(perf) if perf else None))
    if check("ptrace", _ptrace):
        check("attach", _attach)

    passed = {name for name, outcome in checks.items() if outcome.ok}
    backends = tuple(name for name, needs in _NEEDS.items() if passed.issuperset(needs))
    candidates = [name for name in backends if (name != "software") == has_pmu]
    return Capabilities(
        cpu=machine.cpu().get("model name", os.uname().machine),
        kernel=os.uname().release,
        backends=backends,
        default_backend=candidates[0] if candidates else None,
        checks=tuple(checks.values()),
        pt=_features(Pmu.read()) if has_pmu else None,
        cache=_cache(),
    )


def _cache() -> Cache:
    size, problem = 0, None
    try:
        folder = cache_folder.open_folder(create=True)
        size = sum(status.st_size for _, status in cache_folder.files(folder))
        os.close(folder)
    except OSError as error:
        problem = error.strerror if not error.errno else f"it cannot be made ({error.strerror})"
    return Cache(cache_folder.path(), size, cache_folder.LIMIT, problem)


def _features(pmu: Pmu) -> dict[str, bool | int | list[int]]:
    return {
        name: pmu.values(name) if name in _BITMAPS else value if name in _COUNTS else bool(value)
        for name, value in pmu.caps.items()
    }


def _pmu() -> str:
    return f"the kernel has the intel_pt PMU (type {Pmu.read().type})"


def _access() -> str:
    probes.open_pt(Pmu.read())
    return "this user may trace its own processes"


def _kernel_tracing() -> str:
    probes.open_pt(Pmu.read(), kernel=True)
    return "this user may pass --kernel"


def _locked_memory() -> str:
    probes.lock_memory()
    allowed = locked_memory.budget()
    return "no limit" if allowed is None else f"{format_size(allowed)} for trace buffers"


def _perf(name: str | None) -> str:
    perf = perf_tool.find_perf(name)
    return f"{perf.path} ({perf.version()})"


def _ptrace() -> str:
    probes.seize_a_child()
    return "this user may trace its own children"


def _attach() -> str:
    if denial := diagnosis.explain_yama(own_child=False):
        raise denial
    return "this user may attach to its running processes"
