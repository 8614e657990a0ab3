"""What the topics of scripts/bench measure with.

    def run(bench):
        bench.compare("copy a file", ["ptcap", ...], "cp", ["cp", ...], at_most=1.3)

A job is a command or a function. The jobs of a comparison take turns, so that they meet the same
machine, and each figure is a median.
"""

import os
import random
import statistics
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

PTCAP = Path(sys.executable).with_name("ptcap")
PYTHON = "/usr/bin/python3" if Path("/usr/bin/python3").exists() else sys.executable

# A child starts with the peak memory of its parent, so a small parent is put in between.
_PEAK = """
import os, resource, sys
if status := os.spawnvp(os.P_WAIT, sys.argv[1], sys.argv[1:]):
    sys.exit(status)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def text(size):
    """Source code, which compresses as real text does."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    data = b"".join(path.read_bytes() for path in files)
    while len(data) < size:
        lines = data.splitlines(keepends=True)
        data += b"".join(random.Random(len(data)).sample(lines, len(lines)))
    return data[:size]


def format_time(seconds):
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} µs"


def execute(job):
    """Call a function, or run a command, which must succeed."""
    if callable(job):
        job()
        return
    done = subprocess.run(
        list(map(str, job)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=False
    )
    if done.returncode:
        sys.exit(f"{job} exited with {done.returncode}:\n{os.fsdecode(done.stderr)}")


class Bench:
    """One topic's table. `scratch` is an empty directory, and `quick` asks for small inputs."""

    def __init__(self, scratch, runs, quick):
        self.scratch = scratch
        self.runs = runs
        self.quick = quick

    def row(self, what, ours, beside="", ratio="", target=""):
        """Print a row of any figures."""
        print(f"| {what} | {ours} | {beside} | {ratio} | {target} |", flush=True)

    def times(self, *jobs, before=None, runs=None, warm_up=True):
        """The median seconds of each job. `before` is called, untimed, before every run."""
        samples = [[] for _ in jobs]
        for turn in range(-warm_up, runs or self.runs):
            for job, seconds in zip(jobs, samples, strict=True):
                if before:
                    before()
                start = time.perf_counter()
                execute(job)
                if turn >= 0:
                    seconds.append(time.perf_counter() - start)
        return [statistics.median(seconds) for seconds in samples]

    def compare(self, what, ours, peer_name, peer, *, at_most=None, **options):
        """Time `ours` beside `peer`, print their row, and return both times."""
        mine, theirs = self.times(ours, peer, **options)
        beside = f"{peer_name}: {format_time(theirs)}"
        ratio = mine / theirs
        self.row(what, format_time(mine), beside, f"{ratio:.2f}", verdict(ratio, at_most))
        return mine, theirs

    def memory(self, what, command, *, at_most=None):
        """Print and return a command's peak resident memory, in MB."""
        wrapped = [sys.executable, "-S", "-I", "-c", _PEAK, *map(str, command)]
        output = subprocess.run(wrapped, stdout=subprocess.PIPE, check=True).stdout
        megabytes = int(output.split()[-1]) * 1024 / 1e6
        self.row(what, f"{megabytes:.0f} MB", target=verdict(megabytes, at_most, " MB"))
        return megabytes


def verdict(figure, at_most, unit=""):
    """The text of the Target column."""
    if at_most is None:
        return ""
    return f"at most {at_most}{unit}" + ("" if figure <= at_most else ": **missed**")
