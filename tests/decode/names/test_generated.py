"""The names of code that no file holds as it ran."""

import re
from collections import Counter
from pathlib import Path

import pytest

from ptcap import decode
from tests.decode.programs import record
from tests.decode.views import calls_by_name
from tests.support import build, tool

IN_CHILD = 100  # calls of whatever is at offset 0 in the end


def program(*flags):
    return build("names/moving_code.c", *flags)


def calls_of(*argv, **options):
    session = record(*argv, **options)
    Path(f"/tmp/perf-{session.target.pid}.map").unlink(missing_ok=True)
    return calls_by_name(decode.profile(session))


def generated(tmp_path, log, *functions):
    words = [str(word) for function in functions for word in function]
    calls = calls_of(program(), log, *words, cwd=tmp_path)
    return {name: count for name, count in calls.items() if "jit_" in name and count}


@pytest.mark.parametrize("how", ["patch", "copy", "remap"])
def test_a_files_code_keeps_its_names_and_lines(how):
    session = record(program(), how)
    (leaf,) = (f for f in decode.profile(session).functions if f.function.name == "leaf")
    file = decode.open_image(session, leaf.function.image)
    assert leaf.calls == 5
    assert any(mapping.filename == "//anon" for mapping in session.mappings)
    assert file.line_at(file.address_of(leaf.function.offset)).file.endswith("moving_code.c")


@pytest.mark.parametrize("how", ["unload", "memfd"])
def test_a_library_has_its_names_and_lends_them_to_no_successor(how):
    calls = calls_of(program(), how, program("-shared", "-fPIC"))
    assert (calls["leaf"], "[anon]" in calls) == (5, True)


@pytest.mark.parametrize("log", ["live", "buffered", "jitdump"])
def test_each_function_at_an_address_has_its_own_name(tmp_path, log):
    functions = (0, 2, "jit_a", 30), (64, 3, "jit_apart", 4), (0, 5, "jit_b", 7), (0, 1, "jit_c", 2)
    expected = {"jit_a": 30, "jit_apart": 4, "jit_b": 7, "jit_c": 2 + IN_CHILD}
    assert generated(tmp_path, log, *functions) == expected


@pytest.mark.parametrize("log", ["live", "jitdump"])
def test_functions_that_never_ran_or_overlap_in_part(tmp_path, log):
    functions = (8, 9, "jit_a", 3), (8, 4, "jit_idle", 0), (8, 6, "jit_b", 5), (0, 11, "jit_c", 7)
    assert generated(tmp_path, log, *functions) == {"jit_a": 3, "jit_b": 5, "jit_c": 7 + IN_CHILD}


@pytest.mark.parametrize(("log", "names"), [("live", "ab"), ("buffered", ["a or jit_b"] * 2)])
def test_the_same_code_under_a_new_name(tmp_path, log, names):
    expected = Counter({f"jit_{names[0]}": 3}) + Counter({f"jit_{names[1]}": 5 + IN_CHILD})
    assert generated(tmp_path, log, (0, 2, "jit_a", 3), (0, 2, "jit_b", 5)) == expected


def test_a_name_that_cannot_be_told_says_so(tmp_path):
    functions = (0, 2, "jit_a", 3), (0, 4, "jit_b", 0), (0, 6, "jit_c", 5)
    assert generated(tmp_path, "buffered", *functions) == {"jit_a or jit_b or jit_c": 8 + IN_CHILD}


def test_the_tiers_of_a_javascript_function_are_one(tmp_path):
    tiers = [(16 * n, 3, f"JS:{mark}jit_f a.js:1:9", 10**n) for n, mark in enumerate("~^*")]
    other = 64, 3, "JS:~jit_f b.js:1:9", 2
    expected = {"JS:jit_f a.js:1:9": 111 + IN_CHILD, "JS:jit_f b.js:1:9": 2}
    assert generated(tmp_path, "live", *tiers, other) == expected


@pytest.mark.soak
@pytest.mark.parametrize("flag", ["--perf-basic-prof", "--perf-prof"])
def test_node(tmp_path, flag):
    script = "function fib(n) { return n < 2 ? n : fib(n - 1) + fib(n - 2) } fib(18)"
    flags = [flag, "--interpreted-frames-native-stack", "--no-opt"]
    calls = calls_of(tool("node"), *flags, "-e", script, cwd=tmp_path)
    assert [count for name, count in calls.items() if re.match(r"\w+:\W?fib ", name)] == [8361]
