"""Reading perf.data."""

import os
import shutil
import subprocess
import sys

import ptcap
from ptcap.reader.perfdata import writer
from ptcap.units import format_size
from scripts.benchmarks import PTCAP, format_time

PID = 4242


def recording(path, *, trace=0, chunk=1 << 20, switches=0, mappings=0):
    """A per-CPU perf.data, laid out as perf writes one. No chunk is a multiple of 8 bytes."""
    events = [(writer.pt_attr(8, 0x2401), [1])]
    file = writer.PerfDataWriter(path, events)
    file.write(writer.auxtrace_info(pmu_type=8, clock=(0, 1, 0), per_cpu=True))
    file.write(writer.comm(writer.SampleId(PID, PID), b"target"))
    for start in range(0, switches, 1000):
        whos = (writer.SampleId(PID, PID, 1 + n, 0, 1) for n in range(start, start + 1000))
        records = (writer.record(15, bytes(8) + who.pack(), who.time % 2 << 13) for who in whos)
        file.write(b"".join(records), writer.finished_round())
    for n in range(mappings):
        place = {"addr": 1 + n * 7919 % 50_000 << 12, "size": 1 + n % 3 << 12, "pgoff": 0}
        file.write(writer.mmap2(writer.SampleId(PID, PID, 1 + n), filename=b"//anon", **place))
    data, offsets = os.urandom(chunk - 3 if trace else 61), [0, 0]
    for n in range(max(1, trace // chunk)):
        cpu = n // 16 % 2
        file.write(writer.aux(writer.SampleId(PID, PID, 1 + n, cpu, 1), offsets[cpu], len(data)))
        file.auxtrace(data, offset=offsets[cpu], reference=n, idx=cpu, tid=PID, cpu=cpu)
        file.write(writer.finished_round())
        offsets[cpu] += len(data)
    file.finish(writer.host_features("GenuineIntel,6,78,3"))
    os.sync()


def run(bench):
    data, out, copy = (bench.scratch / name for name in ("perf.data", "out", "copy"))
    extract = [PTCAP, "extract", data, "-o", out]

    def clean():
        shutil.rmtree(out, ignore_errors=True)
        copy.unlink(missing_ok=True)

    def make(**contents):
        clean()
        data.unlink(missing_ok=True)
        recording(data, **contents)

    def memory(what):
        clean()
        bench.memory(f"Peak memory, {what}", extract, at_most=100)

    def growth(what, before, peer_name, peer):
        """Ten times the input. The peer's growth shows what the disk adds."""
        after = bench.compare(f"`extract`, {what}", extract, peer_name, peer, before=clean, runs=1)
        ours, theirs = (large / small for large, small in zip(after, before, strict=True))
        bench.row(
            "Growth from a tenth of that", f"{ours:.1f} times", f"{peer_name}: {theirs:.1f} times"
        )
        memory(what)

    scale = 50 if bench.quick else 1
    size, cp = (1 << 30) // scale, ["cp", "--reflink=never", data, copy]
    for chunk in (64 << 10, 2 << 20):  # half of perf's default buffers
        make(trace=size, chunk=chunk)
        what = f"`extract`, {format_size(size)} of trace in chunks of {format_size(chunk)}"
        seconds = bench.compare(what, extract, "`cp`", cp, before=clean, at_most=1.3)
    memory(f"{format_size(size)} of trace")
    verify = [PTCAP, "verify", out]
    bench.compare("`verify` of that", lambda: _run(verify), "`cksum`", ["cksum", data])
    make(trace=10 * size, chunk=2 << 20)
    growth(f"{format_size(10 * size)} of trace", seconds, "`cp`", cp)

    count, stats = 1_500_000 // scale, ["perf", "report", "--stats", "-i", data]
    make(switches=count)
    what, peer = f"{count:,} switch records", "`perf report --stats`"
    seconds = bench.compare(
        f"`extract`, {what}", extract, peer, stats, before=clean, at_most=1.5, runs=bench.runs * 4
    )
    memory(what)
    bare = [sys.executable, "-c", "import click"]
    info = [PTCAP, "info", out]
    bench.compare("`info` of that", info, "`import click`", bare, at_most=1.5, runs=bench.runs * 6)
    make(switches=10 * count)
    growth(f"{10 * count:,} switch records", seconds, peer, stats)

    count = 100_000 // scale
    replays = []
    for mappings in (count // 10, count):
        make(mappings=mappings)
        replays += bench.times(lambda: _replay(data))
    what = f"Extract, replay and look up {count:,} overlapping mappings"
    beside = f"a tenth of them: {format_time(replays[0])}"
    bench.row(what, format_time(replays[1]), beside, f"{replays[1] / replays[0]:.1f}")
    memory(f"{count:,} mappings")


def _run(command):
    """Random bytes hold overflow packets, so `verify` exits 1."""
    subprocess.run(command, stdout=subprocess.DEVNULL, check=False)


def _replay(data):
    with ptcap.extract(data) as session:
        assert all(session.mapping_at(PID, m.addr, m.time) is m for m in session.mappings)
        assert session.mappings_at(PID)
