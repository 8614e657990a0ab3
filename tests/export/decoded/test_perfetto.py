from collections import Counter
from typing import NamedTuple

import pytest

import ptcap
from ptcap import decode
from ptcap.decode import pieces
from ptcap.export import export
from ptcap.export.decoded import perfetto
from tests.decode.pt_model import Tracer
from tests.decode.sessions import BRANCH, TSC, Recording
from tests.export.decoded import sessions
from tests.export.decoded.sessions import CENSUS, every_run, record, report, reported
from tests.judges.trace_processor import query

SLICES = """
    select tid, ts, dur, depth, slice.name, category,
        extract_arg(slice.arg_set_id, 'debug.instructions') as instructions,
        extract_arg(slice.arg_set_id, 'debug.found_running') as found_running
    from slice join thread_track on track_id = thread_track.id join thread using (utid)
    order by tid, slice.id
"""


class Slice(NamedTuple):
    tid: int
    ts: int
    dur: int
    depth: int
    name: str
    category: str
    instructions: int
    found_running: int


def drawn(session, directory, **options):
    exported = export("perfetto", session, directory / "out", force=True, **options)
    return [Slice(*row) for row in query(exported.path, SLICES)[0]], " ".join(exported.notes)


def calls(slices):
    return [one for one in slices if one.category not in ("wait", "gap")]


def own_instructions(slices):
    own, stack = Counter(), []
    for one in calls(slices):
        stack[one.depth :] = [one.name]
        own[one.name] += one.instructions
        own.subtract(dict.fromkeys(stack[-2:-1], one.instructions))
    return +own


@every_run
def test_the_slices_are_the_calls_of_the_report(run, tmp_path):
    session, counters = run()
    slices, notes = drawn(session, tmp_path)
    counted = Counter(one.name for one in calls(slices) if not one.found_running)
    assert {name: counted[name] for name in counters} == counters
    assert counted == reported(session, "calls")
    assert own_instructions(slices) == reported(session, "instructions")
    assert {one.tid for one in slices} == {thread["tid"] for thread in report(session)["threads"]}
    assert "left out" not in notes.replace("ran there is left out", "")
    assert ("by instruction count" in notes) == (session.backend == "software")


def test_without_times_a_duration_is_a_count_of_instructions(tmp_path):
    slices, notes = drawn(record(CENSUS, "-O2", "nap", preset="coverage").session, tmp_path)
    assert {one.dur - one.instructions for one in slices} == {0}
    assert "to see waits, record with --preset default" in notes


def test_hardware_time_is_the_reports(tmp_path):
    session = sessions.per_cpu().session
    slices, notes = drawn(session, tmp_path)
    (work,) = (entry for entry in decode.profile(session).functions if entry[0].name == "work")
    assert sum(one.dur for one in slices if one.name == "work") == work.inclusive_time
    assert {one.name for one in slices if one.category == "wait"} == {
        "[interrupted]",
        "[system call]",
    }
    assert "--preset timing" in notes


def test_a_call_that_waits_is_as_long_as_its_wait(tmp_path):
    slices, _ = drawn(record(CENSUS, "-O2", "nap").session, tmp_path, min_duration="200ms")
    names = [one.name for one in slices]
    nap, wait = slices[names.index("nap")], slices[names.index("clock_nanosleep") + 1]
    assert (wait.name, wait.instructions) == ("[system call]", 0)
    assert nap.dur == wait.dur + nap.instructions > 199_000_000
    assert "work" not in names


def test_in_a_software_trace_the_time_before_a_system_call_is_no_wait(tmp_path):
    recording = Recording(tmp_path / "s", config=TSC | BRANCH)
    recording.origin.backend, recording.origin.engine = "software", "translator"
    recording.code(sessions.CODE, bytes.fromhex("0f05" * 3))
    tracer = Tracer()
    for number, wait in enumerate([3_000_000, 999_000, 0]):
        tracer.enable(sessions.CODE + 2 * number)
        tracer.wait(70_000_000)
        tracer.disable()
        tracer.stamp()
        tracer.wait(wait)
    slices, _ = drawn(recording.trace(tracer.data).session(), tmp_path)
    assert [(one.ts, one.dur) for one in slices] == [(0, 3_000_003), (1, 3_000_000)]


def test_a_filter_hides_the_waits_of_a_software_trace(tmp_path):
    session, counters = record(CENSUS, "-O2", filter="classify")
    slices, notes = drawn(session, tmp_path)
    assert sum(one.name == "classify" for one in slices) == counters["classify"]
    assert own_instructions(slices) == reported(session, "instructions")
    assert "to see waits, record without --filter" in notes


@pytest.mark.parametrize("run", ["pie", "per-cpu"])
def test_a_window_and_a_minimum_keep_just_what_they_should(run, tmp_path, monkeypatch):
    session = sessions.RUNS[run]().session
    whole, _ = drawn(session, tmp_path)
    leaves = [one for one in whole if one.name == "leaf" and one.tid == whole[-1].tid]
    start, end = leaves[3].ts + 1, leaves[-3].ts + 1
    least = 40 if run == "pie" else 2000
    inside = [one for one in whole if one.ts <= end and one.ts + one.dur >= start]
    expected = [
        one._replace(ts=max(one.ts, start), dur=min(one.ts + one.dur, end) - max(one.ts, start))
        for one in inside
        if one.dur >= least
    ]
    monkeypatch.setattr(pieces, "PIECE_SIZE", 300)
    options = {"start": f"{start}ns", "end": f"{end}ns", "min_duration": f"{least}ns"}
    slices, notes = drawn(session, tmp_path, **options)
    assert slices == expected != inside
    assert f"left out {len(calls(inside)) - len(calls(slices)):,} calls shorter than" in notes


def test_the_default_keeps_the_longest_calls_and_says_so(tmp_path, monkeypatch):
    session = sessions.RUNS["pie"]().session
    whole, _ = drawn(session, tmp_path)
    monkeypatch.setattr(perfetto, "MOST_CALLS", 300)
    exported = export("perfetto", session, tmp_path / "few")
    rows, tracks = query(exported.path, SLICES, "select name from track where name glob 'ptcap*'")
    kept = calls(Slice(*row) for row in rows)
    assert 50 < len(kept) <= 300
    assert kept == [one for one in calls(whole) if one.dur >= min(one.dur for one in kept)]
    assert f"left out {len(calls(whole)) - len(kept):,} calls" in exported.notes[-1]
    assert sorted(tracks) == sorted((f"ptcap: {note}",) for note in exported.notes)


def test_a_snapshot_is_drawn_under_the_callers_that_it_returns_to(tmp_path):
    slices, notes = drawn(sessions.snapshot(), tmp_path)
    found = [one.name for one in slices if one.found_running and one.ts == 0]
    assert found.index("main") + 1 == found.index("work")
    assert [one.ts for one in slices if one.name == "[gap: window]"] == [0]
    assert own_instructions(slices) == reported(sessions.snapshot(), "instructions")
    assert "record without --last" in notes


def test_calls_too_deep_for_perfetto_are_left_out(tmp_path):
    session = record(CENSUS, "-O2", "deep").session
    slices, notes = drawn(session, tmp_path)
    assert max(one.depth for one in slices) == perfetto.MAX_DEPTH - 1
    called = sum(not one.found_running for one in calls(slices))
    assert f"left out {reported(session, 'calls').total() - called:,} calls more than" in notes
    assert min(one.dur for one in slices) >= 0


def test_waits_gaps_and_odd_names_on_hardware_without_other_processes(tmp_path):
    session = sessions.scripted(tmp_path / "s", "in\x1bner\udcff", overflow=True)
    exported = export("perfetto", session, tmp_path / "out")
    slices, threads = query(exported.path, SLICES, "select tid, name from thread where tid")
    assert [row[1:3] + row[4:5] for row in slices] == [
        (0, 5_000_000, "outer"),
        (0, 5_000_000, "in\\x1bner\\xff"),
        (0, 5_000_000, "[system call]"),
        (5_000_000, 0, "[gap: overflow]"),
    ]
    assert threads == [(sessions.PID, "a\\x1b\\xff")]
    assert b"stranger" not in exported.path.read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": "2ms", "end": "1ms"}, "start=.2ms. is not before end=.1ms"),
        ({"start": "6ms"}, "the timeline ends at 5"),
        ({"min_duration": "soon"}, "'soon' is not a time"),
    ],
)
def test_a_bad_window_is_refused(options, message, tmp_path):
    with pytest.raises(ptcap.UsageError, match=message):
        export("perfetto", sessions.scripted(tmp_path / "s"), tmp_path / "out", **options)


def test_on_one_clock_a_process_follows_the_one_that_it_waited_for(tmp_path):
    with ptcap.run(["sh", "-c", "sleep 0.05; /bin/true; exit"], backend="software") as session:
        apart, notes = drawn(session, tmp_path, min_duration="20us")
        assert "3 threads do not line up; --one-clock" in notes
        slices, notes = drawn(session, tmp_path, min_duration="20us", one_clock=True)
        assert "overhead of tracing" in notes
        _, sleep, true = session.processes
    assert min(one.ts for one in apart if one.tid == true.pid) < 10_000_000
    first, second = ([one for one in slices if one.tid == p.pid] for p in (sleep, true))
    assert 50_000_000 < max(one.ts + one.dur for one in first) < min(one.ts for one in second)
    assert max(one.dur for one in first if one.category == "wait") >= 50_000_000


def test_on_one_clock_time_is_spread_over_instructions(tmp_path):
    recording = Recording(tmp_path / "s", config=TSC | BRANCH)
    recording.origin.backend, recording.origin.engine = "software", "translator"
    recording.code(sessions.CODE, bytes.fromhex("90 e804000000 0f05 0f05 90 90 c3"))
    recording.names({"outer": (sessions.CODE, 10), "inner": (sessions.CODE + 10, 3)})
    tracer = Tracer()
    tracer.enable(sessions.CODE)
    tracer.ret(sessions.CODE + 6)
    tracer.wait(6000)
    tracer.disable()
    tracer.stamp()
    tracer.wait(500)
    tracer.enable(sessions.CODE + 8)
    tracer.disable()
    slices, _ = drawn(recording.trace(tracer.data).session(), tmp_path, one_clock=True)
    assert [(one.name, one.ts, one.dur) for one in slices] == [
        ("outer", 0, 6501),
        ("inner", 2000, 3000),
        ("[system call]", 6000, 500),
    ]


def test_one_clock_needs_times_and_changes_none_that_were_measured(tmp_path):
    session = sessions.scripted(tmp_path / "s")
    assert drawn(session, tmp_path, one_clock=True) == drawn(session, tmp_path)
    with pytest.raises(ptcap.SessionError, match="no clock in common"):
        drawn(record(CENSUS, "-O2", "nap", preset="coverage").session, tmp_path, one_clock=True)
