"""The plugin, in a pytest of its own."""

import os
import re
import subprocess
import sys

import ptcap
from ptcap import decode

TESTS = """
import zlib, pytest

def test_passes(): pass

@pytest.mark.xfail
def test_expected(): assert 0

@pytest.mark.parametrize("name", ["../a b"])
def test_fails(name): assert zlib.adler32(b"x" * 100) == 0

def test_within(instruction_budget):
    with instruction_budget(20_000):
        pass
    with instruction_budget(500_000, under="adler32_z") as spent:
        zlib.adler32(b"x" * 10_000)
    assert spent.instructions > 10_000

def test_beyond(instruction_budget):
    with instruction_budget(20_000):
        sum(range(10_000))
"""


def run(folder, *options, status):
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "ptcap.pytest_plugin", *options]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def test_failures_keep_their_sessions_and_budgets_hold(tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    output = run(tmp_path, "--ptcap=failed", status=1)
    assert "2 failed, 2 passed, 1 xfailed in" in output, output
    kept = dict(re.findall(r"^test_it.py::(\w+).*: (/.*)$", output, re.M))
    assert kept.keys() == {"test_fails", "test_beyond"}
    assert f"its trace is kept: ptcap report {kept['test_fails']}" in output
    ran = [
        entry.function.name for entry in decode.profile(ptcap.load(kept["test_fails"])).functions
    ]
    assert any("adler32" in name for name in ran)
    assert re.search(r"the block ran [\d,]{7,} instructions, and its budget is 20,000", output)
    assert len([*(tmp_path / "ptcap-tests").iterdir()]) == 3


def test_unused_it_imports_and_writes_nothing(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys\ndef test_it():\n"
        "    loaded = {name for name in sys.modules if name.startswith('ptcap.')}\n"
        "    assert loaded <= {'ptcap.errors', 'ptcap.lazy', 'ptcap.text', 'ptcap.pytest_plugin'}\n"
    )
    run(tmp_path, status=0)
    assert not (tmp_path / "ptcap-tests").exists()
