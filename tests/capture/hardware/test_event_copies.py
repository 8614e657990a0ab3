"""Filters and timestamps that the kernel does not carry from one task to the next."""

import os
import struct
import subprocess

import pytest

import ptcap
from ptcap.capture.hardware.ring_sizes import Sizes
from ptcap.capture.hardware.rings import Rings
from ptcap.capture.hardware.watch.event_copies import SwapGuard
from ptcap.reader.perfdata.attrs import Field
from ptcap.reader.perfdata.event_attr import EventAttr, Flag
from tests.capture.hardware.rig import CPU, both_backends, kinds, packets, steps
from tests.support import build, wait_until

RARE_TIMES = {"psb_cyc": 0, "mtc": 0, "mtc_periods": 0, "cycle_thresholds": 0, "psb_periods": 0}


def through_a_shell(command, shells=1):
    for _ in range(shells):
        command = ["sh", "-c", '"$@"; exit', "sh", *command]
    return command


def gaps(session):
    return [problem.message for problem in session.problems if problem.kind == "filter-gap"]


def test_threads_and_forks_of_the_filtered_program_have_its_filter(rig):
    target = steps("until", rig.pmu.fed(CPU), "in", "process", "in", "thread")
    assert rig.record("--filter", "reached", target=target).problems == []
    assert len(rig.pmu.log("filter")) == os.cpu_count()


@both_backends
def test_the_threads_of_a_filtered_child(rig):
    target = steps("until", rig.pmu.fed(CPU), "in", "thread", "ask", "?")
    options = ("--cpu", CPU, "--filter", target[0])
    with rig.start(*options, "--", *through_a_shell(target)) as running:
        running.stdout.readline()
        if rig.backend == "direct":
            wait_until(lambda: len(rig.pmu.log("filter")) > os.cpu_count())
        running.communicate(b"\n")
    session = ptcap.load(rig.output)
    (gap,) = gaps(session)
    assert (session.complete, f"1 thread ({session.threads[-1].tid})" in gap) == (False, True)
    assert ("until ptcap did" in gap) == (rig.backend == "direct")
    if rig.backend == "direct":  # a byte later, or the kernel would take the file's headers for it
        first, *_, again = (entry.text.split()[1].split("/")[0] for entry in rig.pmu.log("filter"))
        assert int(again, 16) == int(first, 16) + 1


@pytest.mark.parametrize(("before", "missed"), [([], 0), (["crowd", "doze"], 1)])
def test_threads_that_are_older_than_a_plugin(rig, before, missed):
    plugin = build("hardware/library.c", "-shared", "-fPIC")
    target = steps("until", rig.pmu.fed(CPU), *before, "load", plugin)
    found = gaps(rig.record("--filter", f"in_library@{plugin}", target=target))
    assert ["to 8 threads" in gap for gap in found] == [True] * missed


@pytest.mark.parametrize(("shells", "traded"), [(1, False), (2, True)])
def test_an_older_kernel_lets_grandchildren_trade_filters(rig, shells, traded):
    target = steps("until", rig.feed(packets(3000), before_6_12=True).fed(CPU))
    session = rig.record("--filter", target[0], target=through_a_shell(target, shells))
    assert ["trade filters" in gap for gap in gaps(session)] == [True] * traded


@pytest.mark.parametrize(("depth", "mixed"), [(1, set()), (2, {"mixed-threads"})])
def test_an_older_kernel_switches_between_them_without_a_timestamp(rig, depth, mixed):
    pmu = rig.feed(packets(3000), before_6_12=True, caps=RARE_TIMES)
    assert (
        kinds(rig.record(target=steps("until", pmu.fed(CPU), *["in", "thread"] * depth))) == mixed
    )


@both_backends
@pytest.mark.parametrize("options", [["--preset", "coverage"], ["--pt", "mtc=0"]])
def test_an_exec_that_no_timestamp_places(rig, options):
    session = rig.record(*options, target=["env", *steps("until", rig.pmu.fed(CPU))])
    assert kinds(session) == {"untimed-code"}


def events_used_by_each_process(guard):
    """Two children talk on one CPU. The real kernel says which copy of an event each has."""
    script = "read _; (for i in $(seq 200); do echo; done) | (while read _; do :; done)"
    flags = Flag.INHERIT | Flag.USER_ONLY | Flag.CONTEXT_SWITCH | Flag.SAMPLE_ID_ALL
    rings, used = Rings([CPU], lambda _: Sizes(data=1 << 17, aux=0)), {}
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE) as shell:
        os.sched_setaffinity(shell.pid, {CPU})
        attr = EventAttr(1, 9, sample_type=Field.TID | Field.STREAM_ID, flags=flags)
        _, ring = rings.open(attr, (shell.pid, CPU))
        held = guard([shell.pid])
        shell.communicate(b"\n")
    records = []
    ring.take_records(lambda pieces: records.append(b"".join(pieces)))
    rings.close(), held.close()
    for _, tid, copy in struct.iter_unpack("<8xiiQ", records[0]):
        used.setdefault(tid, set()).add(copy)
    return used


def test_the_guard_stops_the_real_kernel_from_swapping():
    unguarded = events_used_by_each_process(lambda _: SwapGuard(()))
    assert max(map(len, unguarded.values())) > 1
    probe = SwapGuard([0])
    probe.close()
    if not probe.covers_all:
        pytest.skip("the kernel is older than 6.12")
    assert {len(copies) for copies in events_used_by_each_process(SwapGuard).values()} == {1}
