"""`ptcap history`, and what `ptcap run` prints after a crash."""

import json
import signal

import pytest

import ptcap
from ptcap import decode
from ptcap.cli._crash_site import crash_lines
from tests.decode.listings import Scene
from tests.decode.programs import counted, marked_line, overflowed, program, record
from tests.decode.sessions import PID, TSC
from tests.support import PROGRAMS, ptcap_command


def names(thread):
    return [frame.function.name for frame in thread.stack]


def test_a_fault_has_its_stack_its_lines_and_its_instruction():
    session = record(program("crashes.c"), "store")
    (thread,) = json.loads(ptcap_command("history", session.path, "--json", "-n", 3).stdout)[
        "threads"
    ]
    source = str(PROGRAMS / "decode/crashes.c")
    assert [(frame["function"], frame["file"], frame["line"]) for frame in thread["stack"][:3]] == [
        (name, source, marked_line("crashes.c", name)) for name in ("store", "inner", "outer")
    ]
    assert (thread["stack"][-1]["function"], thread["is_stack_whole"]) == ("_start", True)
    assert thread["interrupted"]["text"] == "mov dword ptr [rax], 1"
    assert len(thread["steps"]) == 3
    assert thread["steps"][-1]["text"] == f"call {thread['steps'][-1]['target']['address']:#x}"
    assert thread["steps"][-1]["target"]["function"] == "store"


@pytest.mark.parametrize(
    ("how", "stack", "branch", "address"),
    [
        ("smash", ["smash", "inner", "outer", "main"], "ret", 0x414141414141),
        ("wild", ["inner", "outer", "main"], "call", 0x41414141),
    ],
)
def test_a_jump_to_nowhere_keeps_the_stack_that_led_to_it(how, stack, branch, address):
    session = record(program("crashes.c"), how)
    (thread,) = decode.history(session, sources=False)
    assert names(thread)[: len(stack) + 1] == ["[unmapped]", *stack]
    assert (thread.steps[-1].text.split()[0], thread.steps[-1].target.address) == (branch, address)
    assert not decode.profile(session).gaps


def test_run_prints_the_crash_by_itself(tmp_path):
    command = "run", "--backend", "software", "-o", tmp_path / "s", program("crashes.c"), "smash"
    said = ptcap_command(*command, status=128 + signal.SIGSEGV).stderr
    assert "-> [unmapped] 0x414141414141" in said
    assert said.index("#1 ") < said.index(" smash+") < said.index(" inner+") < said.index(" main+")


@pytest.mark.parametrize(("how", "was_seen"), [("store", True), ("abort", False), ("wild", False)])
def test_the_thread_that_crashed_is_the_one_shown(how, was_seen):
    session = record(program("crashes.c"), how, "among threads", cpu="all")
    assert session.target.signalled_tid == session.threads[-1].tid
    if not was_seen:
        session.crash.tid = session.crash.registers = session.crash.code = None
    said = "\n".join(crash_lines(session))
    assert said.count("innermost first") == 1
    assert " outer+" in said
    assert ("only the likeliest" in said) != was_seen


def test_the_middle_of_a_deep_stack_is_left_out():
    said = "\n".join(crash_lines(overflowed()))
    assert " frames ..." in said
    assert said.count("recurse+") < 20
    assert " _start+" in said


@pytest.mark.parametrize("count", [1, 50, 5000])
def test_the_last_instructions_are_the_end_of_the_flow(count):
    flows = decode.addresses(counted())
    threads = decode.history(counted(), count=count, every_instruction=True, sources=False)
    assert {t.tid: [step.place.address for step in t.steps] for t in threads} == {
        tid: flow[-count:].tolist() for tid, flow in flows.items()
    }


def test_threads_traced_from_their_start_have_whole_stacks():
    assert [t.is_stack_whole for t in decode.history(counted(), sources=False)] == [True] * 4


def test_only_the_tail_is_decoded():
    session = record(
        "/bin/sh", "-c", "i=0; while [ $i -lt 999 ]; do i=$((i+1)); done; kill -SEGV $$"
    )
    totals = []
    (end,) = decode.history(
        session, tail=1 << 16, sources=False, progress=lambda _, t: totals.append(t)
    )
    (whole,) = decode.history(session, tail=None, sources=False)
    assert max(totals) <= 1 << 16 < session.streams[0].size / 3
    assert (end.is_stack_whole, whole.is_stack_whole) == (False, True)
    assert end.steps == whole.steps
    assert names(end) == names(whole)[: len(end.stack)]
    assert (
        "outer frames may be missing" in ptcap_command("history", session.path, "--tail=64K").stdout
    )


@pytest.mark.parametrize("flags", [(), ("-static",), ("-s",)])
def test_a_snapshot_that_reaches_the_entry_point_has_a_whole_stack(flags):
    session = record(program("crashes.c", *flags), "store", last="1M")
    assert decode.profile(session).gaps.counts == {"window": 1}
    assert [t.is_stack_whole for t in decode.history(session, sources=False)] == [True]


def two_threads_on_a_cpu(directory, as_snapshot=False):
    """The second, whose birth is on record, runs after the first."""
    scene = Scene("a: jmp *%rax; b: syscall")
    options = {"config": TSC, "per_cpu": True, "switch_mode": 2, "snapshot": as_snapshot}
    recording = scene.recording(directory, **options)
    recording.thread(PID + 1, time=5).switch(0, 10, PID, out=False).switch(0, 30, PID, out=True)
    recording.switch(0, 31, PID + 1, out=False)
    later = f" raw:{'0282' * 8} tsc:40 fup:a psbend tip:a" * 8
    packets = scene.packets(f"psb tsc:20 tip_pge:b tip_pgd tsc:40 tip_pge:a{later} tip:b tip_pgd")
    return recording.trace(packets, cpu=0, announce=not as_snapshot).session()


@pytest.mark.parametrize("as_snapshot", [False, True])
def test_a_window_may_hide_frames_of_any_thread_in_it(tmp_path, as_snapshot):
    _, second = decode.history(two_threads_on_a_cpu(tmp_path / "s", as_snapshot))
    assert (second.tid, second.is_stack_whole) == (PID + 1, not as_snapshot)


def test_threads_before_the_tail_are_not_denied(tmp_path):
    session = two_threads_on_a_cpu(tmp_path / "s")
    assert [thread.tid for thread in decode.history(session, tail=200)] == [PID + 1]
    assert "are left out" in ptcap_command("history", session.path, "--tail=200").stdout
    with pytest.raises(ptcap.UsageError, match="is not in the last 200"):
        decode.history(session, tid=PID, tail=200)
    with pytest.raises(ptcap.UsageError, match="holds nothing"):
        decode.history(session, tail=0)
