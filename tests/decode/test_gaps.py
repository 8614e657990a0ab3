"""What cannot be decoded is a gap with its place and its cause, and decoding goes on."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptcap import decode
from ptcap.decode import model
from ptcap.decode.stacks import thread_stack
from ptcap.elf import Elf
from ptcap.reader.perfdata import writer
from tests.decode.listings import BASE, Scene
from tests.decode.machine import Machine
from tests.decode.pt_model import Habits
from tests.decode.sessions import BROADWELL, PID, SKYLAKE, TRUNCATED, Recording
from tests.decode.views import assert_views_agree, tree_of
from tests.support import build, ptcap_command

SCENE = """
    Main: call Outer; main2: syscall; main3: jmp Main
    Outer: call Inner; outer2: ret
    Inner: jz inner3; inner2: call *%rax; inner3: ret
    Spin: jmp Spin
    Garbage: nop; .byte 0x06
    Thunk: call thunk3; thunk2: jmp thunk2; thunk3: ret
    Kernel: nop; kernel2: iretq
"""
UP_TO_THE_CALL = "Main Outer Inner inner2"
BACK = "inner3 outer2 main2"


@pytest.mark.parametrize(
    ("packets", "story"),
    [
        ("tnt:n tip:0x9000 tnt:T tip:0x9010 tip:inner3", f"{UP_TO_THE_CALL} <missing-code> {BACK}"),
        ("tnt:n tip:Garbage tip:inner3", f"{UP_TO_THE_CALL} Garbage <bad-instruction> {BACK}"),
        ("tnt:n tip:Spin tnt:T tip:inner3", f"{UP_TO_THE_CALL} Spin <mismatch> {BACK}"),
        ("tnt:n ovf fup:inner3", f"Main Outer Inner <overflow> {BACK}"),
        ("tnt:n ovf tip_pge:inner3", f"Main Outer Inner <overflow> {BACK}"),
        ("tnt:n raw:02ff tnt:T psb:inner3", f"Main Outer Inner <bad-packet> {BACK}"),
        ("tip:inner3", f"Main Outer <mismatch> {BACK}"),
        ("tnt:Tn tip:inner3", f"Main Outer Inner <mismatch> {BACK}"),
        (
            "tnt:T ovf fup:inner3 tnt:T tip:inner3",
            f"Main Outer Inner <overflow> inner3 <unknown-return> {BACK}",
        ),
    ],
)
def test_decoding_resumes_with_the_stack(tmp_path, packets, story):
    scene = Scene(SCENE)
    session = scene.session(tmp_path / "s", f"psb:Main {packets} tip:outer2 tip:main2 tip_pgd")
    assert scene.story(session) == story
    tree = tree_of(assert_views_agree(session))
    assert tree["Main",] == (1, 2)
    assert tree["Main", "Outer"] == (1, 2)


@pytest.mark.parametrize(("model", "bits"), [(BROADWELL, "tnt:T"), (SKYLAKE, "tnt_64:9:1")])
def test_a_tip_that_may_have_been_deferred_is_no_place_to_resume(tmp_path, model, bits):
    scene = Scene(SCENE)
    packets = f"psb:Main tnt:n tip:0x9000 {bits} tip:Inner tip:Spin fup:main2 tip_pgd tip_pge:main2"
    session = scene.session(tmp_path / "s", f"{packets} tip_pgd", model=model)
    assert scene.story(session) == f"{UP_TO_THE_CALL} <missing-code> main2"


def test_a_loop_without_an_exit_is_a_gap_however_often_it_is_met(tmp_path):
    session = Scene(SCENE).session(tmp_path / "s", "psb:Spin tnt:T " * 500)
    profile = assert_views_agree(session)
    assert (profile.instructions, profile.gaps.counts) == (500, {"mismatch": 500})


@pytest.mark.parametrize(
    ("filling", "kind", "most"), [(b"\0", "missing-code", 0), (b"\x90", "mismatch", 1 << 20)]
)
def test_code_without_branches_is_not_followed_for_ever(tmp_path, filling, kind, most):
    recording = Recording(tmp_path / "s").code(BASE, filling * (2 << 20))
    profile = decode.profile(recording.trace(Scene("a: nop").packets("psb:a tnt:T")).session())
    assert (profile.instructions, profile.gaps.counts) == (most, {kind: 1})


def test_a_gap_says_where_it_is_and_every_report_says_so(tmp_path):
    scene = Scene(SCENE)
    before, after = scene.packets("psb:Main tsc:500 tnt:n tip:0x9004"), scene.packets("tnt:T")
    session = scene.recording(tmp_path / "s").code(0x9000, 0x100).trace(before + after).session()
    (gap,) = decode.profile(session).gaps
    assert gap == (
        "missing-code",
        PID,
        PID,
        "trace/tid100.pt",
        len(before),
        0x9004,
        "//anon",
        500,
        4,
    )
    assert list(decode.coverage(session).gaps) == [gap]
    for view in (decode.calls, decode.blocks, decode.instructions):
        assert [event for event in view(session) if isinstance(event, decode.Gap)] == [gap]

    assert "missing-code: 1 gap, in //anon" in ptcap_command("report", session.path).stdout
    (error,) = json.loads(ptcap_command("report", session.path, "--json").stdout)["errors"]
    assert error == gap._asdict() | {"message": str(gap)}
    assert f"gap: {gap}" in ptcap_command("history", session.path).stdout


def test_an_overflow_counts_in_verify(tmp_path):
    session = Scene(SCENE).session(tmp_path / "s", "psb:Main ovf fup:Main ovf")
    assert (
        json.loads(ptcap_command("verify", session.path, "--json", status=1).stdout)["overflows"]
        == 2
    )
    assert "overflow: the processor's" in ptcap_command("report", session.path).stdout


def test_lost_trace_is_a_gap_and_starts_the_stack_again(tmp_path):
    scene = Scene(SCENE)
    recording = scene.recording(tmp_path / "s").trace(
        scene.packets("psb:Main tnt:n"), flags=TRUNCATED
    )
    session = recording.trace(scene.packets("tnt:T psb:Inner tnt:T")).session()
    assert scene.story(session) == "Main Outer Inner <lost> Inner"
    assert ("Inner",) in tree_of(assert_views_agree(session))
    assert "truncated: " in ptcap_command("report", session.path).stdout


def test_a_trace_that_starts_mid_stack_finds_its_callers(tmp_path):
    session = Scene(SCENE).session(tmp_path / "s", "psb:inner3 tip:outer2 tip:main2 tip_pgd")
    assert not decode.history(session)[0].is_stack_whole
    tree = tree_of(assert_views_agree(session))
    assert tree == {
        ("Main",): (0, 1),
        ("Main", "Outer"): (0, 1),
        ("Main", "Outer", "Inner"): (0, 1),
    }


def test_a_clock_that_is_driven_to_its_end(tmp_path):
    scene = Scene("a: syscall")
    packets = scene.packets(f"psb tsc:{2**56 - 1} tip_pge:a tip_pgd")
    session = scene.recording(tmp_path / "s").trace(packets, reference=2**64 - 1).session()
    assert scene.story(session) == "a"


def test_the_kernel_has_its_saved_code_and_names(tmp_path):
    scene, kernel = Scene("Main: syscall; syscall"), Elf.open(build("decode/parser.c", "-no-pie"))
    start, code = kernel.segments[0].vaddr, kernel.segments[0].filesz
    recording = scene.recording(tmp_path / "s", kernel=True)
    recording.origin.kcore, recording.origin.kallsyms = tmp_path / "kcore", tmp_path / "kallsyms"
    at = kernel.offset_of(start)
    recording.origin.kcore.write_bytes(
        kernel.data[:at] + b"\x90\x48\x0f\x07" + kernel.data[at + 4 :]
    )
    recording.origin.kallsyms.write_text(f"{start:x} T entry_SYSCALL_64\n")
    who, place = writer.SampleId(-1, 0, 0, 0, 1), {"addr": start, "size": code, "pgoff": start}
    recording.add(writer.mmap2(who, **place, filename=b"[kernel.kallsyms]_text"))
    packets = scene.packets(f"psb:Main tip:{start} tip:{BASE + 2} tip_pgd")
    tree = tree_of(assert_views_agree(recording.trace(packets).session()))
    assert tree == {("Main",): (1, 2), ("Main", "entry_SYSCALL_64"): (1, 2)}


def test_a_pip_shows_that_a_move_to_cr3_ran(tmp_path):
    scene = Scene("a: mov %rax, %cr3; b: syscall")
    packets = "psb:a pip:0x1000:0 ovf fup:a pip:0x2000:0 tip_pgd"
    assert scene.story(scene.session(tmp_path / "s", packets)) == "a <overflow> a b"


def test_a_retpoline_is_a_tail_call_and_pops_the_processors_stack(tmp_path):
    scene = Scene(SCENE)
    session = scene.session(tmp_path / "s", "psb:Main tnt:n tip:Thunk tip:Inner tnt:TTTT tip_pgd")
    assert scene.story(session) == f"{UP_TO_THE_CALL} Thunk thunk3 Inner inner3 {BACK}"
    assert tree_of(assert_views_agree(session))["Main", "Outer", "Inner", "Inner"] == (1, 2)


def test_kernel_code_nests_under_what_it_interrupted(tmp_path):
    packets = (
        "psb:Main fup:Inner tip:Kernel tip:Inner tnt:TTT tip:Kernel tip:main3 fup:Main tip_pgd"
    )
    session = Scene(SCENE).session(tmp_path / "s", packets, kernel=True)
    tree = tree_of(assert_views_agree(session))
    assert tree["Main", "Outer", "Inner", "Kernel"] == tree["Main", "Kernel"] == (1, 2)
    assert (tree["Main",], tree["Main", "Outer", "Inner"]) == ((1, 3), (1, 2))


def test_mappings_apply_from_their_time(tmp_path):
    scene = Scene("a: nop; b: syscall")
    recording = scene.recording(tmp_path / "s").code(BASE, b"\x0f\x05", time=200)
    recording.add(writer.comm(writer.SampleId(PID, PID, 300, 0, 1), b"next", exec=True))
    runs = " ".join(f"tsc:{time} tip_pge:a tip_pgd" for time in (199, 200, 300))
    assert (
        scene.story(recording.trace(scene.packets(f"psb {runs}")).session())
        == "a b a <missing-code>"
    )


def test_thousands_of_versions_of_a_page(tmp_path):
    scene = Scene("a: syscall")
    recording, runs = scene.recording(tmp_path / "s"), []
    for version in range(1, 2001):
        recording.code(BASE, b"\x90" * (version % 50) + b"\x0f\x05", time=version)
        runs.append(f"tsc:{version} tip_pge:a tip_pgd")
    profile = decode.profile(recording.trace(scene.packets(" ".join(["psb", *runs]))).session())
    assert (profile.instructions, bool(profile.gaps)) == (2000 + 40 * sum(range(50)), False)


def test_limits_keep_the_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(model, "KEPT_GAPS", 3)
    monkeypatch.setattr(thread_stack, "MAX_DEPTH", 5)
    packets = "psb:Inner " + "tnt:n tip:Inner ovf fup:Inner " * 20
    session = Scene(SCENE).session(tmp_path / "s", packets)
    profile = decode.profile(session)
    assert (len(list(profile.gaps)), profile.gaps.counts) == (3, {"overflow": 20})
    assert profile.instructions == 40
    assert (
        max(event.depth for event in decode.calls(session) if isinstance(event, decode.Enter)) == 4
    )


@pytest.fixture(scope="module")
def machine():
    events = ("interrupts", "transactions", "power", "overflows")
    return Machine(5, Habits(True, True, mtc=True, cyc=True, psb_period=200), events).run(1500)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 1 << 20), st.binary(max_size=4)), min_size=1, max_size=20))
def test_damage_anywhere_leaves_the_views_in_agreement(tmp_path_factory, machine, damage):
    data = bytearray(machine.tracer.data)
    for position, junk in damage:
        data[position % len(data) : position % len(data) + 2] = junk
    session = machine.recording(tmp_path_factory.mktemp("damaged") / "s").trace(data).session()
    assert assert_views_agree(session).instructions
