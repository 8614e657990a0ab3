"""Planted regressions in optimised builds, and the gate."""

import json
import os
import shutil

import pytest

import ptcap
from ptcap import decode
from tests.answers.page.reading import words
from tests.decode.programs import record
from tests.support import build, ptcap_command


def diff(*arguments, status=0):
    return json.loads(ptcap_command("diff", *arguments, "--json", status=status).stdout)


def test_a_regression_in_cpp_is_found_whatever_the_program_is_called(tmp_path):
    program = shutil.copy(build("answers/words.cpp", "-O3", "-DREGRESSED"), tmp_path / "words-2")
    old, new = words(), record(program, repeatable=True)
    found = diff(old.path, new.path)
    first = found["functions"][0]
    assert first["name"].startswith("words::is_new(")
    assert "clone" not in first["name"]
    assert (first["status"], first["calls"]) == ("new", {"old": 0, "new": 500})
    statuses = {entry["name"]: entry["status"] for entry in found["functions"]}
    assert (statuses["words::count(int)"], statuses["words::tidy(int)"]) == ("kept", "vanished")
    assert found["system_calls"]["new"] - found["system_calls"]["old"] == 500
    for side, session in (("old", old), ("new", new)):
        own = sum(entry["instructions"][side] for entry in found["functions"])
        assert own == found["instructions"][side] == decode.profile(session).instructions


def test_a_regression_in_rust_is_found_whatever_its_hashes():
    old = record(build("answers/totals.rs", "-Cmetadata=old"), repeatable=True)
    new = record(build("answers/totals.rs", "-Cmetadata=new", "--cfg=regressed"), repeatable=True)
    functions = decode.diff_costs(old, new).functions
    assert (functions[0].name, functions[0].status) == ("totals::total", "kept")
    assert functions[0].instructions.percent > 1000
    make = next(entry for entry in functions if entry.name == "totals::make")
    assert (make.calls, make.instructions.difference) == ((1, 1), 0)


def test_under_counts_what_the_profile_has_for_that_function():
    sessions = words(), words("-DREGRESSED")
    found = decode.diff_costs(*sessions, under="count")
    entries = [
        next(e for e in decode.profile(session).functions if "words::count" in e.function.name)
        for session in sessions
    ]
    assert [*found.instructions] == [entry.inclusive_instructions for entry in entries]
    assert found.system_calls.difference == 500
    assert "main" not in [entry.name for entry in found.functions]
    with pytest.raises(ptcap.UsageError, match=f"'tidy' ran in {sessions[1].path}"):
        decode.diff_costs(*sessions, under="tidy")


def test_the_gate():
    old, new = words().path, words("-DREGRESSED").path
    assert diff(old, new, "--fail-above", "2%", status=1)["passed"] is False
    assert diff(old, new, "--under", "count", "--fail-above", "100000%")["passed"] is True
    assert "passed" in ptcap_command("diff", new, old, "--fail-above", "0%").stdout
    assert "no function changed" in ptcap_command("diff", old, old, "--fail-above", "0").stdout
    assert "percentage" in ptcap_command("diff", old, new, "--fail-above", "nan", status=2).stderr


def test_an_incomplete_session_passes_no_gate(tmp_path):
    window = record(build("answers/words.cpp", "-O3"), last="8k")
    damaged = shutil.copytree(words().path, tmp_path / "damaged")
    os.truncate(ptcap.load(damaged).streams[0].path, 5000)
    for path in (window.path, damaged):
        done = ptcap_command("diff", words().path, path, "--fail-above", "50%", status=1)
        assert "incomplete" in done.stderr
