"""A process that cannot be traced is let go, and the others are still recorded."""

import os

import pytest

from ptcap import decode
from tests.capture.software.helpers import behaviour, passes, record, record_as_native
from tests.support import tool


def ran_main(session):
    """The programs whose `main` is in the trace."""
    entries = decode.profile(session).functions
    return {entry.function.image.name for entry in entries if entry.function.name == "main"}


@pytest.mark.parametrize(
    ("first", "cause", "remedy"),
    [
        (
            ("flow.c", "recursion", "-fsanitize=address"),
            "LeakSanitizer",
            "ASAN_OPTIONS=detect_leaks=0",
        ),
        (("obstacles.c", "debugs_its_child"), "taken over by a debugger", "Intel PT"),
        (("obstacles.c", "attaches_to_its_child"), "taken over by a debugger", "Intel PT"),
        (("obstacles.c", "enters_32_bit_mode"), "32-bit code", "Intel PT"),
    ],
)
def test_the_next_command_of_a_script_is_recorded(first, cause, remedy):
    source, case, *flags = first
    script = [f'"$0" {case} && "$1" forks', behaviour(source, *flags), behaviour("tasks.c")]
    session = record_as_native(["sh", "-c", *script], problems=["unfinished"])
    (problem,) = session.problems
    assert (session.stdout, session.complete) == (b"ok\nok\n", False)
    assert cause in problem.message and remedy in problem.remedy
    assert "tasks" in ran_main(session)


def test_the_remedy_for_leak_sanitizer_works():
    env = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    assert passes([behaviour("flow.c", "-fsanitize=address"), "recursion"], env=env).complete


def test_a_debugger_is_recorded_to_its_end_without_its_subject():
    argv = [tool("strace"), "-o", os.devnull, "-e", "trace=none", behaviour("flow.c"), "recursion"]
    session = record(argv)
    assert (session.stdout, session.returncode) == (b"ok\n", 0)
    assert {problem.kind for problem in session.problems} == {"unfinished"}
    assert not any(f"(process {session.target.pid})" in p.message for p in session.problems)
    assert "flow" not in ran_main(session)


def test_restartable_sequences_are_noticed_in_each_process():
    plugin = behaviour("obstacles.c", "-DRSEQ", "-shared", "-fPIC")
    program = behaviour("flow.c", "-Wl,--no-as-needed", plugin)
    argv = ["sh", "-c", '"$0" recursion; "$0" recursion; true', program]
    session = record_as_native(argv, problems=["unfinished"] * 2)
    assert all("restartable" in problem.message for problem in session.problems)
