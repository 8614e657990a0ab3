"""Programs that others wrote give their native results when traced."""

import random
import re
import subprocess
import sys

import pytest

from ptcap import decode
from tests.capture.software.helpers import record, record_as_native
from tests.judges import perf
from tests.support import PROGRAMS, missing, tool

HOT_JAVASCRIPT = """
const collatz = n => { let i = 0; for (; n > 1; i++) n = n % 2 ? 3 * n + 1 : n / 2; return i };
let total = 0;
for (let n = 1; n < 20000; n++) total += collatz(n) + /7+$/.test(String(n));
console.log(total, collatz(27.0), collatz("6"));
"""
COMMANDS = {
    "gzip": ["gzip", "-c"],
    "python3": [sys.executable, "-S", "-c", "import json; print(json.dumps([2**99, 'é']))"],
    "git": ["git", "hash-object", "--stdin"],
    "gcc": ["gcc", "-O1", "-S", "-DANSWER=2", "-o-", PROGRAMS / "behaviour" / "plugin.c"],
    "sqlite3": [
        "sqlite3",
        ":memory:",
        "create table t(n); insert into t values (3), (4); select sum(n * n) from t",
    ],
    "pipeline": ["sh", "-c", "sort | uniq -c | head -3"],
    "make": ["make", "-sj2", "-f/dev/null", "--eval=all: a b; @echo $^", "--eval=a b:; @:"],
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_program_gives_its_native_output(name):
    text = " \n".join(map(str, random.Random(1).choices(range(999), k=20_000))).encode()
    session = record_as_native([tool(COMMANDS[name][0]), *COMMANDS[name][1:]], input=text)
    assert (session.returncode, bool(session.stdout)) == (0, True)
    assert perf.errors(session.path / "perf.data") == []


def test_node_and_the_code_that_it_generates():
    session = record_as_native([tool("node"), "-e", HOT_JAVASCRIPT])
    assert session.returncode == 0
    assert sum(mapping.filename == "//anon" for mapping in session.mappings) > 5
    assert not decode.profile(session).gaps


@pytest.mark.soak
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("suite", ["test_signal", "test_threading", "test_ctypes"])
def test_cpythons_own_suite(suite, tmp_path):
    def outcomes(output):
        return re.findall(rb"^(?:Ran \d+ tests|OK.*|FAILED.*|(?:FAIL|ERROR): .*)", output, re.M)

    if subprocess.run([sys.executable, "-c", f"import test.{suite}"], check=False).returncode:
        missing("this Python was installed without its test suite")
    argv = [sys.executable, "-S", "-m", "test", "-v", suite]
    native = subprocess.run(argv, cwd=tmp_path, stdout=subprocess.PIPE, check=False)
    traced = record(argv, cwd=tmp_path, cpu="all", last="1M", timeout=None)
    assert outcomes(traced.stdout) == outcomes(native.stdout) != []
    assert (traced.returncode, traced.problems) == (native.returncode, [])
