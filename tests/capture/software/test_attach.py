"""Attaching to a running process, and leaving it as it was."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import ptcap
from ptcap.capture.target import procfs
from tests.capture.software.helpers import address_of, behaviour, flows, running, worker
from tests.judges import perf
from tests.support import PTCAP, ptcap_command, unprivileged, wait_until


@pytest.fixture
def server():
    with running([worker(), "serve"]) as process:
        assert process.stdout.readline() == b"ready\n"
        yield process


def ask(server, line=b"\n"):
    server.stdin.write(line)
    assert server.stdout.readline() == b"ready\n"


def assert_unharmed(server):
    ask(server)
    assert procfs.status(server.pid)["TracerPid"] == "0"
    assert b"memfd" not in procfs.read(server.pid, "maps")
    assert os.sched_getaffinity(server.pid) == os.sched_getaffinity(0)
    assert (server.communicate()[0], server.returncode) == (b"ok\n", 0)


@pytest.mark.parametrize("engine", ["translate", "step"])
def test_for_a_duration(server, tmp_path, engine):
    options = ["--engine", engine, "--duration=1s", "--cpu=auto", "-o", tmp_path / "s"]
    assert "recording process" in ptcap_command("attach", *options, server.pid).stderr
    session = ptcap.load(tmp_path / "s")
    callee = address_of(worker(), "callee")
    assert sum(flow.count(callee) >= 10 for flow in flows(session)) == 2
    assert (session.complete, session.returncode) == (True, None)
    assert perf.errors(session.path / "perf.data") == []
    assert_unharmed(server)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_until_ptcap_gets_a_signal(server, tmp_path, number):
    os.mkfifo(tmp_path / "live")
    argv = [*PTCAP, "attach", "--backend=software", "--ready-file=live", server.pid]
    with running(argv, cwd=tmp_path) as attach:
        assert int((tmp_path / "live").read_text()) == server.pid
        ask(server, b"rare\n")
        attach.send_signal(number)
        assert attach.wait() == (-number if number == signal.SIGKILL else 0)
    wait_until((tmp_path / "ptcap-worker-1").exists)
    ran = flows(ptcap.load(tmp_path / "ptcap-worker-1"))
    assert ran[0].count(address_of(worker(), "rare_event")) == 1
    assert_unharmed(server)


def test_until_a_deleted_program_exits(tmp_path):
    program = Path(shutil.copy(worker(), tmp_path))
    with running([program, "serve"]) as server:
        server.stdout.readline()
        program.unlink()
        session = ptcap.attach(
            server.pid, backend="software", on_start=lambda _: server.stdin.close()
        )
        assert (server.wait(), session.returncode, session.problems) == (0, 0, [])
    assert address_of(worker(), "main") < max(a for a in flows(session)[0] if a < 1 << 32)


def test_with_a_trigger(server):
    def provoke(recording):
        assert (recording.pid, recording.backend) == (server.pid, "software")
        ask(server, b"rare\n")

    session = ptcap.attach(server.pid, backend="software", trigger="rare_event", on_start=provoke)
    assert session.problems == []
    assert address_of(worker(), "serve") < flows(session)[0][-1] < address_of(worker(), "main")
    assert_unharmed(server)


@pytest.mark.parametrize("requests", [0, 3])
def test_a_process_that_waits_in_epoll_and_has_its_own_memory_open(requests):
    def use(recording):
        for _ in range(requests):
            ask(server)
        recording.stop()

    with running([worker(), "polls_and_patches"]) as server:
        assert server.stdout.readline() == b"ready\n"
        with contextlib.suppress(ptcap.NoTraceError):
            ptcap.attach(server.pid, backend="software", on_start=use)
        assert_unharmed(server)


def test_a_stopped_process_stays_stopped(server):
    server.send_signal(signal.SIGSTOP)
    os.waitpid(server.pid, os.WUNTRACED)
    with pytest.raises(ptcap.NoTraceError, match="did not run"):
        ptcap.attach(server.pid, backend="software", on_start=ptcap.LiveRecording.stop)
    wait_until(lambda: procfs.status(server.pid)["State"].startswith("T"))
    server.send_signal(signal.SIGCONT)
    assert_unharmed(server)


def test_attaching_again_and_again_while_threads_come_and_go():
    script = 'while [ -e "$0" ] && ! read -t 0; do "$0" thousands_of_short_threads; done'
    with running(["bash", "-c", script, behaviour("tasks.c")]) as shell:
        for _ in range(3):
            ptcap.attach(shell.pid, backend="software", duration="700ms").close()
        assert set(shell.communicate()[0].split()) == {b"ok"}


def test_an_unprivileged_user_attaches_to_their_own_process(tmp_path):
    tmp_path.chmod(0o777)
    script = '"$0" busy_until_input_ends <&0 & "$@" $! && kill $!'
    attach = [
        *PTCAP,
        "attach",
        "--engine=translate",
        "--last=8K",
        "--duration=.3",
        "-o",
        tmp_path / "s",
    ]
    if (yama := Path("/proc/sys/kernel/yama/ptrace_scope")).exists() and int(yama.read_text()):
        pytest.skip("Yama lets only ancestors attach")
    with running([*unprivileged(), "bash", "-c", script, worker(), *attach]) as shell:
        assert shell.wait() == 0
    assert flows(ptcap.load(tmp_path / "s"))


def test_a_process_that_does_not_exist():
    with subprocess.Popen(["true"]) as gone:
        gone.wait()
    assert "there is no process" in ptcap_command("attach", gone.pid, status=1).stderr
