"""`ptcap extract`, `info`, `maps` and `verify`."""

import gzip
import json
import os
import pty
import signal
import subprocess
import sys

import pytest

import ptcap
from ptcap.cli import _progress
from tests.reader.builder import PID, TRUNCATED, Builder, psb_block, string, traces
from tests.support import PTCAP, ptcap_command


@pytest.fixture
def lossy(tmp_path):
    builder = Builder().mmap2(0x1000, 0x3000, b"/\x1b[2J\xff").mmap2(0x2000, 0x1000, "/new", time=5)
    builder.trace(psb_block(1), flags=TRUNCATED).trace(psb_block(2))
    return ptcap.extract(builder.file(), tmp_path / "lossy").path


def test_extract_names_the_session_and_the_next_step(tmp_path):
    (tmp_path / "perf.data").write_bytes(Builder().trace(psb_block(1)).file())
    for number in (1, 2):
        done = ptcap_command("extract", "perf.data", cwd=tmp_path)
        assert f"ptcap report ptcap-perf-{number}\n" in done.stdout
    assert ptcap_command("verify", tmp_path / "ptcap-perf-2").stdout.endswith("is whole\n")


@pytest.mark.parametrize("name", ["-", "/dev/stdin"])
def test_extract_reads_a_pipe(name, tmp_path):
    data = gzip.compress(Builder().trace(b"abc").file())
    arguments = "extract", name, "-o", tmp_path / "out", "--json"
    done = ptcap_command(*arguments, input=data, text=False, errors=None)
    assert json.loads(done.stdout)["streams"][0]["size"] == 3
    assert traces(ptcap.load(tmp_path / "out")) == {0: b"abc"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_extract_leaves_nothing(number, tmp_path):
    command = [*PTCAP, "extract", "-", "-o", tmp_path / "out"]

    def heed():
        signal.signal(number, signal.SIG_DFL)

    with subprocess.Popen(command, stdin=subprocess.PIPE, preexec_fn=heed) as process:
        process.stdin.write(Builder().trace(bytes(1 << 20)).pipe())  # more than a pipe holds
        process.stdin.flush()
        process.send_signal(number)
        assert process.wait() == 128 + number
    assert not list(tmp_path.iterdir())


def test_info_and_verify_show_a_loss_with_its_fix(lossy):
    for text in (
        ptcap_command("info", lossy).stdout,
        ptcap_command("verify", lossy, status=1).stdout,
    ):
        assert "truncated: the buffer of CPU 0 filled, and trace was lost at byte 200\n" in text
        assert "fix: record with a larger --buffer-size" in text
        assert "incomplete" in text
        assert "/\\x1b[2J\\xff" in text
    assert json.loads(ptcap_command("info", lossy, "--json").stdout)["complete"] is False


def test_verify_fails_on_damage_and_on_overflow(tmp_path):
    trace = psb_block(1) + b"\x02\xf3" + psb_block(2) + b"\x02\xf3"
    session = ptcap.extract(Builder().trace(trace).file(), tmp_path / "out")
    report = json.loads(ptcap_command("verify", session.path, "--json", status=1).stdout)
    assert (report["complete"], report["damaged"], report["overflows"]) == (False, False, 2)
    assert [(p["kind"], p["stream"]) for p in report["problems"]] == [("overflow", "trace/cpu0.pt")]
    session.streams[0].path.write_bytes(trace[:-2])
    assert (
        "cut-file: trace/cpu0.pt has 402" in ptcap_command("verify", session.path, status=1).stdout
    )


def test_info_does_not_flood(tmp_path):
    builder = Builder(per_cpu=False)
    for tid in range(1, 201):
        builder.trace(b"x" * tid, queue=tid, flags=TRUNCATED)
    path = ptcap.extract(builder.file(), tmp_path / "out").path
    text = ptcap_command("info", path).stdout
    assert text.count("\n") < 30
    assert "tid200.pt" in text
    assert ptcap_command("info", "--all", path).stdout.count(".pt") == 200


def test_maps(lossy):
    rows = [line.split() for line in ptcap_command("maps", lossy).stdout.splitlines()]
    assert rows[1] == [str(PID), "1000-4000", "r-xp", "0", "-", "/\\x1b[2J\\xff"]

    def found(*options):
        listed = json.loads(ptcap_command("maps", lossy, "--json", "--pid", PID, *options).stdout)
        return [(entry["addr"], entry["pgoff"]) for entry in listed]

    assert found() == [(0x1000, 0), (0x2000, 0), (0x3000, 0x2000)]
    assert found("--time", 4, "--address", "0x2800") == [(0x1000, 0)]
    assert "process 9" in ptcap_command("maps", lossy, "--pid", 9, status=1).stderr
    assert "hex" in ptcap_command("maps", lossy, "--address", "main", status=2).stderr


def test_info_imports_no_parser(lossy):
    done = ptcap_command("info", lossy, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    assert "ptcap.reader.session.directory" in done.stderr
    assert "ptcap.reader.perfdata.framing" not in done.stderr


def test_progress_shows_only_on_a_terminal(monkeypatch):
    with _progress.progress("work") as update:
        assert update is None
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stderr, open(screen, "rb", buffering=0) as shown:
        monkeypatch.setattr(sys, "stderr", stderr)
        monkeypatch.setattr(_progress, "DELAY", 0)
        monkeypatch.setenv("TERM", "xterm")
        with _progress.progress("work") as update:
            update(1024, 4096)
            assert b"[######------------------]  25%  1 KiB of 4 KiB" in shown.read(999)
        assert shown.read(999) == b"\r\x1b[K"


def test_only_a_known_backend_is_called_hardware(lossy):
    manifest = lossy / "session.json"
    manifest.write_text(manifest.read_text().replace('"backend": null', '"backend": "emulator"'))
    assert "hardware" not in ptcap_command("info", lossy).stdout


@pytest.mark.parametrize("vendor", [b"ptcap", b"GenuineIntel"])
def test_an_extracted_software_trace_is_called_one(tmp_path, vendor):
    builder = Builder().trace(psb_block(1))
    builder.features[9] = string(vendor + b",6,0,0")
    text = ptcap_command("info", ptcap.extract(builder.file(), tmp_path / "out").path).stdout
    assert ("software trace, not Intel PT hardware" in text) == (vendor == b"ptcap")
