"""Crashes of which the trace has little."""

import pytest

import ptcap
from tests.debugger.driving import check
from tests.support import build, ptcap_command


def crashed(how):
    return ptcap.run(
        [build("debugger/traceless.c", "-O0", "-w"), how], backend="software", core=True
    )


@pytest.mark.parametrize("how", ["null", "handled"])
def test_a_call_of_a_null_pointer_has_its_callers_and_their_variables(how):
    start = check(
        crashed(how),
        (
            "bt",
            r" 0x0+ in \?\? \(\)\n#\d+ [^\n]* call \(callback=0x0, kept=6\).* main ",
        ),
        "frame function main",
        ("print local", "= 5\n"),
        "tbreak call",
        ("reverse-continue", r"callback\(\);"),
        ("continue", "received signal SIGSEGV"),
    )
    assert "Variables are known here" in start and "leaves no trace" not in start
    assert ("Try bt, reverse-stepi" in start) == (how == "null")


def test_a_recursion_with_no_condition_is_said_to_be_missing():
    session = crashed("recursion")
    assert "leaves no trace" in check(session)
    assert "leaves no trace" in ptcap_command("history", session.path).stdout
