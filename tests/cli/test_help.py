"""Help, completion, and what starting the command costs."""

import os
import subprocess
import sys
from itertools import chain

import pytest

from ptcap.cli import COMMANDS, cli
from tests.support import ROOT, ptcap_command


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_examples_and_its_options_are_in_the_manual(name):
    assert f"ptcap {name}" in ptcap_command(name, "--help").stdout.partition("Examples:")[2]
    manual = (ROOT / "docs" / "commands.md").read_text()
    options = [max(option.opts, key=len) for option in cli.get_command(None, name).params]
    assert [option for option in options if option[0] == "-" and option not in manual] == []


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("ptcap re", ["report"]),
        ("ptcap run --tri", ["--trigger"]),
        ("ptcap run --backend s", ["software"]),
        ("ptcap export per", ["perfetto", "perf"]),
    ],
)
def test_completion_in_bash(line, wanted):
    script = f"""
        eval "$(_PTCAP_COMPLETE=bash_source ptcap)"
        COMP_WORDS=({line}) COMP_CWORD={line.count(" ")}
        _ptcap_completion ptcap && echo "${{COMPREPLY[@]}}"
    """
    env = {**os.environ, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=env, text=True).split() == wanted


def test_help_lists_each_command_once_under_what_it_is_for():
    text = ptcap_command("--help").stdout.partition("Options:")[2]
    groups = [part.splitlines() for part in text.split("\n\n")[1:]]
    listed = {lines[0]: [line.split()[0] for line in lines[1:]] for lines in groups}
    assert {"run", "attach", "extract"} <= set(listed["Get a trace:"])
    modules = (ROOT / "src" / "ptcap" / "cli" / "commands").glob("[a-z]*.py")
    assert sorted(chain(*listed.values())) == sorted(m.stem.replace("_", "-") for m in modules)


def test_help_imports_no_command():
    argv = [sys.executable, "-X", "importtime", "-m", "ptcap", "--help"]
    imports = subprocess.run(argv, capture_output=True, text=True, check=True).stderr.split()
    ours = {name for name in imports if name.startswith("ptcap")}
    assert ours == {"ptcap", "ptcap.cli", "ptcap.errors", "ptcap.lazy", "ptcap.text"}


def test_bad_usage():
    assert "No such command" in ptcap_command("nonsense", status=2).stderr
    assert "Missing argument" in ptcap_command("info", status=2).stderr
