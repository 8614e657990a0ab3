"""Each recording option on each hardware backend: what the PMU is asked, or the refusal."""

import os
import shlex
import subprocess

import pytest

import ptcap
from ptcap.reader import PerfData, RecordType
from tests.capture.hardware.rig import (
    CPU,
    CPUS,
    both_backends,
    kinds,
    packets,
    segments,
    steps,
    streams,
)
from tests.support import missing, tool, unprivileged, wait_until

pytestmark = both_backends


def opened(rig):
    """The last PT event to be opened: the target's."""
    return rig.pmu.log("open")[-1]


def test_the_defaults_are_perfs(rig):
    session = rig.record()
    assert (opened(rig).config, opened(rig).inherit, opened(rig).kernel) == (0x300E601, 1, 0)
    assert (opened(rig).tid, session.config.config) == (session.target.pid, 0x300E601)


def test_cpu_auto_and_all(rig):
    for choice, count in (("auto", 1), ("all", len(CPUS))):
        done = rig.run("--cpu", choice, "--", "env", "-u", "OMP_NUM_THREADS", "nproc")
        assert int(done.stdout) == count


def test_preset_timing_with_terms(rig):
    config = rig.record("--preset", "timing", "--pt", "psb_period=5,noretcomp").config
    assert opened(rig).config == config.config == 0x5002E03
    assert (config.cyc, config.mtc, config.mtc_period) == (True, True, 0)


def test_preset_coverage_cannot_tell_threads_apart(rig):
    session = rig.record("--preset", "coverage")
    assert (opened(rig).config, session.problems) == (0x3002801, [])
    session = rig.record("--preset", "coverage", target=steps("in", "thread"))
    assert kinds(session) == {"mixed-threads"}
    assert "--pt tsc=1" in rig.last.stderr


def test_a_term_that_the_cpu_lacks(rig):
    assert "this CPU cannot do ptw" in rig.refusal("--pt", "ptw")
    assert not [entry for entry in rig.pmu.log("open") if entry.errno]


def test_engine(rig):
    assert "--engine belongs to the software backend" in rig.refusal("--engine", "step")


def test_per_thread_misses_children_and_says_so(rig):
    pmu = rig.feed(trace := packets(40_001))
    target = steps("until", pmu.fed(-1), "in", "process")
    session = rig.record("--per-thread", "--buffer-size", "16K", target=target)
    (stream,) = session.streams
    assert (stream.cpu, stream.tid, bytes(stream.data)) == (None, session.target.pid, trace)
    assert (opened(rig).cpu, opened(rig).inherit) == (-1, 0)
    assert kinds(session) == {"missed-threads"}


def test_kernel(rig):
    if os.getuid():
        missing("tracing the kernel needs root", "PTCAP_REQUIRE_ROOT")
    session = rig.record("--kernel")
    assert (opened(rig).kernel, session.config.kernel) == (1, True)
    assert b" T _text\n" in session.kallsyms.read_bytes()
    (text,) = [m for m in session.mappings if m.filename == "[kernel.kallsyms]_text"]
    assert session.kallsyms.read_text().count(f"{text.addr:x} T _text\n") == 1
    assert ("missing-kernel" in kinds(session)) == (text.image is None)


def test_kernel_without_the_right(rig):
    with open("/proc/sys/kernel/perf_event_paranoid") as file:
        if int(file.read()) < 2:
            pytest.skip("any user may trace the kernel here")
    rig.prefix = unprivileged()
    assert "perf_event_paranoid=1" in rig.refusal("--kernel")


def test_sample(rig):
    rig.feed(trace := packets(20_000))
    event = "cpu-clock/period=1000000,size=8K/"
    session = rig.record("--sample", event, target=steps("reach", 20_000_000))
    (stream,) = session.streams
    assert {segment.kind for segment in stream.segments} == {"sample"}
    assert segments(stream)[-1] == trace[-8192:]
    assert opened(rig).config == 0xE601
    dump = subprocess.check_output([tool("perf"), "report", "-D", "-i", rig.output / "perf.data"])
    with PerfData(rig.output / "perf.data") as data:
        samples = list(data.records(RecordType.SAMPLE))
    assert dump.count(b"PERF_RECORD_SAMPLE(") == len(samples) >= len(stream.segments)


def test_sample_refusals(rig):
    assert "cannot sample cpu-clock" in rig.refusal("--sample", "cpu-clock/freq=999999999/")
    message = rig.refusal("--sample", "no-such-event")
    assert ("cannot sample" if rig.backend == "perf" else "does not know the event") in message
    if rig.backend == "perf":
        assert "cannot combine" in rig.refusal("--sample", "cpu-clock", "--filter", "main")
    else:
        options = ("--sample", "cpu-clock/period=1000000/", "--filter", "main")
        assert rig.record(*options, target=steps("reach", 20_000_000)).config.filter


@pytest.mark.parametrize(
    ("option", "value", "problems"),
    [("--duration", "250ms", set()), ("--max-size", "64K", {"size-limit"})],
)
def test_limits_end_the_recording_and_the_target_runs_on(rig, option, value, problems):
    rig.prefix = unprivileged()  # or perf counts every context switch on the machine
    pmu = rig.feed(trace := packets(9000), rate=20_000, loop=True)
    ended = rig.directory / "ended"
    target = steps("until", ended, "end", 7)
    with rig.start("--cpu", CPU, "--buffer-size", "64K", option, value, "--", *target) as running:
        wait_until(lambda: pmu.log("done") or running.poll() is not None)
        ended.touch()
        assert running.wait() == 7, running.stderr.read()
    session = ptcap.load(rig.output)
    recorded = streams(session)[CPU]
    assert recorded == (trace * (1 + len(recorded) // len(trace)))[: len(recorded)]
    assert kinds(session) == problems


def test_a_limit_that_comes_before_any_trace(rig):
    pmu, ended = rig.feed(b""), rig.directory / "ended"
    # Only under --last does the direct backend count its other records.
    with rig.start("--max-size", 1, "--last", "32K", "--", *steps("until", ended)) as running:
        wait_until(lambda: pmu.log("done") or running.poll() is not None)
        ended.touch()
        assert running.wait() == 125
        assert b"before any trace came" in running.stderr.read()


def test_perf(rig):
    wrapper = rig.directory / "wrapper"
    wrapper.write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" > "$0.log"\nexec {tool("perf")} "$@"\n')
    wrapper.chmod(0o755)
    if rig.backend == "direct":
        assert "runs no perf" in rig.refusal("--perf", wrapper)
    else:
        rig.record("-v", "--perf", wrapper)
        ran = [str(wrapper), *(rig.directory / "wrapper.log").read_text().splitlines()]
        assert shlex.join(ran) in rig.last.stderr


def test_dry_run(rig):
    done = rig.run("--dry-run", "--pt", "cyc", "--buffer-size", "1M", "--", *steps("say", "ran"))
    said = done.stdout + done.stderr
    assert "intel_pt/cyc=1/u" in said
    assert (",256 --control" if rig.backend == "perf" else "1 MiB buffer") in said
    assert "ran\n" not in said
    assert not rig.output.exists()
    assert not rig.pmu.log("aux")
