"""Processes that outlive the target are named, get their CPUs back, and can be waited for."""

import os
import signal
import subprocess

import psutil
import pytest

import ptcap
from tests.capture.hardware.rig import CPU, CPUS, kinds, two_cpus
from tests.support import build, wait_until

every_backend = pytest.mark.parametrize("backend", ["software", "perf", "direct"])


def daemon(rig):
    return [build("hardware/daemon.c"), "/" if rig.backend == "software" else rig.pmu.fed(CPU)]


@every_backend
def test_a_daemon_is_named_and_unpinned(rig):
    two_cpus()
    with rig.start("--cpu", CPU, "--", *daemon(rig)) as running:
        pid = int(running.stdout.readline())
        assert running.wait() == 7
        assert os.sched_getaffinity(pid) == set(CPUS)
        said = running.communicate(b"\n")[1].decode()
    session = ptcap.load(rig.output)
    assert (session.complete, kinds(session)) == (False, {"left-running"})
    assert f"ran on untraced: {pid} (" in said
    assert "fix: pass --wait-all" in said
    assert "--cpu all" in said


@every_backend
def test_wait_all_records_until_the_last_has_ended(rig):
    with rig.start("--cpu", CPU, "--wait-all", "--", *daemon(rig)) as running:
        pid = int(running.stdout.readline())
        with pytest.raises(subprocess.TimeoutExpired):
            running.wait(0.5)
        running.communicate(b"\n")
    session = ptcap.load(rig.output)
    assert (running.returncode, session.problems) == (7, [])
    assert next(thread.end for thread in session.threads if thread.tid == pid)
    if rig.backend == "software":
        functions = ptcap.decode.profile(session).functions
        assert [found.calls for found in functions if found.function.name == "serve"] == [10]


@pytest.mark.parametrize("backend", ["software", "direct"])
def test_ctrl_c_ends_the_wait(rig):
    with rig.start("--cpu", CPU, "--wait-all", "--", *daemon(rig)) as running:
        pid = int(running.stdout.readline())
        os.killpg(running.pid, signal.SIGINT)
        running.wait()
        assert psutil.pid_exists(pid)
    assert kinds(ptcap.load(rig.output)) == {"left-running"}


@pytest.mark.parametrize("backend", ["software", "direct"])
def test_a_process_that_daemonises_after_an_attach(rig):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(["sh", "-c", 'read _; exec "$@"', "sh", *daemon(rig)], **pipes) as target:
        with rig.start("--cpu", CPU, target.pid, verb="attach") as running:
            wait_until(rig.ready.exists)
            target.stdin.write(b"\n")
            pid = int(target.stdout.readline())
            assert f"untraced: {pid} (".encode() in running.communicate()[1]
        assert os.sched_getaffinity(pid) == set(CPUS)


def test_a_timeout_ends_the_wait_in_the_library():
    reading, writing = os.pipe()
    command = [build("hardware/daemon.c"), "/"]
    options = {"backend": "software", "wait_all": True, "timeout": 2}
    session = ptcap.run(command, stdin=reading, stdout=subprocess.DEVNULL, **options)
    os.close(reading), os.close(writing)
    assert session.timed_out


def test_no_hint_without_cause(rig):
    rig.backend = "software"
    assert "--cpu all" not in rig.run("true").stderr
    assert "--cpu all" not in rig.run("--cpu", "all", "sh", "-c", ": | :").stderr
