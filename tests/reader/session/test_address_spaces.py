"""What was at this address, in this process, at this time; and the threads."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

import ptcap
from ptcap.reader import ContextSwitch, Mapping, TaskEvent
from ptcap.reader.session.address_spaces import AddressSpaces
from tests.reader.builder import IDENTIFIER, PID, TID, Builder, padded, pair, words

pids = st.integers(1, 3)
steps = st.lists(
    st.tuples(st.just("map"), pids, st.integers(0, 20), st.integers(0, 12))
    | st.tuples(st.just("exec"), pids)
    | st.tuples(st.just("fork"), pids, pids),
    max_size=25,
)


def bytes_of(mappings):
    return {m.addr + n: (m.filename, m.pgoff + n) for m in mappings for n in range(m.len)}


@settings(max_examples=150)
@given(steps)
def test_replay_agrees_with_copying_every_byte(script):
    mappings, events, memory, past = [], [], {1: {}, 2: {}, 3: {}}, {}
    for time, (kind, pid, *rest) in enumerate(script, 1):
        if kind == "map":
            mappings.append(Mapping(pid, pid, *rest, 0, 5, 0, f"/{time}", time=time))
            memory[pid] = memory[pid] | bytes_of(mappings[-1:])
        else:
            events.append(TaskEvent(kind, time, pid, pid, *rest, mappings=len(mappings)))
            memory[pid] = memory[rest[0]] if rest else {}
        past[time] = dict(memory)
    spaces = AddressSpaces(mappings, events)
    for time, processes in past.items():
        for pid, expected in processes.items():
            pieces = spaces.mappings_at(pid, time)
            assert bytes_of(pieces) == expected
            assert sum(piece.len for piece in pieces) == len(expected)
            found = {at: m.filename for at in range(34) if (m := spaces.mapping_at(pid, at, time))}
            assert found == {at: name for at, (name, _) in expected.items()}
            replayed = {}
            for when, mapping in spaces.changes(pid):
                if when <= time:
                    replayed = replayed | bytes_of([mapping]) if mapping else {}
            assert replayed == expected


def test_records_are_replayed_by_time_and_not_by_their_place_in_the_file():
    builder = Builder().trace(b"x").mmap2(0x1000, 0x1000, "/old", time=1)
    builder.fork(7, PID, time=3).comm(b"new", time=4, exec=True).mmap2(0x1000, 1, "/new", time=5)
    builder.kernel(1, pair(-1, 0) + words(0xFFFF << 48, 0x1000, 0) + padded(b"[kernel]"), 1, pid=-1)
    random.Random(1).shuffle(builder.records)
    builder.records.sort(key=lambda record: record[0] != 70)
    session = ptcap.extract(builder.file())
    names = [getattr(session.mapping_at(PID, 0x1000, t), "filename", None) for t in range(6)]
    assert names == [None, "/old", "/old", "/old", None, "/new"]
    assert session.mapping_at(7, 0x1000).filename == "/old"
    assert session.mapping_at(7, 0xFFFF << 48).filename == "[kernel]"


def test_without_times_the_order_of_the_file_decides():
    builder = Builder(per_cpu=False, sample_type=TID | IDENTIFIER).trace(b"x", queue=PID)
    builder.mmap2(0x1000, 1, "/old").fork(7, PID, time=50).comm(b"new", exec=True)
    session = ptcap.extract(builder.mmap2(0x2000, 1, "/new").file())
    assert [m.filename for m in session.mappings_at(PID)] == ["/new"]
    assert [m.filename for m in session.mappings_at(7)] == ["/old"]


def test_a_process_that_perf_found_running_inherits_nothing():
    builder = Builder().trace(b"x").mmap2(0x1000, 1, "/parent", pid=1).fork(PID, 1, misc=0x2000)
    session = ptcap.extract(builder.file())
    assert session.mappings_at(PID) == []
    assert (session.threads[0].ppid, session.threads[0].start) == (1, None)


def test_many_mappings_and_forks_take_no_quadratic_time():
    count = 60_000
    mappings = [
        Mapping(1, 1, n % 9000 << 12, 4096 * (1 + n % 3), 0, 5, 0, "", time=n) for n in range(count)
    ]
    forks = [TaskEvent("fork", n, n + 2, n + 2, 1, mappings=n + 1) for n in range(0, count, 3)]
    spaces = AddressSpaces(mappings, forks)
    assert all(spaces.mapping_at(f.pid, f.time % 9000 << 12, None).time == f.time for f in forks)
    assert len(spaces.mappings_at(1, None)) > 5000


def test_threads_have_names_parents_and_lifetimes():
    builder = Builder(per_cpu=False).comm(b"sh", time=1, exec=True).fork(PID, PID, tid=101, time=2)
    builder.comm(b"w\xffrk", tid=101, time=3).fork(PID, 1, tid=101, time=4, kind=4)
    session = ptcap.extract(builder.fork(101, PID, time=5).trace(b"x", queue=101).file())
    first, worker, reused = session.threads
    assert (first.pid, first.name, first.start, first.end) == (PID, "sh", None, None)
    assert (worker.pid, worker.start, worker.end) == (PID, 2, 4)
    assert worker.names == ((2, "sh"), (3, "w\udcffrk"))
    assert (reused.pid, reused.tid, reused.ppid, reused.name) == (101, 101, PID, "sh")
    assert session.streams[0].pid == PID


def test_switches_are_by_cpu_in_time_order():
    builder = (
        Builder().trace(b"x").switch(5, 30, out=True, other=6).switch(5, 20).switch(9, 1, cpu=1)
    )
    session = ptcap.extract(builder.kernel(12, pair(5, 5), time=10).file())
    assert session.switches == {
        0: [
            ContextSwitch(10, "start", 5, 5),
            ContextSwitch(20, "in", 5, 5),
            ContextSwitch(30, "out", 5, 5, 6, 6),
        ],
        1: [ContextSwitch(1, "in", 9, 9)],
    }
