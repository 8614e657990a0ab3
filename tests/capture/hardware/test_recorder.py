"""Many runs through one Recorder."""

import json
import shutil

import pytest

from ptcap.capture.host import locked_memory
from tests.capture.hardware.rig import CPU, packets, steps
from tests.support import missing

TRACE = packets(3000)

COUNT_RESOURCES = """
    import gc, json, os, psutil, tempfile
    os.environ["TMPDIR"] = tempfile.tempdir = OUT
    os.mkdir(OUT)

    def resources():
        gc.collect()
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return {
            "descriptors": [process.num_fds() for process in processes],
            "threads": [process.num_threads() for process in processes],
            "rings": [open(f"/proc/{p.pid}/maps").read().count("perf_event") for p in processes],
            "files": os.listdir(OUT),
        }, sum(process.memory_info().rss for process in processes)
"""


@pytest.mark.parametrize(
    ("backend", "runs"),
    [
        ("auto", 40),
        ("perf", 2),
        pytest.param("auto", 1000, marks=pytest.mark.soak),
        pytest.param("perf", 200, marks=pytest.mark.soak),
    ],
)
def test_many_runs_leak_nothing(rig, runs):
    rig.feed(TRACE)
    printed = rig.python(f"""{COUNT_RESOURCES}
    with ptcap.Recorder(backend=BACKEND, cpu=CPU) as recorder:
        def record(count):
            for number in range(count):
                command = {steps("generate", 1, "end")} + [str(number % 100)]
                with recorder.run(command, stdout=-3) as session:
                    assert (session.returncode, session.complete) == (number % 100, True)
                    assert session.streams[0].data == {TRACE!r}
            return session.backend
        record({min(runs // 2, 50)})
        before = resources()
        print(json.dumps([record({runs}), before, resources()]))
    assert not os.listdir(OUT) and not psutil.Process().children()
    """)
    used, (before, memory_before), (after, memory_after) = json.loads(printed)
    assert used == ("direct" if rig.backend == "auto" else "perf")
    assert after == before
    assert memory_after - memory_before < 4 << 20  # Python's own caches take 2 MiB to fill


def test_a_filter_follows_a_program_that_is_rebuilt_between_runs(rig):
    program = shutil.copy(steps()[0], rig.directory / "program")
    rig.python(f"""
        import shutil
        with ptcap.Recorder(filter={str(program)!r}) as recorder:
            recorder.run([{str(program)!r}])
            recorder.run([{str(program)!r}])
            shutil.copy("/bin/true", {str(program)!r})
            recorder.run([{str(program)!r}])
    """)
    ranges = [entry.text.partition("@")[0] for entry in rig.pmu.log("filter") if entry.cpu == 0]
    assert ranges[0] == ranges[1] != ranges[2]


def test_buffers_follow_what_the_runs_have_needed(rig):
    if locked_memory.budget() is not None:
        missing("large buffers need the right to lock memory", "PTCAP_REQUIRE_ROOT")
    pmu = rig.feed(TRACE)
    rig.python(f"""
        with ptcap.Recorder(cpu=CPU) as recorder:
            for size in (3000, 5 << 20, 3000, 3000):
                with open({str(pmu.trace)!r}, "r+") as trace:
                    trace.truncate(size)
                recorder.run({pmu.until_fed(CPU, then='rm "$0"')})
    """)
    assert [entry.size >> 20 for entry in pmu.log("aux") if entry.cpu == CPU] == [16, 4, 8, 8]
