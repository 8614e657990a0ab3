"""How much memory this user may lock for perf's rings: see perf_mmap() in the kernel."""

from __future__ import annotations

import contextlib
import resource
from collections.abc import Iterator

from ptcap.capture.host import machine
from ptcap.errors import UnavailableError
from ptcap.units import format_size


def budget() -> int | None:
    """Bytes, over all CPUs and all of this user's recordings; None if there is no limit."""
    own = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    trusting = (machine.setting("perf_event_paranoid") or 0) < 0
    if own == resource.RLIM_INFINITY or trusting or machine.has_capability(machine.CAP_IPC_LOCK):
        return None
    return (machine.setting("perf_event_mlock_kb") or 0) * 1024 * len(machine.online_cpus()) + own


@contextlib.contextmanager
def whole_budget() -> Iterator[None]:
    """Lift the soft limit for a moment only, so that no target inherits the change."""
    soft, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (soft, hard))


def explain_refusal(needed: int, *, option: str | None = None) -> UnavailableError:
    """Why the kernel would not map `needed` bytes of rings, which `option` asked for."""
    allowed = budget()
    smaller = f"ask for less with {option}, or " if option else ""
    problem = f"the trace buffers need {format_size(needed)} of locked memory"
    if allowed is None:
        return UnavailableError(
            f"{problem}, and the kernel could not find that much",
            remedy=f"{smaller}free some memory",
        )
    raise_limit = f"raise the limit (ulimit -l {-(-needed // 1024)}, or memlock in limits.conf)"
    if machine.in_container():
        raise_limit = "start the container with --ulimit memlock=-1 or --cap-add IPC_LOCK"
    if needed > allowed:
        return UnavailableError(
            f"{problem}, and this user may lock {format_size(allowed)}",
            remedy=f"{smaller}{raise_limit}",
        )
    return UnavailableError(
        f"{problem}, and this user's other recordings hold too much of the "
        f"{format_size(allowed)} allowed",
        remedy=f"{smaller}wait for them to end, or {raise_limit}",
    )
