"""Finding a process by name, and keeping psutil out of a plain run."""

import contextlib
import os
import shutil
import subprocess
import sys
import uuid

import pytest

import ptcap
from ptcap.capture.target import processes
from tests.support import ptcap_command


@contextlib.contextmanager
def echoing(*command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, **pipes) as process:
        exchange(process)
        yield process


def exchange(process):
    process.stdin.write(b"\n")
    assert process.stdout.readline() == b"\n"


@pytest.fixture
def cat(tmp_path):
    """Its name is longer than the kernel keeps."""
    return shutil.copy("/bin/cat", tmp_path / f"cat-{uuid.uuid4().hex}")


def test_a_name_finds_the_one_process(cat):
    with echoing(cat) as server:
        assert processes.find(str(cat)) == server.pid
        session = ptcap.attach(
            cat.name, backend="software", on_start=lambda live: (exchange(server), live.stop())
        )
    assert (session.target.pid, session.target.argv) == (server.pid, [str(cat)])


def test_several_are_listed_and_none_is_an_error(cat):
    with echoing(cat) as first, echoing(cat, "-u") as second:
        said = ptcap_command("attach", cat.name, status=2).stderr
    assert f"2 processes are named {cat.name}" in said
    assert all(f" {process.pid} (/" in said for process in (first, second))
    assert "no process is named" in ptcap_command("attach", cat.name, status=1).stderr


def test_a_script_goes_by_its_own_name(tmp_path):
    script = tmp_path / f"{uuid.uuid4().hex}.py"
    script.write_text("print(input()); open(0).read()")
    with echoing(sys.executable, "-u", script) as server, echoing("cat", "-", script):
        assert processes.find(script.name) == server.pid


@pytest.mark.parametrize("process", [0, -1, "", "0", 2**31])
def test_a_bad_id_is_refused(process):
    with pytest.raises(ptcap.UsageError, match="not a process id"):
        ptcap.attach(process)


def test_a_plain_run_needs_no_psutil(tmp_path):
    (tmp_path / "psutil.py").write_text("raise SystemExit(9)")
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    ptcap_command("run", "--backend=software", "-o", tmp_path / "s", "sh", "-c", ": | :", env=env)


def test_the_idle_cpu_is_the_least_loaded_of_those_allowed(monkeypatch):
    monkeypatch.setattr("ptcap.capture.host.machine.online_cpus", lambda: [0, 1, 4, 5])
    monkeypatch.setattr("psutil.cpu_percent", lambda *_, **__: [0, 90, 10, 50])
    assert processes.idlest_cpu({1, 4, 5}) == 4
