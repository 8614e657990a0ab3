"""Non-local exits and switches of stack, against the stacks that the programs know they have."""

import json
import re
import shutil
from collections import Counter

import pytest

import ptcap
from ptcap import decode
from ptcap.decode.following import SessionContext
from tests.decode.programs import record
from tests.decode.stacks.recordings import switching
from tests.decode.views import assert_views_agree, stacks_of, tree_of
from tests.support import build, ptcap_command

OURS = {"fiber_main", "plain", "catching", "saving"}
EXITS = ["exceptions", "nearest longjmp", "any longjmp", "longjmp after alloca", "sigaltstack"]
SWITCHES = ["swapcontext", "longjmp between stacks", "switch by return", "switch by jump"]


@pytest.fixture
def without_pointers(monkeypatch):
    """As a processor would have traced it."""
    monkeypatch.setattr(SessionContext, "pointer_file", lambda *_: None)


def probed(session):
    return stacks_of(session, "probe", OURS.__contains__)


def printed(session):
    return session.stdout.decode().splitlines()


@pytest.mark.parametrize("case", EXITS + SWITCHES)
def test_every_stack_is_the_programs_own(cut_every, case):
    session = switching(case)
    assert probed(session) == printed(session)
    profile = decode.profile(session)
    assert not profile.guesses
    cut_every(1)
    assert tree_of(decode.profile(session)) == tree_of(profile)


def test_stacks_that_are_copied_to_the_same_place():
    """Two that wait at the same address and depth look alike, until their returns differ."""
    session = switching("copied stacks")
    pairs = list(zip(probed(session), printed(session), strict=True))
    assert all(ours.split()[-1] == own.split()[-1] for ours, own in pairs)
    assert sum(ours == own for ours, own in pairs) > 0.9 * len(pairs)


def test_the_stepper_notes_the_same():
    session = switching("switch by jump", 6, engine="step")
    assert probed(session) == printed(session)


def test_fibers_that_move_between_threads():
    session = switching("threads")
    assert Counter(probed(session)) == Counter(printed(session))
    assert not decode.profile(session).guesses
    alone = Counter()
    for thread in decode.profile(session).threads:
        paths = tree_of(decode.profile(session, tid=thread.tid))
        alone.update({path: calls for path, (calls, _) in paths.items() if path[-1] == "probe"})
    assert {path[0] for path in alone} == {"fiber_main"}
    assert alone.total() == len(printed(session))


def test_a_snapshot_keeps_its_stack_pointers():
    session = switching("swapcontext", last="16K")
    found = probed(session)[-20:]
    assert len(found) == 20
    assert all(map(str.endswith, printed(session)[-20:], found))
    assert not ptcap_command("verify", session.path, "--json").stderr


def test_goroutines_have_the_stacks_that_go_gives_them():
    session = record(build("stacks/goroutines.go"))
    # Go's own leave out the wrappers that its `go` statements make.
    ours = stacks_of(session, "main.probe", re.compile(r"main\.(?!main\.func)").match)
    wrong = Counter(ours) - Counter(printed(session))
    assert len(ours) == len(printed(session))
    # Goroutines whose stacks were moved can look alike, and that depends on the scheduler.
    assert wrong.total() <= len(ours) // 10 * bool(decode.profile(session, tree=False).guesses)


@pytest.mark.parametrize("case", ["exceptions", "nearest longjmp"])
def test_call_sites_alone_find_the_frame_under_recursion(without_pointers, case):
    assert probed(switching(case)) == printed(switching(case))
    assert bool(decode.profile(switching(case)).guesses) == (case != "exceptions")


@pytest.mark.parametrize("case", ["any longjmp", *SWITCHES])
def test_call_sites_alone_stay_bounded_and_say_that_they_guess(without_pointers, case):
    session = switching(case)
    found = probed(session)
    assert [stack.split()[-1] for stack in found] == [s.split()[-1] for s in printed(session)]
    assert max(len(stack.split()) for stack in found) < 30
    assert decode.profile(session).guesses


def test_call_sites_alone_tell_fibers_that_differ(without_pointers):
    session = record(build("decode/unwinding.cpp", "-O2", "-static"), "contexts")
    roots = [root.function.name for root in assert_views_agree(session).roots]
    assert sorted(roots) == ["_start", "coroutine"]


def test_commands_say_when_a_stack_is_a_guess(tmp_path):
    """A processor's trace has no stack pointers, and nor has one whose file of them is gone."""
    source = switching("swapcontext").path
    assert "guess" not in ptcap_command("report", source).stdout
    session = ptcap.load(shutil.copytree(source, tmp_path / "s"))
    session.streams[0].path.with_suffix(".sp").unlink()
    assert "call stacks are a guess in" in ptcap_command("report", session.path).stdout
    assert "(a guess, up to #" in ptcap_command("history", session.path).stdout
    (thread,) = json.loads(ptcap_command("history", session.path, "--json").stdout)["threads"]
    assert any(frame["is_guess"] for frame in thread["stack"])
