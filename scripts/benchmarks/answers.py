"""Slow calls and changes."""

import subprocess
from functools import partial
from unittest import mock

import ptcap
from ptcap.capture.caller import client
from scripts.benchmarks import PTCAP, execute, format_time, text, verdict
from tests.support import build

MOST_MEMORY = 500


def run(bench):
    count = 20_000 if bench.quick else 2_000_000
    small, large = (_requests(bench.scratch, count * factor) for factor in (1, 10))
    calls = [[PTCAP, "calls", session, "handle"] for session in (small, large)]
    bench.compare(f"`calls`, {count:,} calls", calls[0], "`report`", _report(small), at_most=3)
    _growth(bench, "`calls`", *calls)

    size = 100_000 if bench.quick else 2_000_000
    small, large = (_gzips(bench.scratch, size * factor) for factor in (1, 10))
    costs = [[PTCAP, "diff", "-j1", *pair] for pair in (small, large)]
    what = f"`diff`, gzip of {size / 1e6:g} MB"
    bench.compare(
        what, costs[0], "both reports", lambda: [execute(_report(s)) for s in small], at_most=1.2
    )
    _growth(bench, "`diff`", *costs)

    paths = [[PTCAP, "diff", "--path", *pair] for pair in (small, large)]
    what = "`diff --path`, the same with one byte changed"
    bench.compare(what, paths[0], "one report", _report(small[0]), at_most=10)
    same = [PTCAP, "diff", "--path", small[0], small[0]]
    bench.compare("`diff --path`, with none", same, "one report", _report(small[0]), at_most=10)
    _growth(bench, "`diff --path`", *paths)

    _timestamps(bench, size)


def _timestamps(bench, size):
    """Beside a supervisor that never looks how far the threads have come."""
    file, start = bench.scratch / "input", client._BOOTSTRAP
    file.write_bytes(text(size))

    def record(prelude):
        options = {"backend": "software", "lean": True, "stdout": subprocess.DEVNULL}
        with mock.patch.object(client, "_BOOTSTRAP", prelude + start):
            ptcap.run(["gzip", "-cn", file], output=bench.scratch / "timed", force=True, **options)

    plain = "from ptcap.capture.software.tracing.timestamps import Timestamps; "
    jobs = partial(record, plain), partial(record, plain + "Timestamps.take = lambda _: 60; ")
    what = "Recording gzip with periodic timestamps"
    bench.compare(what, jobs[0], "without", jobs[1], at_most=1.03, runs=8 * bench.runs)


def _growth(bench, name, small, large):
    longer, shorter = bench.times(large, small, warm_up=False, runs=1)
    beside, ratio = f"the small trace: {format_time(shorter)}", longer / shorter
    what = f"{name}, 10 times the trace"
    bench.row(what, format_time(longer), beside, f"{ratio:.2f}", verdict(ratio, 10))
    bench.memory("its peak memory", large, at_most=MOST_MEMORY)


def _requests(scratch, count):
    argv = [build("answers/requests.c"), str(count)]
    return ptcap.run(argv, output=scratch / f"requests-{count}", backend="software", lean=True).path


def _gzips(scratch, size):
    """Of two files that differ in their middle."""
    data, sessions = text(size), []
    for mark in "ab":
        file = scratch / "input"
        file.write_bytes(data[: size // 2] + mark.encode() + data[size // 2 :])
        options = {"backend": "software", "lean": True, "stdout": subprocess.DEVNULL}
        output = scratch / f"gzip-{size}-{mark}"
        sessions.append(ptcap.run(["gzip", "-cn", file], output=output, **options).path)
    return sessions


def _report(session):
    return [PTCAP, "report", "-j1", session]
