"""Signals, job control and failures: each ends in a session, with nothing left behind."""

import os
import shutil
import signal
import subprocess

import psutil
import pytest

import ptcap
from tests.capture.hardware.rig import (
    CPU,
    both_backends,
    kinds,
    packets,
    steps,
    streams,
)
from tests.support import missing, tool, unprivileged, wait_until

TRACE, LATER = packets(60_001), packets(3001, 1)
only_perf = pytest.mark.parametrize("backend", ["perf"])


def started(rig, *afterwards):
    """ptcap and its target, once all of TRACE is fed and the target is waiting for a line."""
    pmu = rig.feed(TRACE)
    target = steps("until", pmu.fed(CPU), "ask", "", *rig.appending(LATER), *afterwards)
    running = rig.start("--cpu", CPU, "--buffer-size", "16K", "--", *target)
    running.stdout.readline()
    (process,) = [p for p in psutil.Process(running.pid).children(True) if p.name() == "steps"]
    return running, process


@pytest.mark.parametrize(
    ("backend", "send", "number"),
    [
        ("perf", os.killpg, signal.SIGINT),
        ("perf", os.killpg, signal.SIGHUP),
        ("perf", os.kill, signal.SIGTERM),
        ("direct", os.killpg, signal.SIGINT),
    ],
)
def test_a_signal_ends_in_a_whole_session(rig, send, number):
    running, target = started(rig)
    with running:
        send(running.pid, number)
        assert running.wait() in (128 + number, -number)
    session = ptcap.load(rig.output)
    assert streams(session) == {CPU: TRACE}
    assert (session.complete, session.returncode) == (True, -number)
    assert not target.is_running()


@both_backends
def test_ctrl_z_and_fg_lose_nothing(rig):
    running, target = started(rig)
    with running:
        os.killpg(running.pid, signal.SIGTSTP)
        assert os.WIFSTOPPED(os.waitpid(running.pid, os.WUNTRACED)[1])
        wait_until(lambda: target.status() == psutil.STATUS_STOPPED)
        os.killpg(running.pid, signal.SIGCONT)
        running.communicate(b"\n")
    assert running.returncode == 0
    assert streams(ptcap.load(rig.output)) == {CPU: TRACE + LATER}


@both_backends
def test_killing_ptcap_leaves_a_session_and_no_perf(rig):
    running, _ = started(rig)
    with running:
        running.kill()
        wait_until(lambda: not rig.processes())
    assert streams(ptcap.load(rig.output)) == {CPU: TRACE}


@both_backends
def test_killing_the_supervisor_leaves_no_perf_and_a_way_to_recover(rig):
    running, target = started(rig)
    with running:
        target.parent().kill()
        _, said = running.communicate(b"\n")
        wait_until(lambda: not rig.processes())
    kept = rig.directory / "ptcap-unfinished-1"
    assert (running.returncode, f"`ptcap extract {kept}`".encode() in said) == (125, True)
    session = ptcap.extract(kept)
    assert (session.backend, kinds(session)) == (rig.backend, {"unfinished"})
    assert streams(session)[CPU].startswith(TRACE[:-16384])


@only_perf
def test_when_perf_dies_what_it_wrote_is_kept(rig):
    running, _ = started(rig, "end", 7)
    with running:
        rig.perf().kill()
        _, said = running.communicate(b"\n")
    session = ptcap.load(rig.output)
    assert (running.returncode, session.complete) == (7, False)
    assert b"perf ended before the target did (signal 9, Killed)" in said
    assert len(streams(session)[CPU]) >= len(TRACE) - 16384
    assert TRACE.startswith(streams(session)[CPU].rstrip(b"\0"))


@only_perf
def test_a_perf_that_will_not_start(rig):
    wrapper = rig.directory / "perf"
    real = f'[ "$2" = --list-opts ] && exec {tool("perf")} "$@"'
    wrapper.write_text(f"#!/bin/sh\n{real}\necho 'out of cheese' >&2; exit 3\n")
    wrapper.chmod(0o755)
    assert "perf could not start (status 3: out of cheese)" in rig.refusal("--perf", wrapper)


@both_backends
def test_a_full_disk_keeps_what_was_written(rig):
    if subprocess.run([tool("unshare"), "-Urm", "true"], capture_output=True).returncode:
        pytest.skip("user namespaces are not allowed")
    small, kept = rig.directory / "small", rig.directory / "kept"
    small.mkdir()
    script = (
        'mount -t tmpfs -o size=6m none "$0" && "$@"; s=$?; cp -r "$0/out" "$0/../kept"; exit $s'
    )
    rig.prefix, rig.output = ["unshare", "-Urm", "sh", "-c", script, str(small)], small / "out"
    pmu = rig.feed(TRACE, rate=400_000, loop=True)
    ended = rig.directory / "ended"
    options = ("--cpu", CPU, "--buffer-size", "256K", "--max-size", "1G")
    with rig.start(*options, "--", *steps("until", ended, "end", 7)) as running:
        wait_until(lambda: pmu.log("done") or running.poll() is not None)
        ended.touch()
        _, said = running.communicate()
    assert running.returncode == 7, said
    assert b"No space left on device" in said
    session = ptcap.load(kept)
    recorded = streams(session)[CPU][:-8]
    assert (session.complete, len(recorded) > 1 << 20) == (False, True)
    assert (TRACE * 120).startswith(recorded)


@both_backends
def test_a_set_uid_program_ends_the_recording_and_runs_on(rig):
    if os.getuid():
        missing("making a set-uid program needs root", "PTCAP_REQUIRE_ROOT")
    if os.statvfs(rig.directory).f_flag & os.ST_NOSUID:
        pytest.skip("the file system ignores set-uid")
    program = shutil.copy(steps()[0], rig.directory / "set-uid")
    os.chown(program, 1, 1)
    program.chmod(0o4755)
    rig.prefix = unprivileged()
    pmu = rig.feed(TRACE)
    target = pmu.until_fed(CPU, then=f"exec {program} ask '' end 7")
    with rig.start("--cpu", CPU, "--", *target) as running:
        running.stdout.readline()
        wait_until(rig.output.exists)
        running.communicate(b"\n")
    session = ptcap.load(rig.output)
    assert (running.returncode, kinds(session)) == (7, {"unfinished"})
    assert "set-uid" in session.problems[0].message


def test_records_that_did_not_fit_are_reported(rig):
    """The supervisor is stopped while its target floods the side-band, and then exits."""
    pmu = rig.feed(TRACE)
    flood = "echo; read _; i=0; while [ $((i+=1)) -lt 600 ]; do /bin/true; done"
    options = ("--cpu", CPU, "--buffer-size", "16K")
    with rig.start(*options, "--", *pmu.until_fed(CPU, then=flood)) as running:
        running.stdout.readline()
        (target,) = [p for p in psutil.Process(running.pid).children(True) if p.name() == "sh"]
        supervisor = target.parent()
        supervisor.suspend()
        running.stdin.write(b"\n")
        wait_until(lambda: target.status() == psutil.STATUS_ZOMBIE)
        supervisor.resume()
        running.communicate()
    session = ptcap.load(rig.output)
    assert (session.complete, kinds(session)) == (False, {"lost-records"})
