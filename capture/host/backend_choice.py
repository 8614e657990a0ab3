"""Which backend records."""

from __future__ import annotations

from ptcap.capture.host import machine
from ptcap.capture.host.diagnosis import explain_missing_pmu
from ptcap.errors import UnavailableError


def choose_backend(
    requested: str, *, perf: str | None = None, region: bool = False
) -> tuple[str, str | None]:
    """The backend's name and, for `software`, why the hardware is not used.

    `perf` is the path that the user gave. `region` makes `auto` prefer the direct backend, which
    starts far sooner: it suits regions and repeated runs. Raises UnavailableError.
    """
    if requested == "software":
        return requested, "the software backend was asked for"
    if requested == "auto" and perf:
        requested = "perf"
    if requested == "auto" and not machine.has_pmu():
        return "software", explain_missing_pmu().problem

    from ptcap.capture.host import perf_tool, probes
    from ptcap.capture.host.pmu import Pmu

    try:
        probes.open_pt(Pmu.read())
    except UnavailableError as error:
        raise with_way_out(error) from None
    if requested == "direct" or (requested == "auto" and region):
        return "direct", None
    try:
        perf_tool.find_perf(perf)
    except UnavailableError:
        if requested == "perf":
            raise
        return "direct", None
    return "perf", None


def with_way_out(error: UnavailableError) -> UnavailableError:
    """`error`, with the fix that works wherever the hardware does not."""
    return UnavailableError(error.problem, remedy=f"{error.remedy}; or pass --backend software")
