import json
import os
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

import ptcap
from ptcap.elf import demangle
from ptcap.export import export
from tests.export.decoded import sessions
from tests.export.decoded.sessions import CENSUS, SHAPES, record
from tests.export.raw.sessions import shell
from tests.support import build, tool

RELOCATABLE = "-O2 -Wl,--emit-relocs"


@pytest.fixture
def bolt(monkeypatch):
    """Put BOLT's programs on the PATH, under the names that its manual uses."""
    folder = Path(shutil.which("llvm-bolt") or tool("llvm-bolt-19")).resolve().parent
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


def converted(exported):
    """perf2bolt's own profile, and how often it has each function entered."""
    log = shell(exported.command)
    assert re.search(r"mismatching disassembled function contents: 0\b", log), log
    assert re.search(r"involving unknown regions: 0\b", log), log
    fdata, entries = Path(f"{exported.path}.fdata"), Counter()
    for *_, name, offset, _, count in map(str.split, fdata.read_text().splitlines()):
        entries[demangle(name.partition("/")[0])] += int(count) * (offset == "0")
    return fdata, entries


@pytest.mark.parametrize(
    ("source", "flags", "scene"),
    [
        (CENSUS, RELOCATABLE, "family"),
        (CENSUS, "-O0 -no-pie -Wl,--emit-relocs", "deep"),
        (SHAPES, f"{RELOCATABLE} -no-pie", ""),
    ],
)
def test_bolt_optimises_with_the_programs_own_counts(source, flags, scene, bolt, tmp_path):
    session, counters = record(source, flags, scene)
    exported = export("bolt", session, tmp_path / "the out")
    assert exported.notes == []
    fdata, entries = converted(exported)
    called = {name: count for name, count in counters.items() if name != "handle"}  # by the kernel
    assert {name: entries[name] for name in called} == called

    options = ["--reorder-blocks=ext-tsp", "--split-functions", "--dyno-stats"]
    command = ["llvm-bolt", build(source, *flags.split()), "--data", fdata, "-o", tmp_path / "new"]
    log = subprocess.check_output([*command, *options], text=True, stderr=subprocess.STDOUT)
    assert re.search(r"reordering modified layout of [1-9]", log), log
    assert "invalid" not in log
    assert json.loads(subprocess.check_output([tmp_path / "new", scene])) == counters


def test_as_much_flows_out_of_each_block_as_into_it(bolt, tmp_path):
    session, counters = record(CENSUS, RELOCATABLE, "family")
    fdata, _ = converted(export("bolt", session, tmp_path / "out"))
    command = ["llvm-bolt", build(CENSUS, *RELOCATABLE.split()), "--data", fdata, "-o", os.devnull]
    options = ["--print-cfg", "--print-only=classify.*,work.*,descend.*"]
    graphs = subprocess.check_output([*command, *options], text=True, stderr=subprocess.STDOUT)
    blocks = re.findall(r"^  Exec Count : (\d+)\n(?:  .*\n)*?  Successors: (.*)", graphs, re.M)
    assert len(blocks) > 10
    assert str(counters["classify"]) in [count for count, _ in blocks]
    for count, successors in blocks:
        assert sum(map(int, re.findall(r"count: (\d+)", successors))) == int(count), graphs


@pytest.mark.parametrize("run", ["crash", "per-cpu"])
def test_other_recordings_convert(run, bolt, tmp_path):
    session, counters = sessions.RUNS[run]()
    exported = export("bolt", session, tmp_path / "out")
    assert "--emit-relocs" in exported.notes[0]
    shell(exported.command)
    rows = map(str.split, Path(f"{exported.path}.fdata").read_text().splitlines())
    entries = sum(int(row[7]) for row in rows if row[4].startswith("leaf/") and row[5] == "0")
    assert entries == counters["leaf"]


def test_a_snapshot_converts(bolt, tmp_path):
    _, entries = converted(export("bolt", sessions.snapshot(), tmp_path / "out"))
    assert entries["leaf"] == sessions.reported(sessions.snapshot(), "calls")["leaf"]


def test_the_busiest_program_is_the_default(tmp_path):
    command = [tool("env"), build(CENSUS, "-O2"), "long"]
    session = ptcap.run(command, stdout=subprocess.PIPE)
    exported = export("bolt", session, tmp_path / "out")
    assert re.search(r"of \S+/census, which ran more than \S+/env;", exported.notes[0])
    assert "libc.so" in export("bolt", session, tmp_path / "libc", binary="libc").command
    assert "is stripped" in export("bolt", session, tmp_path / "env", binary="env").notes[0]


def test_generated_code_is_refused(tmp_path):
    with pytest.raises(ptcap.SessionError, match="no ELF file for //anon; choose a program"):
        export("bolt", sessions.scripted(tmp_path / "s"), tmp_path / "out")
