"""The native engine against the plain one, and its columns against its events."""

from collections import Counter

import pytest

import ptcap
from ptcap import decode
from ptcap.decode.following import SessionContext
from tests.decode.machine import Machine
from tests.decode.programs import counted
from tests.decode.pt_model import Habits
from tests.decode.stacks import oracle
from tests.decode.stacks.recordings import switching
from tests.decode.views import calls_by_name

EVENTS = ("interrupts", "transactions", "overflows")


def assert_as_the_oracle(session):
    ours = [
        (event.instructions, event.depth, event.function, getattr(event, "called", None))
        for event in decode.calls(session)
        if not isinstance(event, decode.Gap)
    ]
    assert ours == oracle.events_of(session)
    return ours


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.soak) for n in range(4, 100))]
)
def test_random_branches(tmp_path, cut_every, seed):
    session = Machine(seed, Habits(), EVENTS * (seed % 2)).run(8000).session(tmp_path / "s")
    inclusive, depths, began = Counter(), Counter(), {}
    for instructions, _, function, called in assert_as_the_oracle(session):
        depths[function] += -1 if called is None else 1
        if called is not None and depths[function] == 1:
            began[function] = instructions
        elif not depths[function]:
            inclusive[function] += instructions - began[function]
    cut_every(200)
    flat, whole = decode.profile(session, tree=False), decode.profile(session)
    assert flat.functions == whole.functions
    # A caller that is found late also includes what ran before.
    found_late = {node.function for _, node in whole.walk() if not node.calls}
    for entry in flat.functions:
        assert entry.inclusive_instructions >= inclusive[entry.function]
        assert entry.inclusive_instructions == inclusive[entry.function] or entry[0] in found_late


@pytest.mark.parametrize("has_pointers", [True, False])
@pytest.mark.parametrize(
    "case", ["longjmp after alloca", "sigaltstack", "longjmp between stacks", "switch by jump"]
)
def test_real_exits_and_switches(monkeypatch, case, has_pointers):
    if not has_pointers:
        monkeypatch.setattr(SessionContext, "pointer_file", lambda *_: None)
    assert len(assert_as_the_oracle(switching(case))) > 1000


def test_a_profile_without_a_tree_says_so():
    with pytest.raises(ptcap.UsageError, match="tree=True"):
        decode.profile(counted(), tree=False).roots  # noqa: B018


def rows_of(table):
    columns = table.function, table.depth, table.start, table.end
    return [(table.functions[f], *rest) for f, *rest in zip(*columns, strict=True)]


def test_the_columns_are_the_events():
    expected, open_rows = {}, []
    for event in decode.calls(counted()):
        rows = expected.setdefault(event.tid, [])
        if isinstance(event, decode.Enter):
            parent = next((row for tid, row in reversed(open_rows) if tid == event.tid), -1)
            open_rows.append((event.tid, len(rows)))
            rows.append((event.function, event.depth, event.instructions, parent))
        else:
            index = max(n for n, (tid, _) in enumerate(open_rows) if tid == event.tid)
            row = open_rows.pop(index)[1]
            rows[row] = (*rows[row][:3], event.instructions, rows[row][3])
    assert expected == {
        table.tid: [
            (*row, parent) for row, parent in zip(rows_of(table), table.parent, strict=True)
        ]
        for table in decode.call_tables(counted())
    }


@pytest.mark.parametrize(
    ("options", "keeps"),
    [
        ({"only": lambda f: f.name == "fibonacci"}, lambda f, *_: f.name == "fibonacci"),
        ({"least": 100}, lambda f, depth, start, end: end - start >= 100),
        ({"deepest": 3}, lambda f, depth, *_: depth < 3),
        ({"between": (500, 900)}, lambda f, depth, start, end: start <= 900 and end >= 500),
    ],
)
def test_filters_keep_just_what_they_should(options, keeps):
    tables = decode.call_tables(counted(), **options)
    assert sum(map(len, tables))
    for table, whole in zip(tables, decode.call_tables(counted()), strict=True):
        assert rows_of(table) == [row for row in rows_of(whole) if keeps(*row)]
        for row, parent in enumerate(table.parent):
            assert parent < 0 or table.start[parent] <= table.start[row] <= table.end[parent]


def test_a_suspended_call_goes_on_in_a_later_row():
    session = switching("swapcontext")
    (table,) = decode.call_tables(session, only=lambda function: function.name == "plain")
    called = [row for row, flags in enumerate(table.flags) if flags & table.CALLED]
    assert len(called) == calls_by_name(decode.profile(session))["plain"] < len(table)
    assert called == [row for row, earlier in enumerate(table.continues) if earlier < 0]
    assert all(table.flags[row] & table.SUSPENDED for row in table.continues if row >= 0)
