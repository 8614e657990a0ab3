"""Streams that are valid but rare, or damaged in a way that can pass for valid."""

import pytest

from ptcap import decode
from ptcap.export import export
from tests.decode.listings import Scene
from tests.decode.sessions import ALDER_LAKE, SKYLAKE
from tests.decode.views import assert_views_agree
from tests.judges import assert_same_flow, libipt, libipt_packets, perf

PSB = "0282" * 8


@pytest.mark.parametrize("branch", ["ret", "jmp *%rax", "call *%rax", "jz a"])
def test_any_branch_that_needs_the_trace_can_end_it_without_an_address(tmp_path, branch):
    scene = Scene(f"a: nop; b: {branch}; c: nop; d: syscall")
    session = scene.session(tmp_path / "s", "psb tip_pge:a tip_pgd tip_pge:c tip_pgd")
    assert scene.story(session) == "a b c d"
    assert not assert_views_agree(session).gaps
    assert libipt.before_error(session) == [scene.labels["a"], scene.labels["b"]]
    if branch != "jz a":  # which Intel's manual allows, and perf does not
        copy = export("perf", session, tmp_path / "copy").path
        theirs = perf.instructions(copy / "perf.data", "--symfs", copy / "root")
        assert_same_flow(decode.addresses(session), theirs)


@pytest.mark.parametrize("model", [ALDER_LAKE, SKYLAKE])
@pytest.mark.parametrize("tma", ["02731234010000", "02731234000002"])
def test_a_reserved_bit_in_a_tma_is_damage_but_on_a_server(tmp_path, model, tma):
    scene = Scene("a: jz c; b: jz a; c: jz a; d: syscall")
    packets = f"psb:a tsc:9 raw:{tma} tnt:T tnt:n psb:d tip_pgd"
    session = scene.session(tmp_path / "s", packets, model=model)
    assert scene.story(session) == "<bad-packet> d"
    (bad,) = (packet for packet in decode.packets(session) if packet.kind == "bad")
    assert (bad.offset, 0, "error") in libipt_packets.decode(session.streams[0].data)


WHOLE = ["19" + "11" * 7, "02c388" + "11" * 8, "cd" + "11" * 8, "02a3" + "11" * 6, "0f10", PSB]
CUT = [packet[:end] for packet in WHOLE for end in range(2, len(packet), 2)]


def test_a_packet_that_is_cut_short_does_not_hide_the_psb_after_it(tmp_path, cut_every):
    scene = Scene("a: jz a; b: syscall")
    run = "psb:a tsc:500 tnt:n tip_pgd"
    packets = " ".join([run, *(f"raw:{cut} {run}" for cut in [*CUT, PSB + "9901"])])
    session = scene.session(tmp_path / "s", packets)
    for size in (100, 1 << 20):
        cut_every(size)
        assert scene.story(session) == " <bad-packet> ".join(["a b"] * (len(CUT) + 2))
        assert {event.time for event in decode.blocks(session)} == {500}
    bad = [packet.size for packet in decode.packets(session) if packet.kind == "bad"]
    assert bad == [len(cut) // 2 for cut in CUT]


@pytest.mark.parametrize("after", [PSB + "0223", PSB + PSB + "0223", PSB[:-4], PSB[:-2]])
def test_a_whole_packet_may_end_as_a_psb_begins(tmp_path, after):
    session = Scene("nop").session(tmp_path / "s", f"psb raw:1911111102820282{after}")
    kinds = [packet.kind for packet in decode.packets(session)]
    assert (kinds[3], "bad" in kinds) == ("TSC", False)


def test_a_return_to_an_unknown_caller_has_run(tmp_path):
    scene = Scene("a: nop; b: nop; c: nop; d: ret; e: syscall")
    session = scene.session(tmp_path / "s", "psb:a tnt:T psb:e tip_pgd")
    assert scene.story(session) == "a b c d <unknown-return> e"
    (gap,) = assert_views_agree(session).gaps
    assert (gap.address, gap.instructions) == (scene.labels["d"], 4)
    assert libipt.before_error(session) == [scene.labels[name] for name in "abcd"]


@pytest.mark.parametrize("size", [1 << 20, 20])
def test_a_psb_in_another_mode_is_a_gap_there(tmp_path, cut_every, size):
    cut_every(size)
    scene = Scene("a: jz c; b: hlt; c: nop; d: .byte 0x40; e: nop; f: jz a; g: syscall")
    packets = f"psb:a tnt:T raw:{PSB} mode:0:2 fup:d psbend tnt:n tip_pgd"
    session = scene.session(tmp_path / "s", packets)
    assert scene.story(session) == "a c <mismatch> d e f g"
    assert libipt.before_error(session) == [scene.labels[name] for name in "ac"]


def test_the_mode_may_change_during_an_overflow(tmp_path):
    scene = Scene("a: .byte 0x40; b: nop; c: syscall")
    session = scene.session(tmp_path / "s", "psb ovf mode:0:2 fup:a tip_pgd")
    assert scene.story(session) == "<overflow> a b c"
