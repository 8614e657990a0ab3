"""perf decodes the export to the instructions that ran."""

import pytest

import ptcap
from ptcap.export import export
from tests.export.raw import sessions
from tests.judges import perf
from tests.reader.builder import TRUNCATED, Builder, psb_block, traces
from tests.support import corpus, tool


def decoded(exported):
    return perf.instructions(exported.path / "perf.data", "--symfs", exported.path / "root")


@pytest.mark.parametrize(
    ("arguments", "preset"),
    [(["family"], None), (["rewrite"], None), (["patch"], None), ([], "coverage")],
)
def test_a_software_session(arguments, preset, tmp_path):
    session, flows = sessions.recorded(*arguments, preset=preset)
    assert decoded(export("perf", session, tmp_path / "out")) == flows


@pytest.mark.parametrize("cpu_wide", [False, True])
def test_a_per_cpu_session_without_its_strangers(cpu_wide, tmp_path):
    session, flows = sessions.per_cpu(cpu_wide)
    exported = export("perf", session, tmp_path / "out")
    assert decoded(exported) == flows
    assert not sessions.names_the_stranger(exported)


def test_the_printed_command_shows_symbols(tmp_path):
    tool("perf")
    exported = export("perf", sessions.recorded("rewrite")[0], tmp_path / "-o; it's")
    text = sessions.shell(exported.command)
    assert " generate_and_call+" in text
    assert "trace error" not in text


def test_a_loss_is_passed_on(tmp_path):
    first, second = psb_block(1, 203), psb_block(2, 205)
    session = ptcap.extract(Builder().trace(first, flags=TRUNCATED).trace(second).file())
    exported = export("perf", session, tmp_path / "out")
    again = ptcap.extract(exported.path / "perf.data")
    assert (traces(again), again.problems) == ({0: first + second}, session.problems)
    assert "incomplete" in exported.notes[0]
    assert any("Lost trace data" in line for line in perf.errors(exported.path / "perf.data"))


def test_names_cannot_leave_the_tree_or_take_each_others_place(tmp_path):
    builder = Builder().trace(psb_block(1))
    for number, name in enumerate(["/a", "/../../b", "/ptcap/1-b", "/c/../a"], 1):
        builder.mmap2(number << 12, 4096, name)
    root = tmp_path / "sysroot"
    for name in ("a", "b", "ptcap/1-b", "c/d"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    exported = export("perf", ptcap.extract(builder.file(), sysroot=root), tmp_path / "in/out")
    again = ptcap.extract(exported.path / "perf.data", sysroot=exported.path / "root")
    assert [m.image.read_text() for m in again.mappings] == ["a", "b", "ptcap/1-b", "a"]
    assert [path.name for path in (tmp_path / "in").iterdir()] == ["out"]


def test_perf_finds_the_same_ptwrites_in_real_samples(tmp_path):
    original = corpus() / "pt-aux-samples-5.5.data"
    exported = export("perf", ptcap.extract(original), tmp_path / "out")
    ours, theirs = (
        list(perf.script(path, "--itrace=w", "--fields=ip,synth"))
        for path in (exported.path / "perf.data", original)
    )
    ours, payloads = (
        [line.split()[:5] for line in lines if "payload" in line] for lines in (ours, theirs)
    )
    assert len(payloads) == 85_859
    assert ours == payloads
