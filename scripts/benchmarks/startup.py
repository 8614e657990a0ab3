"""Start-up."""

import sys

from scripts.benchmarks import PTCAP, execute


def run(bench):
    session = bench.scratch / "session"
    execute([PTCAP, "run", "-q", "--backend=software", "-o", session, "--", "ls"])
    click = [sys.executable, "-c", "import click"]
    for what, arguments in (("--help", ["--help"]), ("info", ["info", session])):
        ours, runs = [PTCAP, *arguments], 6 * bench.runs
        bench.compare(f"`ptcap {what}`", ours, "`import click`", click, at_most=1.5, runs=runs)
