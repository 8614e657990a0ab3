"""ptcap.trace, on the software backend. It traces the process that runs the tests."""

import ctypes
import os
import subprocess
import threading

import pytest

import ptcap
from ptcap.capture.target import procfs
from tests.capture.software.helpers import behaviour, calls_by_perf
from tests.judges import perf

CPUS = os.sched_getaffinity(0)


@pytest.fixture
def loop():
    return ctypes.CDLL(behaviour("worker.c", "-shared", "-fPIC", "-Wl,-Bsymbolic")).loop


def trace(**options):
    return ptcap.trace(backend="software", **options)


def is_traced():
    return procfs.status(threading.get_native_id())["TracerPid"] != "0"


def test_a_region_has_exactly_its_calls(loop, tmp_path):
    loop(7)
    with trace(cpu=max(CPUS), output=tmp_path / "region") as tracer:
        loop(200)
        inside = os.sched_getaffinity(0)
    loop(7)
    assert (inside, os.sched_getaffinity(0), is_traced()) == ({max(CPUS)}, CPUS, False)
    assert calls_by_perf(tracer.session, "callee") == 200
    assert perf.errors(tmp_path / "region" / "perf.data") == []
    assert any(m.filename.endswith("/worker") and m.image for m in tracer.session.mappings)


def test_start_and_stop_repeat(loop):
    tracer, sizes = trace(), []
    for _ in range(3):
        tracer.start()
        loop(10)
        tracer.stop()
        assert not is_traced()
        loop(1000)
        sizes.append(tracer.bytes_recorded)
    assert 0 < sizes[0] < sizes[1] < sizes[2]
    assert calls_by_perf(tracer.session, "callee") == 30
    assert tracer.call(loop, 5) == loop(5)
    assert calls_by_perf(tracer.session, "callee") == 5


def test_a_decorated_function_may_recurse(loop):
    tracer = trace()

    @tracer
    def descend(depth):
        return loop(10) if depth == 0 else descend(depth - 1)

    assert descend(2) == loop(10)
    assert calls_by_perf(tracer.session, "callee") == 10


def test_a_call_that_holds_the_gil_and_fills_many_logs():
    holding = ctypes.PyDLL(behaviour("worker.c", "-shared", "-fPIC", "-Wl,-Bsymbolic")).loop
    with trace() as tracer:
        holding(100_000)
    assert calls_by_perf(tracer.session, "callee") == 100_000


def test_other_threads_and_children_are_not_recorded(loop):
    with trace() as tracer:
        thread = threading.Thread(target=loop, args=[50])
        thread.start()
        thread.join()
        assert subprocess.run(["sh", "-c", "exit 3"], check=False).returncode == 3
        loop(2)
    assert [stream.tid for stream in tracer.session.streams] == [threading.get_native_id()]
    assert calls_by_perf(tracer.session, "callee") == 2


def test_those_born_in_a_region_are_unpinned_with_it():
    with trace(cpu=max(CPUS)):
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        thread = threading.Thread(target=child.wait)
        thread.start()
    affinities = [os.sched_getaffinity(task) for task in (child.pid, thread.native_id)]
    child.stdin.close()
    thread.join()
    assert affinities == [CPUS, CPUS]


def test_a_region_in_a_second_thread(loop):
    tracer = trace()
    thread = threading.Thread(target=tracer.call, args=[loop, 20])
    thread.start()
    thread.join()
    assert [stream.tid for stream in tracer.session.streams] == [thread.native_id]
    assert calls_by_perf(tracer.session, "callee") == 20


def test_an_exception_still_gives_a_session(loop):
    with pytest.raises(ZeroDivisionError), trace() as tracer:
        loop(3) / 0
    assert calls_by_perf(tracer.session, "callee") == 3


def test_misuse_is_refused(tmp_path):
    tracer = trace()
    with pytest.raises(ptcap.UsageError, match="not recording"):
        tracer.stop()
    with pytest.raises(ptcap.OutputError, match="not a session"):
        trace(output=tmp_path).start()
    with tracer:
        with pytest.raises(ptcap.UsageError, match="do not nest"):
            trace().start()
        with pytest.raises(ptcap.UsageError, match="still being recorded"):
            assert tracer.session
    assert tracer.session.complete


def test_a_region_outlasts_its_size_limit(loop):
    with trace(max_size="64K") as tracer:
        while is_traced():
            loop(100_000)
    assert [problem.kind for problem in tracer.session.problems] == ["size-limit"]
