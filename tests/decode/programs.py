"""The programs under tests/programs/decode, and their recordings."""

import subprocess
from functools import cache

from tests import supervisors
from tests.support import PROGRAMS, build


def program(source, *flags):
    return build(f"decode/{source}", *flags)


def record(*argv, **options):
    options = {"backend": "software", "stdout": subprocess.PIPE, "timeout": 200, **options}
    return supervisors.run(argv, **options)


@cache
def counted():
    """One recording of counted.c, for all the tests that only read it."""
    return record(program("counted.c", "-O2"))


@cache
def overflowed():
    """A crash by endless recursion, in a small stack."""
    return record("/bin/sh", "-c", f"ulimit -s 512; exec {program('crashes.c')} recurse")


def marked_line(source, mark):
    """The number of the line with the comment `line: MARK`."""
    lines = (PROGRAMS / "decode" / source).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if f"line: {mark} " in line)
