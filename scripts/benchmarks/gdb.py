"""Stepping in gdb."""

import json
import statistics
import subprocess

import ptcap
from ptcap import decode
from scripts.benchmarks import PTCAP, format_time, text, verdict
from tests.support import build

MOST_MEMORY = 500
INSTANT = 100  # milliseconds
STEPS = "reverse-stepi", "stepi", "reverse-step", "step", "reverse-next", "next"

# Runs in gdb. The breakpoint is never hit, and lies among the hottest code.
MEASURE = """
import gdb, json, os, time

def timed(command):
    start = time.perf_counter()
    gdb.execute(command, to_string=True)
    return time.perf_counter() - start

def peak(pid):
    return int(open(f"/proc/{pid}/status").read().split("VmHWM:")[1].split()[0]) * 1024 / 1e6

for address in ADDRESSES:
    gdb.execute(f"break *{address}")
found = {"across": timed("reverse-continue"), "steps": []}
assert " is at 0," in gdb.execute("ptcap position", to_string=True)
gdb.execute("delete")
for position in POSITIONS:
    gdb.execute(f"ptcap goto {position}")
    found["steps"] += [timed(command) for command in STEPS]
(stub,) = open(f"/proc/self/task/{os.getpid()}/children").read().split()
json.dump({**found, "memory": peak("self") + peak(stub)}, open(FOUND, "w"))
"""


def run(bench):
    """gzip has no lines to step by."""
    size = 200_000 if bench.quick else 7_000_000
    _measure(bench, "gzip", ["gzip"], STEPS[:2], input=text(size))
    count = 20_000 if bench.quick else 5_300_000
    _measure(bench, "a server's requests", [build("answers/requests.c"), str(count)], STEPS)


def _measure(bench, name, argv, steps, **options):
    options |= {"backend": "software", "lean": True, "stdout": subprocess.DEVNULL}
    session = ptcap.run(argv, output=bench.scratch / name, **options)
    total = decode.profile(session, tree=False).instructions
    gdb = [PTCAP, "gdb", session.path, "--", "-nx", "-batch"]
    own_start = ["gdb", "-nx", "-batch", "-ex", "catch syscall exit_group", "-ex", "run"]
    runs = min(bench.runs, 3)
    prompt, report, start = bench.times(
        gdb, [PTCAP, "report", "-j1", session.path], [*own_start, "/bin/true"], runs=runs
    )
    beside = f"`report -j1`: {format_time(report)}"

    def row(what, seconds, allowed=0):
        ratio = (seconds - allowed) / report
        less = f", after gdb's own {format_time(allowed)}" if allowed else ""
        bench.row(what, format_time(seconds), beside + less, f"{ratio:.2f}", verdict(ratio, 3))

    row(f"the first prompt, {name} ({total / 1e6:,.0f} million instructions)", prompt, start)
    script, result = bench.scratch / "measure.py", bench.scratch / "found"
    given = {
        "ADDRESSES": [_never_run(session)],
        "POSITIONS": [total * tenth // 10 for tenth in range(1, 10)],
        "STEPS": steps,
        "FOUND": str(result),
    }
    script.write_text("".join(f"{key} = {value!r}\n" for key, value in given.items()) + MEASURE)
    found = []
    for _ in range(runs):
        subprocess.run([*gdb, "-x", script], check=True, capture_output=True)
        found.append(json.loads(result.read_text()))
    row("`reverse-continue` across all of it", statistics.median(f["across"] for f in found))
    taken = [seconds for one in found for seconds in one["steps"]]
    median = statistics.median(taken)
    figure = f"{format_time(median)}, and at worst {format_time(max(taken))}"
    bench.row(f"a step: {', '.join(steps)}", figure, target=verdict(median * 1e3, INSTANT, " ms"))
    memory = max(one["memory"] for one in found)
    target = verdict(memory, MOST_MEMORY, " MB")
    bench.row("peak memory of gdb and the stub", f"{memory:.0f} MB", target=target)


def _never_run(session):
    """The first address from the start of the hottest function on that never ran."""
    cursor = decode.Cursor(session)
    cursor.seek(cursor.end().instructions // 2)
    blocks = decode.coverage(session).blocks
    hottest = decode.profile(session, tree=False).functions[0].function
    while cursor.function != hottest:
        cursor.step()
    place = cursor.stack(sources=False)[0].place
    ran = {
        offset
        for span in blocks
        if span.image == hottest.image
        for offset in range(span.offset, span.offset + span.size)
    }
    offset = next(at for at in range(hottest.offset, 1 << 32) if at not in ran)
    return place.address - place.offset + offset
