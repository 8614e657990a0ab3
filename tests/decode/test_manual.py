"""The examples in docs/decoding.md."""

import re
import shlex
import subprocess
import sys

from ptcap import decode
from tests.decode.programs import counted
from tests.support import ROOT, ptcap_command

MANUAL = (ROOT / "docs/decoding.md").read_text()
ANSWERS = (ROOT / "docs/answers.md").read_text()


def test_the_library_example():
    example = re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1]
    printed = subprocess.check_output([sys.executable, "-c", example], text=True)
    assert re.search(r"^opendir after \d+ instructions$", printed, re.MULTILINE)
    assert re.search(r"^[1-9]\d+ new edges$", printed, re.MULTILINE)


def test_the_example_of_columns_and_a_cursor():
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/stacks.md").read_text(), re.DOTALL)[1]
    *_, stack, text = subprocess.check_output(
        [sys.executable, "-c", example], text=True
    ).splitlines()
    assert re.fullmatch(r"\[.*'malloc'.*\]", stack)
    assert text.startswith(("jmp", "bnd jmp", "call"))


def test_the_commands(tmp_path):
    (tmp_path / "out").symlink_to(counted().path)
    commands = re.findall(r"^ptcap (.*)$", MANUAL, re.MULTILINE)
    assert len(commands) == 8
    for command in commands:
        fitted = re.sub(r"--tid 4242|--cpu 3", f"--tid {counted().streams[1].tid}", command)
        assert ptcap_command(*shlex.split(fitted), cwd=tmp_path).stdout


def test_every_public_function_is_described():
    functions = filter(str.islower, decode.__all__)
    assert [name for name in functions if f"`{name}(" not in MANUAL + ANSWERS] == []


def test_every_public_type_is_described():
    types = [name for name in decode.__all__ if not name.islower()]
    assert [name for name in types if not re.search(rf"`{name}`|{name}\(", MANUAL + ANSWERS)] == []
