"""A cursor, wherever it is sent, against the views that go from start to end."""

import random

import pytest

import ptcap
from ptcap import decode
from ptcap.decode.stacks import cursor
from tests.decode.machine import Machine
from tests.decode.per_cpu import replay
from tests.decode.programs import counted, program, record
from tests.decode.pt_model import Habits
from tests.decode.stacks.recordings import switching

HABITS = Habits(returns_across_psb=True, psb_period=64)
SESSIONS = {
    "threads": lambda _: counted(),
    "fibers": lambda _: switching("switch by jump"),
    "per CPU": lambda path: replay(path, 1, False),
    "gaps": lambda path: Machine(1, HABITS, ("overflows", "interrupts")).run(6000).session(path),
}


def stack_at(table, count):
    rows = (row for row in range(len(table)) if table.start[row] <= count < table.end[row])
    return [table.functions[table.function[row]] for row in rows][::-1]


@pytest.mark.parametrize("kind", SESSIONS)
def test_any_position_has_its_instruction_and_its_stack(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(cursor, "PIECE_SIZE", 200)
    session, chance = SESSIONS[kind](tmp_path / "s"), random.Random(1)
    flows, tables = decode.addresses(session), decode.call_tables(session)
    place = decode.Cursor(session)
    for table in chance.choices(tables, k=25):
        flow = flows[table.tid]
        count = chance.randrange(2, len(flow))
        place.seek(decode.Position(table.tid, count))
        stack = place.stack(sources=False)
        assert [frame.function for frame in stack] == stack_at(table, count)
        assert (stack[0].place.address, stack[0].function) == (flow[count], place.function)
        assert place.step(-2) and place.step()
        assert place.position == (table.tid, count - 1)
        assert place.instruction.address == flow[count - 1]
        assert place.end() == (table.tid, len(flow))


def test_it_steps_over_every_instruction_and_gap(tmp_path, monkeypatch):
    monkeypatch.setattr(cursor, "PIECE_SIZE", 200)
    session = SESSIONS["gaps"](tmp_path / "s")
    events = list(decode.instructions(session))
    place, met, gaps = decode.Cursor(session), [], set()
    place.seek(place.end())
    assert place.instruction is None
    while place.step(-1):
        met.append(place.instruction[:4])
        gaps |= {place.gap.instructions} if place.gap else set()
    assert met[::-1] == [event[:4] for event in events if not isinstance(event, decode.Gap)]
    assert gaps == {e.instructions for e in events if isinstance(e, decode.Gap)} - {len(met)}
    assert len(gaps) > 10


def test_its_end_is_that_of_the_history():
    session = record(program("crashes.c"), "store")
    place = decode.Cursor(session)
    assert not place.step(10**12)
    assert place.stack() == decode.history(session)[0].stack


def test_a_position_that_the_trace_lacks_is_refused():
    place = decode.Cursor(counted())
    for count in (-1, place.end().instructions + 1):
        with pytest.raises(ptcap.UsageError, match="has no position"):
            place.seek(count)
    with pytest.raises(ptcap.UsageError, match="no thread 1"):
        place.seek(decode.Position(1, 0))
    assert place.position.instructions == 0
