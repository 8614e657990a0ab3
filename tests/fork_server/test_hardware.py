"""The fork server on the virtual PMU, which single-steps the children to make their trace."""

import os
from collections import Counter

import pytest

import ptcap
from ptcap import decode
from ptcap.capture.hardware.direct.run_traces import cover
from tests.fork_server.on_the_pmu import FUNCTION, call, program
from tests.support import missing
from tests.virtual_pmu import VirtualPmu

INPUTS = [b"", b"w", b"wWq", b"w!", b"t", b"f", b"s", b"we", b"cw", b"w"]


def outcomes(inputs, backend="direct", **options):
    """An input may also be a function, which is called with the server."""
    options = {"timeout": 100, "env": {}, **options}
    with ptcap.ForkServer([program()], backend=backend, **options) as server:
        return [given(server) if callable(given) else server.run(given) for given in inputs]


def on_hardware(tmp_path, inputs, pmu=None, **options):
    pmu = VirtualPmu(tmp_path / "pmu", executes=True, **pmu or {})
    return call(pmu, outcomes, inputs, **options), pmu


def test_outcomes_are_those_of_the_software_backend(tmp_path):
    found, pmu = on_hardware(tmp_path, INPUTS)
    assert found == outcomes(INPUTS, "software")
    assert [outcome.returncode for outcome in found] == [0, 0, 0, -11, 0, 0, 0, 0, 0, 0]
    assert all(outcome.complete for outcome in found)
    assert len({outcome.bitmap for outcome in found}) == len(set(INPUTS))
    (event,), (ranges,) = [entry for entry in pmu.log("open") if entry.inherit], pmu.log("filter")
    assert (event.config, event.kernel, ranges.text.count("filter")) == (0x3002801, 0, 1)


def test_edges_are_those_of_a_full_recording(tmp_path):
    """The program leaves by _exit, so all but what starts it lies after the fork point."""
    (found,), _ = on_hardware(tmp_path, [b"wqs"])
    with ptcap.run([program()], input=b"wqs", backend="software") as session:
        edges = decode.coverage(session).edges
        functions = {entry.function for entry in decode.profile(session).functions}
    starting = [
        f for f in functions if f.name in ("_start", "_init", "frame_dummy", "register_tm_clones")
    ]
    own = Counter(
        {
            edge: count
            for edge, count in edges.items()
            if edge.image.name == edge.target_image.name == "traced"
            and not any(0 <= edge.offset - f.offset < f.size for f in starting)
        }
    )
    assert found.bitmap == decode.Coverage(edges=own).bitmap()


def test_persistent_calls_share_one_trace(tmp_path):
    inputs = [b"w", b"q", b"w", b"w!", b"w", b"W", b"t", b"w"]
    options = {"persistent": FUNCTION, "calls_per_child": 3}
    found, _ = on_hardware(tmp_path, inputs, **options)
    assert found == outcomes(inputs, "software", **options)
    assert found[0] == found[2] == found[4] == found[7] != found[1]
    assert all(outcome.complete for outcome in found)


@pytest.mark.parametrize(
    ("pmu", "filters", "ranges"),
    [
        pytest.param({}, ["libc"], 2, marks=pytest.mark.soak),
        ({}, ["work", FUNCTION, "qsort_r@libc", "main"], 2),
        ({"caps": {"num_address_ranges": 1}}, ["libc"], 1),
        ({"caps": {"num_address_ranges": 0, "ip_filtering": 0}}, ["work"], 0),
        ({"before_5_13": True}, [], 0),
    ],
)
def test_the_filter_holds_however_few_ranges_the_cpu_has(tmp_path, pmu, filters, ranges):
    found, pmu = on_hardware(tmp_path, [b"wq", b"w!"], pmu, filter=filters)
    assert found == outcomes([b"wq", b"w!"], "software", filter=filters)
    assert all(outcome.complete and any(outcome.bitmap) for outcome in found)
    assert (
        sum(entry.text.count("filter") for entry in pmu.log("filter") if not entry.errno) == ranges
    )


def test_a_hang_has_its_edges(tmp_path):
    (late, after), _ = on_hardware(tmp_path, [_hang, b"w"])
    assert (late.timed_out, late.returncode, after.timed_out) == (True, -9, False)
    assert [late, after] == outcomes([_hang, b"w"], "software")


def _hang(server):
    """It is killed once it has paused, however slow the machine is."""
    runs, wait = server._runs, server._runs.wait
    parent = runs.connection.held.pid

    def until_paused(_):
        runs.wait = wait
        while not any(map(_is_paused, _read(f"{parent}/task/{parent}/children").split())):
            assert not wait(0.01)
        return False

    runs.wait = until_paused
    return server.run(b"wh")


def _is_paused(pid):
    return _read(f"{pid}/syscall").startswith("34 ")


def _read(name):
    with open(f"/proc/{name}") as file:
        return file.read()


def _flood(server):
    """More than any ring holds comes before this run's trace."""
    os.truncate(trace := os.environ["VPMU_TRACE"], os.path.getsize(trace) + (17 << 20))
    return server.run(b"w")


@pytest.mark.parametrize("persistent", [None, FUNCTION])
def test_lost_trace_is_never_a_dull_input(tmp_path, persistent):
    inputs = [b"w", b"o", b"w", _flood, b"w"]
    found, pmu = on_hardware(tmp_path, inputs, {"lossy": True}, persistent=persistent)
    assert [o.complete for o in found] == [True, False, True, False, True]
    assert found[0] == found[2] == found[-1]
    assert pmu.log("restart")


def test_a_cpu_that_writes_no_trace_gives_no_complete_outcome(tmp_path):
    found = call(VirtualPmu(tmp_path / "pmu"), outcomes, [b"w", b"w!"])
    assert [(o.returncode, o.complete, any(o.bitmap)) for o in found] == [
        (0, False, False),
        (-11, False, False),
    ]


@pytest.mark.parametrize("trace", [b"\x02\x82" * 8 + b"\x02\x23\x06", b"\x02\x82" * 8 + b"\x05"])
def test_a_trace_that_does_not_fit_the_code_is_not_complete(tmp_path, trace):
    (found,) = call(VirtualPmu(tmp_path / "pmu", trace), outcomes, [b"w"])
    assert (found.returncode, found.complete) == (0, False)


@pytest.mark.parametrize(
    ("pmu", "letter"), [({}, b"m"), ({}, b"E"), ({"before_5_13": True}, b"e")], ids=str
)
def test_code_that_runs_out_of_sight_is_not_complete(tmp_path, pmu, letter):
    """On another CPU, as a new program, or after an exec that an old kernel goes on tracing."""
    if letter == b"m" and os.cpu_count() < 2:
        missing("there is only one CPU")
    found, _ = on_hardware(tmp_path, [b"w", letter, b"w"], pmu, persistent=FUNCTION)
    assert [outcome.complete for outcome in found] == [True, False, True]
    assert found[0] == found[2]


def _record(server):
    with server.record(b"w!") as session:
        return session.backend, session.returncode


@pytest.mark.parametrize("persistent", [None, FUNCTION])
def test_recording_an_input_leaves_the_server_counting(tmp_path, persistent):
    (before, recorded, after), _ = on_hardware(
        tmp_path, [b"w", _record, b"w"], persistent=persistent
    )
    assert recorded == ("direct", -11)
    assert before == after
    assert after.complete


def _refusal(**options):
    with pytest.raises(ptcap.UsageError) as caught:
        outcomes([], **options)
    return str(caught.value)


def _held(_):
    return len(os.listdir("/proc/self/fd")), int(_read("self/statm").split()[1]) * 4096


def _many(server):
    return {(o.complete, o.bitmap) for o in (server.run(b"w") for _ in range(300))}


@pytest.mark.soak
@pytest.mark.parametrize("persistent", [None, FUNCTION])
def test_many_runs_are_alike_and_hold_nothing(tmp_path, persistent):
    inputs = [_many, _held, _many, _held]
    (first, before, second, after), _ = on_hardware(tmp_path, inputs, persistent=persistent)
    assert [complete for complete, _ in first | second] == [True]
    assert after[0] == before[0]
    assert after[1] - before[1] < 1 << 20


def test_a_library_that_is_not_loaded_is_refused(tmp_path):
    library = os.path.realpath("/lib/x86_64-linux-gnu/libm.so.6")
    assert "is not loaded at the fork point" in call(
        VirtualPmu(tmp_path / "pmu"), _refusal, filter=library
    )


def test_ranges_are_joined_across_the_smallest_gaps():
    spans = [range(100, 110), range(10), range(5, 8), range(10, 12), range(20, 30)]
    assert cover(spans, 4) == [range(12), range(20, 30), range(100, 110)]
    assert cover(spans, 2) == [range(30), range(100, 110)]
    assert (cover(spans, 1), cover(spans, 0)) == ([range(110)], [])
