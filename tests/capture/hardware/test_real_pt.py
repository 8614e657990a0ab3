"""What only a CPU with Intel PT can show. PTCAP_REQUIRE_PT turns each skip into a failure."""

import ctypes
import functools
import json
import signal
import subprocess

import pytest

import ptcap
from tests.capture.hardware.rig import CPU, PSB, both_backends, steps
from tests.judges import perf
from tests.support import build, missing, ptcap_command

capabilities = functools.cache(ptcap.capabilities)


@pytest.fixture(autouse=True)
def hardware(backend):
    if backend not in capabilities().backends:
        cause = next(check.detail for check in capabilities().checks if not check.ok)
        missing(f"the {backend} backend cannot record: {cause}", "PTCAP_REQUIRE_PT")


def calls_by_perf(session, function):
    lines = perf.script(session.path / "perf.data", "--itrace=c", "--fields=addr,sym")
    return sum(line.split()[-1:] == [function] for line in lines)


def calls_by_ptcap(session, function):
    report = json.loads(ptcap_command("report", "--json", session.path).stdout)
    assert report["errors"] == []
    return sum(entry["calls"] for entry in report["functions"] if entry["name"] == function)


@both_backends
def test_the_self_test(backend):
    report = json.loads(ptcap_command("doctor", "--self-test", "--json").stdout)
    assert (backend, True) in [(test["name"], test["ok"]) for test in report["self_test"]]


@both_backends
@pytest.mark.parametrize(
    "options", [{}, {"preset": "timing"}, {"preset": "coverage"}, {"per_thread": True}]
)
def test_every_call_is_recorded(backend, options):
    session = ptcap.run(steps("reach", 100_000), backend=backend, **options)
    assert (session.complete, session.problems) == (True, [])
    assert perf.errors(session.path / "perf.data") == []
    assert calls_by_perf(session, "reached") == calls_by_ptcap(session, "reached") == 100_000


@both_backends
def test_threads_and_children_on_all_cpus(backend):
    target = steps("reach", 10, "in", "thread", "reach", 200, "in", "process", "reach", 3000)
    session = ptcap.run(target, backend=backend, cpu="all")
    assert calls_by_perf(session, "reached") == calls_by_ptcap(session, "reached") == 3210


@both_backends
def test_a_ring_that_wraps_many_times(backend):
    """The stream may have losses, as the reader races the CPU; but it must say so."""
    session = ptcap.run(steps("reach", 50_000_000), backend=backend, buffer_size="1M")
    assert session.streams[0].size > 4 << 20
    errors = perf.errors(session.path / "perf.data")
    assert session.complete != any("Lost trace data" in error for error in errors)
    assert not session.complete or all("Overflow" in error for error in errors)


@both_backends
def test_a_filter_leaves_out_everything_else(backend):
    if not capabilities().pt["num_address_ranges"]:
        pytest.skip("this CPU has no address filters")
    session = ptcap.run(steps("reach", 100), backend=backend, filter="reached")
    report = json.loads(ptcap_command("report", "--json", session.path).stdout)
    assert {entry["name"] for entry in report["functions"] if entry["instructions"]} == {"reached"}


@both_backends
def test_snapshots_end_at_the_crash_and_at_the_trigger(backend):
    target = steps("reach", 5_000_000, "say", "", "end", "crash")
    for options, function in (({}, "end"), ({"trigger": "say"}, "say")):
        session = ptcap.run(
            target, backend=backend, last="64K", stdout=subprocess.DEVNULL, **options
        )
        assert session.returncode == -signal.SIGSEGV
        assert session.streams[0].size <= 64 << 10
        *_, last = perf.script(session.path / "perf.data", "--itrace=b", "--fields=ip,sym")
        assert last.split()[1] == function


@both_backends
def test_samples_can_be_decoded(backend):
    session = ptcap.run(steps("reach", 50_000_000), backend=backend, sample="cpu-clock")
    (stream,) = session.streams
    assert PSB[:16] in bytes(stream.data[stream.segments[-1].offset :])
    assert calls_by_ptcap(session, "reached") > 0


def test_a_region_has_exactly_its_calls():
    library = ctypes.CDLL(build("hardware/library.c", "-shared", "-fPIC"))
    library.in_library(1)
    with ptcap.trace(cpu=CPU) as tracer:
        for _ in range(200):
            library.in_library(1)
    assert calls_by_perf(tracer.session, "in_library") == 200
