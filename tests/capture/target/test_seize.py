"""Attaching to a process, some of whose threads are not the program's or not ours to trace."""

import os
import subprocess
import sys

import pytest

import ptcap
from ptcap.capture.target import procfs
from tests.capture.hardware.rig import CPU, kinds, process
from tests.capture.software.helpers import running, worker
from tests.support import build, ptcap_command, wait_until


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("software", []),
        ("perf", []),
        ("direct", []),
        ("direct", ["--last", "32K", "--trigger", "main"]),
    ],
)
def test_the_kernels_own_threads_are_passed_over(rig, options):
    program = build("hardware/io_ring.c")
    if subprocess.run([program], stdin=subprocess.DEVNULL, capture_output=True).returncode != 7:
        pytest.skip("io_uring is not allowed here")
    with process([program]) as target:
        assert len(os.listdir(f"/proc/{target.pid}/task")) == 2
        assert procfs.threads(target.pid) == [target.pid]
        rig.run("--cpu", CPU, "--duration", "300ms", *options, target.pid, verb="attach")
    session = ptcap.load(rig.output)
    assert kinds(session) <= {"trigger-missed"}
    assert session.streams


def test_no_thread_is_recorded_if_one_has_another_tracer(tmp_path):
    with running([worker(), "serve"]) as server:
        assert server.stdout.readline() == b"ready\n"
        *others, taken = procfs.threads(server.pid)
        code = f"from ptcap.capture.target.ptrace import seize; seize({taken}, 0); input()"
        with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as other:
            wait_until(lambda: procfs.status(taken)["TracerPid"] != "0")
            options = ["--backend=software", "--duration=1s", "-o", tmp_path / "s"]
            try:
                refusal = ptcap_command("attach", *options, server.pid, status=1).stderr
            finally:
                other.terminate()
        assert str(other.pid) in refusal
        assert [procfs.status(tid)["TracerPid"] for tid in others] == ["0"] * len(others)
        assert (server.communicate()[0], server.returncode) == (b"ok\n", 0)
