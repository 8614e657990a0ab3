"""The page: writing it, and using it in Chromium."""

import statistics
import subprocess
import sys

import ptcap
from scripts.benchmarks import PTCAP, execute, format_time
from tests.judges.browser import browser

# Each is timed up to the frame that shows it. Doing one twice gives the first view again.
ACTIONS = {
    "a letter of a search": "search.value = search.value ? '' : 'm'; search.oninput()",
    "a zoom": "(window.reset ?? flames.children[4]).click()",
    "choosing a function": "(panel.hidden ? rows.firstChild : merge.nextElementSibling).click()",
    "switching inlined calls": "inline.click()",
}
TIMED = """new Promise((done) => {{
  const start = performance.now();
  {};
  requestAnimationFrame(() => setTimeout(() => done((performance.now() - start) / 1000)));
}})"""


def run(bench):
    argv = [sys.executable, *(["-S", "-c", "pass"] if bench.quick else ["-m", "pydoc", "json"])]
    execute(argv)  # so that it runs from bytecode
    options = {"backend": "software", "lean": True, "stdout": subprocess.DEVNULL}
    session = ptcap.run(argv, output=bench.scratch / "python", **options)
    path, report = bench.scratch / "page.html", [PTCAP, "report", "-j1", session.path]
    what = f"`report --html` of `python {' '.join(argv[1:])}`"
    bench.compare(
        what, [*report, "--html", path], "`--tree`", [*report, "--tree"], runs=1, warm_up=False
    )
    with browser() as page:
        (opening,) = bench.times(lambda: page.open(path), runs=3)
        paths = page.evaluate("JSON.parse(data.textContent).forests.native.size")
        bench.row(f"its size, with {paths:,} call paths", f"{path.stat().st_size / 1e6:.1f} MB")
        bench.row("opening it", format_time(opening))
        for what, action in ACTIONS.items():
            page.open(path)
            seconds = [page.evaluate(TIMED.format(action)) for _ in range(2 * bench.runs)]
            bench.row(what, format_time(statistics.median(seconds[::2])))
