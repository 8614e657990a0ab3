"""The calls that took or returned a value."""

import json

import pytest

import ptcap
from ptcap import decode
from ptcap.cli import _value_calls
from tests.capture.software.helpers import behaviour, record
from tests.support import build, ptcap_command


@pytest.fixture(scope="module")
def freed():
    return record([behaviour("deaths.c"), "use_after_free"], values=["malloc", "free"])


@pytest.fixture(scope="module")
def handed():
    return record([build("answers/handed_over.c")], values=["copy", "take", "scale"])


def summary(calls):
    return [(c.function, c.took, c.returned, c.stack[1].function.name) for c in calls]


def test_history_says_who_freed_the_pointer_that_was_used(freed):
    pointer = int(freed.stdout, 16)
    (found,) = json.loads(ptcap_command("history", freed.path, "--json").stdout)["crash"]["values"]
    assert found["value"] == pointer
    stacks = [[frame["function"] for frame in call["stack"][:2]] for call in found["calls"]]
    assert stacks == [["malloc", "use_after_free"], ["free", "drop"]]
    said = ptcap_command("history", freed.path, "--value", found["held_in"], "-n", 1).stdout
    assert (f"free({pointer:#x})" in said, "malloc(" in said) == (True, False)


def test_a_pointer_inside_a_block_finds_the_calls_of_its_start():
    program = build("answers/inside_blocks.c", "-O0")
    session = record([program], values=["malloc", "calloc", "realloc", "free"])
    small, zeros, grown, large = (int(word, 16) for word in session.stdout.split())
    said = ptcap_command("history", session.path).stdout
    assert "at offset 5,000 inside the last recorded block that held it, of 1,048,576 bytes" in said
    assert f"free({large:#x})" in said
    for start, size in (small, 40), (zeros, 300), (grown, 5000):
        last, beyond = (
            _value_calls.as_json(_value_calls.ask(session, hex(start + offset), 4, None))
            for offset in (size - 1, size)
        )
        assert last["inside_block"] == {"start": start, "size": size}
        assert (last["value"], last["calls"][-1]["result"]) == (start + size - 1, start)
        assert (beyond["inside_block"], beyond["calls"]) == (None, [])


def test_a_second_free_shows_the_first():
    session = record([behaviour("deaths.c"), "double_free"], values="free")
    said = ptcap_command("history", session.path).stdout
    assert "(argument 1 of free at the crash)" in said
    assert said.count(f"free({int(session.stdout, 16):#x})") == 2


def test_a_pointer_is_followed_across_threads_and_as_a_string(handed):
    expected = [("copy", False, True, "main"), ("take", True, False, "work")]
    assert summary(decode.calls_with_value(handed, int(handed.stdout, 16))) == expected
    by_text = decode.calls_with_value(handed, "handed over")
    assert summary(by_text) == [("copy", True, True, "main"), expected[1]]
    assert by_text[1].tid == handed.threads[1].tid


@pytest.mark.parametrize("number", [-7, 0, 29_992])
def test_each_call_is_found_at_its_own_place(handed, number):
    (table,) = decode.call_tables(handed, only=lambda f: f.name == "scale", tid=handed.target.pid)
    (call,) = decode.calls_with_value(handed, number + 0.5)
    assert (call.arguments, call.returned) == ((number,), True)
    assert call.position.instructions == table.start[number + 7]
    assert decode.calls_with_value(handed, number) == [
        decode.ValueCall(**vars(call) | {"took": True, "returned": False})
    ]


def test_what_cannot_be_asked_is_refused(freed):
    assert decode.calls_with_value(freed, 1 << 70) == []
    assert "not a number" in ptcap_command("history", freed.path, "--value", "x", status=2).stderr
    with pytest.raises(ptcap.UsageError, match="no recorded values"):
        decode.calls_with_value(record(["/bin/true"]), 1)
