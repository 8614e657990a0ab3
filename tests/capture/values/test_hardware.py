"""The breakpoints are real. The virtual PMU's trace is a software one, or is not decoded."""

import json

import pytest

import ptcap
from ptcap import decode
from ptcap.reader import Session
from ptcap.reader.session.values import thread_values, watched_in
from tests.capture.hardware.rig import CPU, both_backends, kinds, process, steps
from tests.capture.software.helpers import record
from tests.capture.values.helpers import in_any_order, printed, program, recorded
from tests.support import build, missing, wait_until


def sampled(session):
    watched, rows = watched_in(session), []
    for path in session.path.glob("trace/*.values"):
        tid = int(path.stem.removeprefix("tid"))
        own = thread_values(session, tid, watched)
        for number, function in enumerate(watched):
            calls = own.calls(number)
            rows += ([tid, function.function, *own.values(number, call)] for call in calls)
    return rows


def run(rig, specs, *target):
    options = [word for spec in specs for word in ("--values", spec)]
    session = rig.record(*options, target=target)
    if not (rows := sampled(session)):
        missing("breakpoints do not fire here")
    assert not kinds(session)
    return rows, list(map(json.loads, rig.last.stdout.splitlines()))


@both_backends
def test_recursion_in_threads(rig):
    rows, expected = run(rig, ["fibonacci"], program(), "threads")
    assert in_any_order(rows) == in_any_order(expected)


def test_a_call_that_never_returns_has_no_result(rig):
    rows, expected = run(rig, ["leaves_if_odd", "square"], program(), "long_jumps")
    assert in_any_order(rows) == in_any_order(expected)


def test_a_call_that_leaves_by_a_jump_has_no_result(rig):
    rows, _ = run(rig, ["by_jump", "square"], program(), "tail_calls")
    expected = [["by_jump", [n], None] for n in (1, 2, 3)]
    assert [row[1:] for row in rows] == expected + [["square", [n], n * n] for n in (2, 3, 4)]


def test_what_is_not_in_a_register_is_unknown(rig):
    (row,), _ = run(rig, ["mixed"], program(), "types")
    assert row[2][:6] + row[2][7:] == [-3, None, 65535, None, True, -1, 4096, None, None]
    assert row[3] is None


def test_a_function_of_a_library(rig):
    rows, _ = run(rig, ["strtol(ptr, ptr, int)"], program(), "tail_calls")
    assert [row[2][1:] for row in rows] == [[0, 10]] * 3


def test_attach(rig):
    command = steps("ask", "?", "in", "thread", "reach", 2, "until", rig.pmu.fed(CPU), "end", 7)
    options = ("--cpu", CPU, "--values", "reached()")
    with process(command) as child, rig.start(*options, child.pid, verb="attach") as running:
        wait_until(rig.ready.exists)
        child.stdin.write(b"\n")
        assert running.wait() == 0
    assert [row[1:] for row in sampled(ptcap.load(rig.output))] == [["reached", [], None]] * 2


def test_limits_are_refused_before_the_target_runs(rig):
    library = build("hardware/library.c", "-shared", "-fPIC")
    five = [f"--values={name}()" for name in ("main", "puts", "malloc", "free", "open")]
    assert "5 breakpoints" in rig.refusal(*five)
    assert "integer registers" in rig.refusal("--values", "puts(str)")
    assert "integer registers" in rig.refusal("--values", "atof(ptr) -> double")
    assert "whole trace" in rig.refusal("--values", "malloc", "--last", "64K")
    assert "not loaded" in rig.refusal("--values", f"in_library@{library}(int)")


@pytest.mark.parametrize("is_complete", [True, False])
def test_records_without_offsets_are_matched_by_their_count(monkeypatch, is_complete):
    session = record([program("-static"), "threads"], values="fibonacci")
    monkeypatch.setattr(Session, "is_hardware", True)
    session.complete = is_complete
    expected = [row if is_complete else row[:2] for row in printed(session)]
    rows = recorded(session, program("-static"), ["fibonacci"])
    assert in_any_order(rows) == in_any_order(expected)


@both_backends
@pytest.mark.parametrize(("traced", "are_known"), [(3, True), (2, False)])
def test_calls_shows_them(rig, monkeypatch, traced, are_known):
    """--repeatable gives both runs the same addresses, so one's trace can stand for the other's."""
    monkeypatch.setenv("PTCAP_KEEP_ENV", "VPMU_STATE")  # by which the rig leaves the program

    def asking(count, file):
        return steps(*(word for n in range(count) for word in ("say", "x" * n)), "until", file)

    earlier = record(asking(traced, "/"), repeatable=True, preset="coverage")
    rig.feed(bytes(earlier.streams[0].data))
    options = "--repeatable", "--per-thread", "--preset=coverage", "--values=puts(ptr) -> int"
    session = rig.record(*options, target=asking(3, rig.pmu.fed(-1)))
    found = decode.function_calls(session, "puts", slowest=0)
    assert (found.count, found.gaps.counts) == (traced, {})
    results = [call.result for call in sorted(found.calls, key=lambda call: call.number)]
    assert results == ([1, 2, 3] if are_known else [None, None])


def test_a_region(rig):
    rig.python("""
        import ctypes, time
        libc = ctypes.CDLL(None)
        with ptcap.trace(backend=BACKEND, cpu=CPU, output=OUT, values="labs(long) -> long"):
            libc.labs(ctypes.c_long(-5))
            time.sleep(0.05)
        libc.labs(ctypes.c_long(-6))
    """)
    assert [row[1:] for row in sampled(ptcap.load(rig.output))] == [["labs", [-5], 5]]
