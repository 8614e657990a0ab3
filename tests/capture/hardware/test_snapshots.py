"""--last and --trigger."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

import ptcap
from ptcap.capture.hardware.watch.breakpoints import Breakpoints
from ptcap.capture.hardware.watch.ptrace_stops import PtraceStops
from ptcap.capture.target import procfs
from ptcap.capture.target.code_places import Scope, resolve_trigger
from ptcap.capture.target.process import Target
from tests.capture.hardware.rig import (
    CPU,
    both_backends,
    kinds,
    packets,
    segments,
    steps,
)
from tests.support import ROOT, build, unprivileged, wait_until

BEFORE, AFTER = packets(100_003, 1), packets(5001, 2)


@pytest.fixture
def rig(rig):
    rig.feed(b"")  # the targets append to it
    return rig


def snapshots(rig):
    session = ptcap.load(rig.output)
    (stream,) = session.streams
    assert {segment.kind for segment in stream.segments} == {"snapshot"}
    assert session.complete
    # Neither a snapshot nor its AUX record says how much of perf's padding is trace.
    return [snapshot.rstrip(b"\0") for snapshot in segments(stream)]


def newest(trace, size):
    return trace[-size:].rstrip(b"\0")


@both_backends
def test_last_keeps_the_newest_trace_at_a_crash(rig):
    rig.record("--last", "40K", target=steps(*rig.appending(BEFORE), "end", "crash"), status=139)
    assert snapshots(rig) == [newest(BEFORE, 40 << 10)]
    assert {(entry.size, entry.overwrite) for entry in rig.pmu.log("aux")} == {(64 << 10, 1)}


@both_backends
def test_a_short_program_gives_all_its_trace(rig):
    rig.prefix = unprivileged()
    rig.pmu.trace.chmod(0o666)
    rig.record("--last", "128K", target=steps(*rig.appending(AFTER)))
    assert snapshots(rig) == [newest(AFTER, len(AFTER))]


@both_backends
def test_a_snapshot_on_request_and_another_at_ctrl_c(rig):
    target = steps(*rig.appending(BEFORE), "ask", "", *rig.appending(AFTER), "ask", "")
    with rig.start("--cpu", CPU, "--last", "32K", "--", *target) as running:
        running.stdout.readline()
        running.send_signal(signal.SIGUSR2)
        (recording,) = rig.directory.glob(".*/perf.data")
        wait_until(lambda: BEFORE[-1000:] in recording.read_bytes())
        running.stdin.write(b"\n")
        running.stdout.readline()
        os.killpg(running.pid, signal.SIGINT)
        assert running.wait() in (130, -signal.SIGINT)
    first, *later = snapshots(rig)  # the target dies of Ctrl-C, and its end gives another
    assert (first, set(later)) == (newest(BEFORE, 32 << 10), {newest(BEFORE + AFTER, 32 << 10)})


@both_backends
def test_refusals(rig):
    assert "no place to start decoding" in rig.refusal("--last", "16K")
    assert "did you mean reached" in rig.refusal("--trigger", "raeched")


def triggered(rig, trigger, *way_there, wrapper=()):
    """Record a target whose trace goes on after `way_there`, and expect it cut there."""
    after = (*rig.appending(AFTER), "traced", "is-not", "end", 7)
    target = [*wrapper, *steps(*rig.appending(BEFORE), *way_there, *after)]
    session = rig.record("--trigger", trigger, "--last", "32K", target=target, status=7)
    assert session.problems == []
    return snapshots(rig)


@both_backends
def test_a_trigger_fires_once_from_a_worker_thread(rig):
    way = ("crowd", "doze", "in", "thread", "reach", 3)
    assert triggered(rig, "reached", *way) == [newest(BEFORE, 32 << 10)]


def test_a_trigger_in_a_child_of_a_script(rig):
    shell = ["sh", "-c", '"$@"; exit $?', "sh"]
    found = triggered(rig, f"reached@{steps()[0]}", "in", "process", "reach", 1, wrapper=shell)
    assert found == [newest(BEFORE, 32 << 10)]


def test_a_trigger_in_libc_as_an_unprivileged_user(rig):
    rig.prefix = unprivileged()
    rig.pmu.trace.chmod(0o666)
    assert triggered(rig, "fflush", "say", "") == [newest(BEFORE, 32 << 10)]


def test_a_trigger_in_the_constructor_of_a_library_that_is_loaded_later(rig):
    library = build("hardware/library.c", "-shared", "-fPIC")
    found = triggered(rig, f"in_constructor@{library}", "crowd", "doze", "load", library)
    assert found == [newest(BEFORE, 32 << 10)]


@both_backends
def test_a_trigger_that_never_fires(rig):
    target = steps(*rig.appending(BEFORE), "in", "thread", "end", "crash")
    session = rig.record("--trigger", "never_reached", target=target, status=139)
    assert kinds(session) == {"trigger-missed"}
    assert snapshots(rig) == [newest(BEFORE, len(BEFORE))]


def test_a_trigger_survives_an_exec_by_a_second_thread(rig):
    target = steps(*rig.appending(BEFORE), "crowd", "doze", "in", "thread", "end", "/bin/true")
    session = rig.record("--trigger", "exit", target=target)
    assert session.problems == []
    assert any(mapping.filename.endswith("/true") for mapping in session.mappings)


def test_too_many_overloads(rig, tmp_path):
    source = tmp_path / "many.cpp"
    kinds = ("int", "long", "char", "short", "float")
    source.write_text("".join(f"void f({kind}) {{}}\n" for kind in kinds) + "int main() {}")
    done = rig.run("--trigger", "f", "--", build(source), status=125)
    assert "f names 5 functions, and the CPU can watch 4" in done.stderr


def hold_a_crowd(rounds):
    """As a tracer must own all its children, this runs in a process of its own."""
    command = steps("crowd", "reach", "ask", "", "crowd", "end", "end", 7)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        target = Target.find("attach", child.pid)
        places = resolve_trigger("reached", Scope.of(target))
        for _ in range(rounds):
            tracer = PtraceStops(target, exiting=print, reaped=print)
            tracer.follow(Breakpoints(places))
            wait_until(tracer.service)
            tracer.hold()
            wait_until(lambda: all(procfs.status(t)["State"][0] == "t" for t in target.threads()))
            tracer.release()
            assert {procfs.status(tid)["TracerPid"] for tid in target.threads()} == {"0"}
            tracer = PtraceStops(target, exiting=print, reaped=print)
            tracer.follow(Breakpoints(places))
            wait_until(tracer.service)
            tracer.release()  # at once, while other threads are running into the breakpoint
        child.communicate(b"\n")
    assert child.returncode == 7


@pytest.mark.parametrize("rounds", [8, pytest.param(400, marks=pytest.mark.soak)])
def test_all_threads_are_held_and_none_is_left_with_a_trap(rounds):
    code = f"from {__name__} import hold_a_crowd; hold_a_crowd({rounds})"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_job_control_works_under_a_trigger(rig):
    target = steps(*rig.appending(BEFORE), "ask", "", "reach", 1, *rig.appending(AFTER))
    with rig.start("--cpu", CPU, "--trigger", "reached", "--", *target) as running:
        running.stdout.readline()
        (process,) = [p for p in psutil.Process(running.pid).children(True) if p.name() == "steps"]
        process.suspend()
        wait_until(lambda: process.status() == psutil.STATUS_TRACING_STOP)
        process.resume()
        running.communicate(b"\n")
    assert running.returncode == 0
    assert snapshots(rig) == [newest(BEFORE, len(BEFORE))]
