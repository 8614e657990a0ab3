"""A script that waits on --ready-file's FIFO is let go, however ptcap ends."""

import os
import subprocess
import sys

import pytest

from tests.support import PTCAP


@pytest.mark.parametrize(
    ("arguments", "is_live"),
    [
        (["run", "true"], True),
        (["run", "/nonexistent"], False),
        (["run", "--last=much", "true"], False),
        (["run", "--no-such-flag", "true"], False),
        (["run", "--dry-run", "true"], False),
        (["attach", str(2**31 - 1)], False),
        (["attach"], False),
    ],
)
def test_the_reader_gets_a_line_or_the_end(tmp_path, arguments, is_live):
    os.mkfifo(tmp_path / "live")
    verb, *rest = arguments
    with subprocess.Popen([*PTCAP, verb, "--ready-file=live", *rest], cwd=tmp_path):
        assert (tmp_path / "live").read_text().strip().isdecimal() == is_live


def test_a_fifo_that_nobody_reads_does_not_hold_ptcap(tmp_path):
    os.mkfifo(tmp_path / "live")
    impatient = (
        "from ptcap import __main__; from ptcap.cli import _ready_file; "
        "_ready_file._PATIENCE /= 50; __main__.main()"
    )
    command = [sys.executable, "-c", impatient, "run", "--ready-file", "live", "sh", "-c", "exit 7"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 7
