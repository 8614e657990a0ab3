"""The calls of one function, against planted causes, the profile and the table of all calls."""

import json
import os
import re
import shutil
from functools import cache

import pytest

import ptcap
from ptcap import decode
from ptcap.answers.calls.naming import Wanted
from ptcap.answers.lasting_names import bare_name, lasting_name
from ptcap.decode import Function, Image
from tests.decode.programs import record
from tests.export.decoded import sessions
from tests.judges.trace_processor import query
from tests.support import build, new_python, ptcap_command, tool


@cache
def requests(count=8000):
    return record(build("answers/requests.c"), str(count))


@cache
def shapes(*flags):
    return record(build("answers/shapes.cpp", *flags))


def names(call):
    return [bare_name(function.name) for function in call.cause]


def reported(session, function, **options):
    entries = decode.profile(session, **options).functions
    return next(entry for entry in entries if entry.function == function)


def test_each_planted_call_among_millions_is_named_with_its_cause():
    session = requests(2_000_000)
    found = json.loads(ptcap_command("calls", session.path, "handle", "--json").stdout)
    causes = {call["number"]: call["cause"] for call in found["calls"]}
    assert next(iter(causes.items())) == (500_000, ["compact", "sift"])
    assert causes[1_000_000][:2] == ["refresh", "usleep"]
    assert causes[1_500_000][0] == "store"
    assert "pthread_mutex_lock" in causes[1_500_000][1]
    assert (found["time"], found["waited"]["p99"], found["cut_short"]["count"]) == (None, 0, 0)
    assert found["waited"]["total"] >= 180_000_000
    assert (found["calls"][0]["arguments"], found["calls"][0]["result"]) == (None, None)
    entry = next(e for e in decode.profile(session).functions if e.function.name == "handle")
    assert found["count"] == entry.calls == 2_000_000
    assert found["instructions"]["total"] == entry.inclusive_instructions


@pytest.mark.parametrize("size", [1 << 20, 512])
def test_every_call_is_as_the_table_of_all_calls_has_it(cut_every, size):
    cut_every(size)
    found = decode.function_calls(requests(), "handle", slowest=0, sort="instructions")
    table = decode.call_tables(requests(), only=lambda function: function.name == "handle")[0]
    calls = sorted(found.calls, key=lambda call: call.number)
    assert [(c.start, c.end, c.waited) for c in calls] == [
        *zip(table.start, table.end, table.waited, strict=True)
    ]
    counts, spread = sorted(call.instructions for call in calls), found.instructions
    assert [call.instructions for call in found.calls] == counts[::-1]
    assert [spread.min, spread.p50, spread.p90, spread.p99, spread.max] == [
        counts[rank] for rank in (0, 3999, 7199, 7919, -1)
    ]
    few = decode.function_calls(requests(), "handle", slowest=25, sort="instructions")
    assert few.calls == found.calls[:25]


def test_one_calls_tree_and_its_stretch_of_the_timeline(tmp_path):
    text = ptcap_command("calls", requests().path, "handle", "--sort", "waited").stdout
    assert re.search(r"^ +4000 +[\d,]+ +[\d.]+ m?s +refresh > usleep", text, re.M)
    text = ptcap_command("calls", requests().path, "handle", "--number", "6000").stdout
    assert re.search(r" ms +\[system call\]$", text, re.M)
    export = text.rpartition("next    ptcap ")[2].split()
    ptcap_command(*export, "-o", tmp_path / "one.pftrace")
    sql = "select name from slice where name in ('handle', 'store') and dur > 1e6 order by depth"
    assert [name for (name,) in query(tmp_path / "one.pftrace", sql)[0]] == ["handle", "store"]
    error = ptcap_command("calls", requests().path, "handle", "--number", "8001", status=2).stderr
    assert "from 1 to 8000" in error


@pytest.mark.parametrize("flags", [(), ("-O2",)])
@pytest.mark.parametrize(
    ("name", "count", "slowest", "cause"),
    [
        ("descend", 5, 1, []),
        ("folded", 10, 7, ["burn"]),
        ("work", 4, 3, ["burn"]),
        ("yielding", 3, 2, ["burn"]),
        ("throwing", 3, 2, ["__cxa_throw"]),
    ],
)
def test_calls_that_are_hard_to_count(flags, name, count, slowest, cause):
    session = shapes(*flags)
    found = decode.function_calls(session, name)
    entry = reported(session, found.function, inline=name == "folded")
    assert (found.count, found.cut_short) == (count, 0) == (entry.calls, 0)
    assert found.instructions.total == entry.inclusive_instructions
    assert found.calls[0].number == slowest
    assert [part for part in names(found.calls[0]) if part != name][:1] == cause
    for call in found.calls[:3]:
        detail = decode.call_detail(session, name, call.number)
        assert detail.call == call
        assert sum(branch.own_instructions for branch in detail.tree) == call.instructions


def test_no_wait_is_lost_at_a_synchronisation_point():
    session = record(
        tool("dd"), "if=/dev/zero", "of=/dev/null", "bs=1", "count=3000", "status=none"
    )
    found = decode.function_calls(session, "write")
    assert (found.count, found.waited.min > 0) == (3000, True)


def test_hardware_time_is_the_reports():
    session = sessions.per_cpu().session
    found = decode.function_calls(session, "work", sort="time", slowest=0)
    entry = reported(session, found.function)
    assert (found.count, found.time.total) == (entry.calls, entry.inclusive_time)
    assert found.calls[0].time == found.time.max > 0


def test_one_threads_calls():
    other = decode.function_calls(shapes(), "work").calls[0].tid
    found = decode.function_calls(shapes(), "work", tid=other)
    assert [(call.number, call.tid) for call in found.calls] == [(2, other), (1, other)]


def test_a_call_that_never_returns_stands_apart():
    found = decode.function_calls(shapes(), "leaving")
    (cut,) = found.cut_short_calls
    assert (found.count, found.cut_short, cut.number, names(cut)[0]) == (2, 1, 3, "exit")
    total = found.instructions.total + found.cut_short_instructions
    assert total == reported(shapes(), found.function).inclusive_instructions
    assert "1 more call cut short" in ptcap_command("calls", shapes().path, "leaving").stdout
    assert "0 whole calls" in ptcap_command("calls", shapes().path, "exit").stdout


def test_a_call_with_a_gap_stands_apart(tmp_path):
    copy = shutil.copytree(requests().path, tmp_path / "copy")
    os.unlink(next(m.image for m in ptcap.load(copy).mappings if "libc.so" in m.filename))
    found = decode.function_calls(ptcap.load(copy), "handle", slowest=0)
    # Eight go into the library. A gap lasts to the next PSB, and so may hide the next of them.
    assert found.cut_short >= 4
    assert found.instructions.max < 200 * found.instructions.p50
    assert all(call.is_cut_short for call in found.cut_short_calls)


def test_python_functions(tmp_path):
    script = tmp_path / "feed.py"
    script.write_text(
        "def tidy():\n    return sum(n * n for n in range(3000))\n"
        "class Parser:\n    def feed(self, n):\n        return n == 30 and tidy()\n"
        "for n in range(1, 51):\n    Parser().feed(n)\n"
    )
    found = decode.function_calls(record(new_python(), "-S", script, python=True), "Parser.feed")
    assert (found.count, found.function.kind, found.calls[0].number) == (50, "python", 30)
    assert found.calls[0].cause[0].name == "tidy"


def test_unknown_and_ambiguous_names():
    assert "nearest are work" in ptcap_command("calls", shapes().path, "wrok", status=2).stderr
    with pytest.raises(ptcap.UsageError, match="nearest are shop::Till::add"):
        decode.function_calls(shapes(), "add(char)")
    error = ptcap_command("calls", shapes().path, "add", status=2).stderr
    assert "'shop::Till::add(double)', 'shop::Till::add(int)'" in error
    for name in (
        "shop::Till::add(int)",
        "Till::add( int )",
        "add(int)",
        "Till::total",
        "shapes:total",
    ):
        assert decode.function_calls(shapes(), name).count == 1


def test_each_choice_that_is_offered_picks_one_function():
    app, library = Image("/bin/app"), Image("/lib/libz.so")
    twins = [
        Function("step", app, 16, 4),
        Function("step", app, 32, 4),
        Function("step", library, 16, 4),
    ]
    with pytest.raises(ptcap.UsageError, match=r"app:0x10, app:0x20, libz\.so:step"):
        Wanted("step").choose(twins)
    for name, twin in zip(("app:0x10", "app:0x20", "libz.so:step"), twins, strict=True):
        assert Wanted(name).choose(twins) == {twin}


@pytest.mark.parametrize(
    ("name", "lasting", "bare"),
    [
        ("parse.constprop.0.isra.0", "parse", "parse"),
        ("a::f(int) [clone .part.0] [clone .cold]", "a::f(int)", "a::f"),
        ("app::run::h0123456789abcdef.llvm.123", "app::run", "app::run"),
        ("<app::Item as core::fmt::Debug>::fmt", None, "app::Item::fmt"),
        ("void std::sort<int*>(int*, int*)", None, "std::sort"),
        ("(anonymous namespace)::Key::operator<(Key const&) const", None, "Key::operator<"),
        ("main.(*Server).handle", None, "main.Server.handle"),
        ("Parser.part", None, "Parser.part"),
    ],
)
def test_names(name, lasting, bare):
    assert (lasting_name(name), bare_name(name)) == (lasting or name, bare)
