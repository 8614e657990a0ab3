"""What a program really runs, by a bare single-stepper."""

import contextlib
import ctypes
import os
import subprocess
import tempfile
from array import array
from pathlib import Path

from tests.support import build

ADDR_NO_RANDOMIZE = 0x40000


@contextlib.contextmanager
def fixed_addresses():
    """Programs that this thread starts meanwhile are laid out the same each time."""
    personality = ctypes.CDLL(None).personality
    before = personality(0xFFFFFFFF)
    assert personality(before | ADDR_NO_RANDOMIZE) != -1
    try:
        yield
    finally:
        personality(before)


def instructions(argv, *, cpu, **options):
    """The address of each instruction of a program that has one thread and exits 0."""
    stepper = build(Path(__file__).with_suffix(".c"))
    with tempfile.NamedTemporaryFile() as output:
        subprocess.run(
            [stepper, output.name, *argv],
            check=True,
            preexec_fn=lambda: os.sched_setaffinity(0, [cpu]),
            **options,
        )
        return array("Q", output.read())
