"""A program's threads, replayed onto two CPUs with switches and migrations at random places."""

import json

import pytest

import ptcap
from ptcap import decode
from tests.decode.listings import Scene
from tests.decode.per_cpu import IDLE, TICKS_PER_INSTRUCTION, original, replay
from tests.decode.sessions import PID, TSC
from tests.decode.views import assert_views_agree, calls_by_name, tree_of
from tests.judges import assert_same_flow, perf
from tests.support import ptcap_command


@pytest.mark.parametrize(("seed", "cpu_wide"), [(1, False), (2, True)])
def test_streams_split_into_their_threads(tmp_path, cut_every, seed, cpu_wide):
    source, flows = original()
    session = replay(tmp_path / "s", seed, cpu_wide)
    assert [stream.cpu for stream in session.streams] == [0, 1]
    assert sum(map(len, session.switches.values())) > 200
    assert_same_flow(perf.instructions(session.path / "perf.data"), flows)
    for size in (1 << 20, 300):
        cut_every(size)
        assert_same_flow(decode.addresses(session), flows)
        profile = assert_views_agree(session)
        counters, calls = json.loads(source.stdout), calls_by_name(profile)
        assert {name: calls[name] for name in counters} == counters
        assert tree_of(profile) == tree_of(decode.profile(source))
        assert decode.coverage(session) == decode.coverage(source)

    reports = [
        ptcap_command("report", session.path, "--json", "--tree", f"-j{n}").stdout for n in (1, 2)
    ]
    assert reports[0] == reports[1]
    ends = [
        [(t.tid, t.stack, [s[:3] for s in t.steps]) for t in decode.history(s)]
        for s in (session, source)
    ]
    assert ends[0] == ends[1]


def test_one_thread_can_be_asked_for(tmp_path):
    source, flows = original()
    session, total = replay(tmp_path / "s", 1, False), decode.Coverage()
    for tid, flow in flows.items():
        assert (
            decode.addresses(source, tid=tid) == decode.addresses(session, tid=tid) == {tid: flow}
        )
        own = decode.coverage(source, tid=tid)
        assert decode.coverage(session, tid=tid) == own != decode.coverage(source)
        total.update(own)
    assert total == decode.coverage(source)
    for view in (decode.addresses, decode.coverage):
        for either in (source, session):
            with pytest.raises(ptcap.UsageError, match="no thread 1"):
                view(either, tid=1)


def test_user_code_is_never_credited_to_the_idle_thread(tmp_path):
    """Without MTC packets, the last time seen can be from before the switch."""
    scene = Scene("a: syscall")
    recording = scene.recording(tmp_path / "s", config=TSC, per_cpu=True, switch_mode=3)
    recording.switch(0, 10, 7, pid=7, out=True, other=IDLE).switch(
        0, 11, 0, pid=0, out=False, other=(7, 7)
    )
    recording.switch(0, 30, 0, pid=0, out=True, other=(PID, PID))
    session = recording.trace(scene.packets("psb tsc:20 tip_pge:a tip_pgd"), cpu=0).session()
    assert scene.story(session) == "a"


def test_time_is_from_entry_to_exit_with_the_waits(tmp_path):
    session = replay(tmp_path / "s", 3, False)
    opened, expected = {}, 0
    for event in decode.calls(session):
        if event.function.name == "work":
            expected += event.time - opened.setdefault(event.tid, event.time)
    profile = decode.profile(session)
    (work,) = (entry for entry in profile.functions if entry.function.name == "work")
    assert work.inclusive_time == expected > TICKS_PER_INSTRUCTION * work.inclusive_instructions
    assert sum(e.time for e in profile.functions) == sum(
        root.inclusive_time for root in profile.roots
    )
    assert "INCL. TIME" in ptcap_command("report", session.path, "--sort", "inclusive-time").stdout
