"""Decoding."""

import random
import subprocess

import ptcap
from ptcap import decode
from scripts.benchmarks import PTCAP, PYTHON, format_time, text, verdict
from tests.judges import libipt


def run(bench):
    size = 200_000 if bench.quick else 5_000_000
    small, large = (_gzip(bench.scratch, size * factor) for factor in (1, 10))
    python = ptcap.run([PYTHON, "-c", "pass"], output=bench.scratch / "python", backend="software")

    what = f"`report -j1`, gzip of {size / 1e6:g} MB ({_about(small)})"
    perf = _perf(small, "--itrace=e")
    bench.compare(what, _report(small), "perf script --itrace=e", perf, at_most=1 / 8)
    bench.compare("the same", _report(small), "libipt's block decoder", _libipt(small))
    what = f"`report -j1`, `python3 -c pass` ({_about(python)})"
    perf = _perf(python, "--itrace=cr")
    bench.compare(what, _report(python), "perf script --itrace=cr", perf, at_most=1)
    bench.compare("the same", _report(python), "libipt's block decoder", _libipt(python), at_most=1)
    inline = [*_report(python), "--inline"]
    bench.compare("the same with `--inline`", inline, "without", _report(python), at_most=2)
    _seeking(bench, small)
    _compiler(bench)

    growth = large.streams[0].size / small.streams[0].size
    longer, shorter = bench.times(_report(large), _report(small))
    beside, ratio = f"the small trace: {format_time(shorter)}", longer / shorter
    what = f"`report -j1`, {growth:.1f} times the trace"
    bench.row(what, format_time(longer), beside, f"{ratio:.2f}", verdict(ratio, round(growth, 1)))
    bench.compare("the same with `-j2`", _report(large, 2), "`-j1`", _report(large))
    peak = bench.memory("peak memory of `report -j1`, gzip", _report(small))
    bench.memory(
        f"the same, {growth:.1f} times the trace", _report(large), at_most=round(1.2 * peak)
    )


def _seeking(bench, session):
    cursor, chance = decode.Cursor(session), random.Random(1)
    end = cursor.end().instructions

    def seek():
        cursor.seek(chance.randrange(end))
        return cursor.instruction, cursor.stack(sources=False)

    what, whole = "a seek in the gzip trace, with its instruction and stack", "a whole decode"
    bench.compare(what, seek, whole, lambda: decode.profile(session, tree=False), at_most=0.1)


def _compiler(bench):
    """Much code, and millions of call paths."""
    header, source = "cstddef" if bench.quick else "regex", bench.scratch / "source.cpp"
    source.write_text(f"#include <{header}>\n")
    argv = ["g++", "-c", source, "-o", source.with_suffix(".o")]
    session = ptcap.run(argv, output=bench.scratch / "g++", backend="software")
    report = [PTCAP, "report", session.path]
    (seconds,) = bench.times(report, runs=1, warm_up=False)
    what = f"`report`, g++ on a file that includes `<{header}>` ({_about(session)})"
    bench.row(what, format_time(seconds), target=verdict(seconds, 12.6, " s"))
    bench.memory("peak memory of the same with `-j1`", _report(session), at_most=440)


def _gzip(scratch, size):
    options = {"backend": "software", "input": text(size), "stdout": subprocess.DEVNULL}
    return ptcap.run(["gzip"], output=scratch / f"gzip-{size}", **options)


def _about(session):
    trace = sum(stream.size for stream in session.streams)
    instructions = decode.profile(session, tree=False).instructions
    return f"{trace / 1e6:.1f} MB of PT, {instructions / 1e6:.0f} million instructions"


def _report(session, jobs=1):
    return [PTCAP, "report", f"-j{jobs}", session.path]


def _perf(session, option):
    return ["perf", "script", "-i", session.path / "perf.data", option]


def _libipt(session):
    (stream,) = session.streams
    command, changes = libipt.command("blocks", session, stream, stream.path)
    return lambda: subprocess.run(command, input=changes, stdout=subprocess.DEVNULL, check=True)
