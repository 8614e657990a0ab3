"""What every export shares: its output, its options and its command."""

import json
import os
import re

import pytest

import ptcap
from ptcap.export import export
from ptcap.reader.session.staging import remove
from ptcap.units import parse_size
from tests.export.decoded.sessions import CENSUS, record
from tests.export.raw import sessions
from tests.reader.builder import Builder, psb_block
from tests.support import ptcap_command


@pytest.fixture
def session(tmp_path):
    return ptcap.extract(Builder().trace(psb_block(1)).file(), tmp_path / "session")


def test_force_replaces_only_a_file_or_an_export(session, tmp_path):
    export("perf", session, tmp_path / "out")
    with pytest.raises(ptcap.OutputError, match="force=True"):
        export("ptxed", session.path, tmp_path / "out")
    exported = export("ptxed", session.path, tmp_path / "out", force=True)
    assert tmp_path / "out/cpu0.pt" in exported.files
    assert not (tmp_path / "out/perf.data").exists()
    (tmp_path / "mine").mkdir()
    os.mkfifo(tmp_path / "fifo")
    for name in ("mine", "fifo", "session", ".", "session/maps.json", "session/trace/cpu0.pt"):
        with pytest.raises(ptcap.OutputError):
            export("perf", session, tmp_path / name, force=True)
    assert sorted(os.listdir(tmp_path)) == ["fifo", "mine", "out", "session"]


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        (("svg", 1), {}, "choose from perfetto"),
        (("perf", 2), {}, "one session, not 2"),
        (("lcov", 0), {}, "not 0"),
        (("perf", 1), {"min_duration": "1us"}, "does not take min_duration=; it is for perfetto"),
        (("folded", 1), {"jobs": 0}, "1 or more"),
    ],
)
def test_bad_usage_is_refused(arguments, options, words, session, tmp_path):
    with pytest.raises(ptcap.UsageError, match=words):
        export(arguments[0], [session] * arguments[1], tmp_path / "out", **options)


def test_the_command_names_its_output_and_how_to_open_it(session, tmp_path):
    text = ptcap_command("export", "perf", "session/", cwd=tmp_path).stdout
    assert "perf script -i session-perf/perf.data --symfs session-perf/root" in text
    done = ptcap_command("export", "ptxed", session.path, "-o", tmp_path / "out", "--json")
    assert str(tmp_path / "out/cpu0.options") in json.loads(done.stdout)["files"]
    assert "directory" in ptcap_command("export", "perf", session.path, "-o-", status=2).stderr


def test_a_single_file_can_go_to_standard_output(tmp_path):
    session, flows = sessions.recorded("rewrite")
    lines = ptcap_command("export", "folded", session.path, "-o-", cwd=tmp_path).stdout.splitlines()
    assert sum(int(line.split()[-1]) for line in lines) == sum(map(len, flows.values()))
    assert not list(tmp_path.iterdir())


def test_a_failed_export_leaves_no_directories(session, tmp_path):
    with pytest.raises(ptcap.SessionError, match=r"preset=.coverage"):
        export("libxdc", session, tmp_path / "new/deeper/out")
    assert os.listdir(tmp_path) == ["session"]


def test_under_sudo_new_directories_belong_to_the_user(session, tmp_path, monkeypatch):
    given = []
    monkeypatch.setenv("SUDO_UID", "1234")
    monkeypatch.setenv("SUDO_GID", "1234")
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(os, "chown", lambda path, *_, **__: given.append(path))
    export("perf", session, tmp_path / "new/out")
    assert tmp_path / "new" in given
    assert tmp_path not in given


def test_a_pipe_as_the_output_points_to_standard_output(session, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(ptcap.OutputError, match="`-o -`"):
        export("folded", session, tmp_path / "fifo")


@pytest.mark.parametrize("format", ["folded", "perfetto", "lcov", "perf", "lldb", "ptxed"])
def test_a_huge_export_is_announced_with_its_size_before_it_is_written(
    format, tmp_path, monkeypatch
):
    session, told = record(CENSUS, "-O2", "family").session, []

    def warn(message):
        assert not sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
        told.append(parse_size(re.search("about (.*?);", message)[1]))

    export(format, session, tmp_path / "out", warn=warn)
    assert not told
    remove(tmp_path / "out")
    monkeypatch.setattr("ptcap.export._exporter.HUGE", 100)
    exported = export(format, session, tmp_path / "out", warn=warn)
    assert told == [pytest.approx(sum(file.stat().st_size for file in exported.files), rel=0.4)]
