"""Python functions as frames, against Python's own stacks."""

import ast
import json
import os
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

import ptcap
from ptcap import decode
from tests.decode.programs import record
from tests.support import PROGRAMS, ROOT, new_python, ptcap_command, tool

SCRIPT = str(PROGRAMS / "names" / "stacks.py")


@cache
def recorded():
    return record(new_python(), "-S", SCRIPT, python=True)


def paths_of(profile):
    """Each node, with the functions that lead to it."""
    path = []
    for depth, node in profile.walk():
        path[depth:] = [node.function]
        yield path, node


def test_the_stacks_are_pythons_own():
    profile, stacks = decode.profile(recorded(), python=True), Counter()
    for path, node in paths_of(profile):
        if node.function.name == "probe":
            stacks[tuple(function.name for function in path if function.file == SCRIPT)] += (
                node.calls
            )
    assert stacks == Counter(map(tuple, ast.literal_eval(recorded().stdout.decode())))
    assert sum(entry.instructions for entry in profile.functions) == profile.instructions
    assert not Path(f"/tmp/perf-{recorded().target.pid}.map").exists()


def test_the_interpreter_is_folded_and_extensions_stay_below():
    report = json.loads(
        ptcap_command("report", recorded().path, "--python", "--tree", "--json").stdout
    )
    functions = {(function["name"], function["file"]): function for function in report["functions"]}
    feed = functions["Parser.feed", SCRIPT]
    assert (feed["kind"], feed["calls"], feed["instructions"] > 600) == ("python", 6, True)
    assert functions["[interpreter]", None]["kind"] == "native"
    assert not [name for name, _ in functions if name.startswith("_PyEval")]
    tree = report["tree"]
    at = next(index for index, node in enumerate(tree) if node["name"] == "Parser.digest")
    assert (tree[at + 1]["depth"] - tree[at]["depth"], tree[at + 1]["kind"]) == (1, "native")
    assert report["missing"] == []


@pytest.mark.parametrize(
    ("flags", "options", "cause"),
    [
        (["-V"], [], "recorded without --python"),
        (["-SIV"], ["--python"], "with -I, Python ignores"),
    ],
)
def test_no_frames_are_explained(tmp_path, flags, options, cause):
    argv = [new_python(), *flags, "-c", "pass"]
    summary = ptcap_command("run", "-o", tmp_path / "out", *options, "--", *argv).stderr
    assert (cause in summary) == bool(options)
    assert cause in ptcap_command("report", tmp_path / "out", "--python").stdout


@pytest.mark.parametrize(
    ("name", "cause"), [("python3.11", "Python 3.11 gives"), ("app", "no CPython was among")]
)
def test_what_cannot_have_frames_is_explained(tmp_path, name, cause):
    (tmp_path / name).write_bytes(Path(tool("true")).read_bytes())
    (tmp_path / name).chmod(0o755)
    session = record(tmp_path / name, python=True)
    assert cause in ptcap_command("report", session.path, "--python").stdout


@pytest.mark.parametrize("flags", [[], ["-Xperf"]])
def test_attach_needs_the_frames_to_be_on(flags):
    code = "import time\ndef nap(): time.sleep(0.01)\nprint(flush=True)\nwhile True: nap()"
    with subprocess.Popen(
        [new_python(), "-S", *flags, "-c", code], stdout=subprocess.PIPE
    ) as child:
        try:
            child.stdout.readline()
            if flags:
                session = ptcap.attach(child.pid, python=True, duration=1, backend="software")
                assert "nap" in {
                    f.function.name for f in decode.profile(session, python=True).functions
                }
            else:
                with pytest.raises(ptcap.UsageError, match="-X perf"):
                    ptcap.attach(child.pid, python=True, duration=1)
        finally:
            child.kill()
            Path(f"/tmp/perf-{child.pid}.map").unlink(missing_ok=True)


REGION = """
import os, sys, ptcap
sys.executable = sys.argv[1]  # whose ptcap, with its C code, runs the supervisor
def inner(): pass
def outer():
    for _ in range(7): inner()
tracer = ptcap.trace(output=sys.argv[2], python=True, backend="software")
for _ in range(2): tracer.call(outer)
tracer.close()
os.unlink(f"/tmp/perf-{os.getpid()}.map")
assert not sys.is_stack_trampoline_active()
"""


def test_a_region(tmp_path):
    command = [new_python(), "-c", REGION, sys.executable, tmp_path / "out"]
    home = Path(ptcap.__file__).parent.parent
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(home)}, check=True, cwd=ROOT)
    calls = Counter()
    for path, node in paths_of(decode.profile(ptcap.load(tmp_path / "out"), python=True)):
        calls[tuple(function.name for function in path[-2:])] += node.calls
    assert calls["outer", "inner"] == 14


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="this Python has frames")
def test_a_region_of_an_older_python_is_refused():
    with pytest.raises(ptcap.UnavailableError, match=r"CPython 3\.12"), ptcap.trace(python=True):
        pass
