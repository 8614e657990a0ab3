"""`ptcap doctor`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import click

from ptcap.capture.host import Capabilities, Check, capabilities
from ptcap.cli import _show
from ptcap.units import format_size

_FEATURES = {
    "topa_output": "ToPA output",
    "topa_multiple_entries": "ToPA with many entries",
    "single_range_output": "single-range output",
    "cr3_filtering": "CR3 filter",
    "num_address_ranges": "address filters (--filter)",
    "mtc_periods": "MTC periods (mtc_period)",
    "cycle_thresholds": "CYC thresholds (cyc_thresh)",
    "psb_periods": "PSB periods (psb_period)",
    "ptwrite": "PTWRITE (ptw)",
    "power_event_trace": "power events (pwr_evt)",
    "event_trace": "event trace (event)",
    "tnt_disable": "TNT off (notnt)",
}


@click.command("doctor")
@click.option("--perf", type=click.Path(), metavar="PATH", help="The perf to try.")
@click.option(
    "--self-test",
    "testing",
    is_flag=True,
    help="Record a known program on each backend that works, and check the decoded flow.",
)
@_show.json_option
def command(perf: str | None, testing: bool, as_json: bool) -> int:
    """Show what this machine can record, why not, and the fix.

    Exits with 1 if `ptcap run` would not record here, or if a self-test fails.

    \b
    Examples:
      ptcap doctor
      ptcap doctor --self-test
      ptcap doctor --json | jq .backends
    """
    found = capabilities(perf=perf)
    if not as_json:
        _show.echo_lines([*_lines(found), *(("", "Self-test:") if testing else ())])
    tests = []
    for backend in found.backends if testing else ():
        from ptcap.cli._self_test import self_test

        tests.append(self_test(backend, perf))
        if not as_json:
            _show.echo_lines(_check_lines(tests[-1]))
    if as_json:
        results = {"self_test": list(map(dataclasses.asdict, tests))} if testing else {}
        _show.echo_json(dataclasses.asdict(found) | results)
    return 0 if found.default_backend and all(test.ok for test in tests) else 1


def _lines(found: Capabilities) -> Iterator[str]:
    yield f"{found.cpu}, Linux {found.kernel}"
    yield ""
    for check in found.checks:
        yield from _check_lines(check)
    if found.pt:
        yield from ("", "Intel PT on this CPU:")
        for name, label in _FEATURES.items():
            yield f"  {label:<30}{_feature(found.pt.get(name, False))}"
    if cache := found.cache:
        use = f"{format_size(cache.size)} of at most {format_size(cache.limit)}"
        unused = f"not used, since {cache.problem}; set PTCAP_CACHE to a folder of your own"
        yield from ("", f"Translation cache: {cache.path}, {unused if cache.problem else use}")
    yield from ("", f"Backends that work: {', '.join(found.backends) or 'none'}")
    if found.default_backend == "software":
        yield "`ptcap run` uses the software backend, which needs no PT hardware."
    elif found.default_backend:
        yield f"`ptcap run` uses the {found.default_backend} backend, on Intel PT."
    else:
        way_out = ", or with --backend software" * ("software" in found.backends)
        yield f"`ptcap run` records only after the fixes above{way_out}."


def _check_lines(check: Check) -> Iterator[str]:
    yield f"{'ok' if check.ok else 'no':<4}{check.name:<20}{check.detail}"
    if check.remedy:
        yield f"{'':<24}fix: {check.remedy}"


def _feature(value: bool | int | list[int]) -> str:
    if not value:
        return "no"
    if isinstance(value, list):
        return _show.cpu_list(value)
    return "yes" if value is True else str(value)
