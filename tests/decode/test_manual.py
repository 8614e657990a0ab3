"""The manual's examples of decoding."""

import re
import shlex
import subprocess
import sys

from ptcap import decode
from tests.decode.programs import counted
from tests.support import ROOT, ptcap_command

MANUAL = (ROOT / "docs/decoding.md").read_text()
LIBRARY, CURSOR = re.findall(r"```python\n(import ptcap\n.*?)```", MANUAL, re.DOTALL)


def test_the_library_example():
    printed = subprocess.check_output([sys.executable, "-c", LIBRARY], text=True)
    assert re.search(r"^opendir after \d+ instructions$", printed, re.MULTILINE)
    assert re.search(r"^[1-9]\d+ new edges$", printed, re.MULTILINE)


def test_the_example_of_columns_and_a_cursor():
    *_, stack, text = subprocess.check_output(
        [sys.executable, "-c", CURSOR], text=True
    ).splitlines()
    assert re.fullmatch(r"\[.*'malloc'.*\]", stack)
    assert text.startswith(("jmp", "bnd jmp", "call"))


def test_the_commands(tmp_path):
    (tmp_path / "out").symlink_to(counted().path)
    pages = MANUAL + "".join((ROOT / "docs" / p).read_text() for p in ("report.md", "crashes.md"))
    commands = re.findall(r"^ptcap ((?:report|history|packets) [^#\n]*)$", pages, re.MULTILINE)
    assert len(commands) == 8
    for command in commands:
        fitted = re.sub(r"--tid 4242|--cpu 3", f"--tid {counted().streams[1].tid}", command)
        assert ptcap_command(*shlex.split(fitted), cwd=tmp_path).stdout


def test_every_public_function_is_described():
    functions = filter(str.islower, decode.__all__)
    assert [name for name in functions if f"`{name}(" not in MANUAL] == []


def test_every_public_type_is_described():
    types = [name for name in decode.__all__ if not name.islower()]
    assert [name for name in types if not re.search(rf"`{name}`|{name}\(", MANUAL)] == []
