"""Processes that are running already: `ptcap attach`, and regions."""

import contextlib
import json
import os
import select
import shutil
import signal

import psutil
import pytest

import ptcap
from ptcap.capture.hardware.watch.process_watcher import ProcessWatcher
from tests.capture.hardware.rig import (
    CPU,
    CPUS,
    both_backends,
    kinds,
    packets,
    process,
    segments,
    steps,
    streams,
)
from tests.support import build, missing, unprivileged, wait_until

TRACE = packets(60_001)


def crowd():
    return steps("crowd", "doze", "ask", "?", "crowd", "end", "end", 7)


@both_backends
def test_attach_records_every_thread_until_ctrl_c(rig):
    pmu = rig.feed(TRACE)
    with process(crowd()) as child:
        threads = {thread.id for thread in psutil.Process(child.pid).threads()}
        with rig.start("--cpu", CPU, "--buffer-size", "16K", child.pid, verb="attach") as running:
            wait_until(rig.ready.exists)
            wait_until(pmu.fed(CPU).exists)
            running.send_signal(signal.SIGINT)
            assert running.wait() == 0
        assert {tuple(sorted(os.sched_getaffinity(tid))) for tid in threads} == {tuple(CPUS)}
    session = ptcap.load(rig.output)
    assert (streams(session), session.problems) == ({CPU: TRACE}, [])
    assert len(threads) == 9
    assert threads <= {entry.tid for entry in pmu.log("open")}
    assert threads <= {thread.tid for thread in session.threads}
    assert any(m.image and m.filename.endswith("/libc.so.6") for m in session.mappings)


@both_backends
def test_attach_per_thread_for_a_duration_as_an_unprivileged_user(rig):
    rig.prefix = unprivileged()
    pmu = rig.feed(trace := packets(3000))
    with process([*rig.prefix, *crowd()]) as child:
        threads = {thread.id for thread in psutil.Process(child.pid).threads()}
        rig.run("--per-thread", "--duration", "300ms", child.pid, verb="attach")
    recorded = {stream.tid: bytes(stream.data) for stream in ptcap.load(rig.output).streams}
    assert recorded.keys() <= threads - {child.pid}
    assert set(recorded.values()) == {trace}
    assert len(pmu.log("aux")) >= len(threads)


@both_backends
def test_attach_ends_with_a_deleted_program_that_generated_code(rig):
    program = shutil.copy(steps()[0], rig.directory / "gone")
    with process([program, *steps("generate", 5, "ask", "?", "end", 7)[1:]]) as child:
        program.unlink()
        with rig.start(child.pid, verb="attach") as running:
            wait_until(rig.ready.exists)
            child.stdin.write(b"\n")
            assert running.wait() == 0
    session = ptcap.load(rig.output)
    images = {m.filename: m.image.read_bytes() for m in session.mappings if m.image}
    assert images[f"{program} (deleted)"] == build("hardware/steps.c", "-ldl").read_bytes()
    assert images["//anon"].startswith(b"\xb8\x05\0\0\0\xc3")
    assert session.problems == []


@both_backends
def test_attach_with_a_trigger_and_a_filter(rig):
    rig.feed(b"")
    after = (*rig.appending(packets(999, 1)), "traced", "is-not", "end", 7)
    command = steps("ask", "?", *rig.appending(TRACE), "in", "thread", "reach", 2, *after)
    options = ("--cpu", CPU, "--trigger", "reached", "--filter", "steps")
    with process(command) as child, rig.start(*options, child.pid, verb="attach") as running:
        wait_until(rig.ready.exists)
        child.stdin.write(b"\n")
        assert running.wait() == 0
    (stream,) = ptcap.load(rig.output).streams
    assert [snapshot.rstrip(b"\0") for snapshot in segments(stream)] == [TRACE.rstrip(b"\0")]
    assert {entry.errno for entry in rig.pmu.log("filter")} == {0}


@pytest.mark.parametrize("backend", ["perf"])
def test_a_thread_that_starts_while_perf_does_is_reported(rig):
    go, wrapper = rig.directory / "go", rig.directory / "perf"
    with process(steps("say", "?", "until", go, "crowd", "doze", "ask", "", "end", 7)) as child:
        wait = f"touch {go}; until [ $(ls /proc/{child.pid}/task | wc -l) = 9 ]; do :; done"
        wrapper.write_text(f'#!/bin/sh\n[ "$2" = -e ] && {{ {wait}; }}\nexec perf "$@"\n')
        wrapper.chmod(0o755)
        rig.run("--perf", wrapper, "--duration", "200ms", child.pid, verb="attach")
    (problem,) = ptcap.load(rig.output).problems
    assert (problem.kind, problem.message[:9]) == ("missed-threads", "8 threads")


def test_a_ring_is_watched_through_another_thread_once_its_first_has_ended():
    """The event of a thread that has ended is always ready, and would keep ptcap spinning."""
    with process(steps("ask", "?", "end", 7)) as first, process(crowd()) as second:
        lookout = ProcessWatcher([first.pid, second.pid], [CPU], inherit=True)
        with contextlib.closing(lookout):
            before = lookout.descriptors
            first.stdin.write(b"\n")
            first.wait()
            lookout.news()
            assert len(before) == len(lookout.descriptors) == 1
            assert select.select(lookout.descriptors, [], [], 0)[0] == []
            assert lookout.descriptors != before


def test_attach_to_another_users_process(rig):
    if os.getuid():
        missing("a process of another user needs root", "PTCAP_REQUIRE_ROOT")
    rig.prefix = unprivileged()
    with process(steps("ask", "?", "end", 7)) as child:
        said = rig.run(child.pid, verb="attach", status=1).stderr
    assert "belongs to another user" in said
    assert "sudo" in said


@pytest.mark.parametrize("backend", ["auto"])
def test_a_region_drains_while_native_code_holds_the_gil(rig):
    pmu = rig.feed(TRACE)
    library = build("hardware/steps.c", "-shared", "-fPIC", "-ldl")
    arguments = [b"steps", b"until", bytes(pmu.fed(CPU)), None]
    printed = rig.python(f"""
        import ctypes, json, os, threading
        main = ctypes.PyDLL({str(library)!r}).main
        def work():
            with ptcap.trace(cpu=CPU, buffer_size="16K", output=OUT) as tracer:
                main(3, (ctypes.c_char_p * 4)(*{arguments}))
            tid = threading.get_native_id()
            print(json.dumps([tid, tracer.bytes_recorded, sorted(os.sched_getaffinity(0))]))
        threading.Thread(target=work).start()
    """)
    tid, recorded, affinity = json.loads(printed)
    session = ptcap.load(rig.output)
    assert (session.backend, streams(session), session.problems) == ("direct", {CPU: TRACE}, [])
    assert (recorded, affinity) == (len(TRACE), CPUS)
    assert {(entry.tid, entry.inherit) for entry in pmu.log("open") if entry.tid} == {(tid, 0)}
    assert any(m.image and m.filename == str(library) for m in session.mappings)


def test_a_region_pauses_and_keeps_what_is_mapped_meanwhile(rig):
    """Here the PMU is fed for as long as the thread runs with its event enabled."""
    rig.feed(TRACE, rate=1000, loop=True)
    library = build("hardware/library.c", "-shared", "-fPIC")
    printed = rig.python(f"""
        import ctypes, time
        def work():
            until = time.thread_time() + 0.02
            while time.thread_time() < until: pass
        tracer = ptcap.trace(cpu=CPU, output=OUT)
        for _ in range(2):
            tracer.start(); work(); tracer.stop()
            print(tracer.bytes_recorded)
            work(); ctypes.CDLL({str(library)!r})
            print(tracer.bytes_recorded)
        tracer.close()
    """)
    first, still, second, total = map(int, printed.split())
    session = ptcap.load(rig.output)
    assert 0 < first == still < second == total == session.streams[0].size
    assert any(m.image and m.filename == str(library) for m in session.mappings)
    assert not kinds(session)


def test_a_region_with_a_trigger(rig):
    rig.feed(b"")
    library = build("hardware/library.c", "-shared", "-fPIC")
    rig.python(f"""
        import ctypes, os
        function = ctypes.CDLL({str(library)!r}).in_library
        trace = open(os.environ["VPMU_TRACE"], "ab", buffering=0)
        with ptcap.trace(cpu=CPU, output=OUT, trigger="in_library"):
            trace.write({packets(3000)!r})
            function(1)
            trace.write({packets(99, 1)!r})
            function(1)
    """)
    assert segments(ptcap.load(rig.output).streams[0])[0].rstrip(b"\0") == packets(3000)[:-1]


@pytest.mark.parametrize("backend", ["perf"])
def test_perf_refuses_regions(rig):
    printed = rig.python("""
        try:
            ptcap.trace(backend=BACKEND).start()
        except ptcap.UsageError as error:
            print(error)
    """)
    assert "the direct backend" in printed
