"""Runs the real gdb on a session."""

import os
import re
import shutil
from functools import cache

import ptcap
from tests.support import PROGRAMS, build, ptcap_command, tool

TOUR = PROGRAMS / "debugger" / "tour.cpp"


def gdb():
    """PTCAP_TEST_GDB names another than the system's."""
    return shutil.which(os.environ.get("PTCAP_TEST_GDB", "gdb")) or tool("gdb")


def drive(session, *commands, options=(), **how):
    """What each command printed, after what gdb did as it started."""
    script = [word for command in commands for word in ("-ex", r"echo <>\n", "-ex", command)]
    arguments = ["gdb", session.path, "--gdb", gdb(), *options, "--", "-nx", "-batch", *script]
    streams = {"capture_output": False, "stdout": -1, "stderr": -2}
    done = ptcap_command(*arguments, "-ex", r"echo <>\n", **streams, **how)
    assert not re.search("Traceback|Python Exception|internal-error", done.stdout), done.stdout
    return done.stdout.split("<>\n")[:-1]


def check(session, *steps, **how):
    """A step is a command, or a command and then patterns that its output must have."""
    steps = [(step,) if isinstance(step, str) else step for step in steps]
    start, *outputs = drive(session, *(step[0] for step in steps), **how)
    for number, ((command, *patterns), output) in enumerate(zip(steps, outputs, strict=True)):
        for pattern in patterns:
            assert re.search(pattern, output, re.S), f"{number}: {command}\n{output}"
    return start


def frames(*names):
    """The pattern of a whole backtrace."""
    lines = (rf"#{n} +(0x\w+ in )?{re.escape(name)}( [^\n]*)?\n" for n, name in enumerate(names))
    return rf"\A{''.join(lines)}\Z"


def line(comment):
    """The place in the tour that has this comment."""
    lines = TOUR.read_text().splitlines()
    (number,) = (n for n, text in enumerate(lines, 1) if text.endswith(f"// {comment}"))
    return f"tour.cpp:{number}"


@cache
def tour(*arguments, **options):
    """The program is gone by the time that gdb starts."""
    built = build(TOUR, "-O0")
    program = built.with_name(f"tour-{os.getpid()}")
    shutil.copy(built, program)
    try:
        return ptcap.run([program, *map(str, arguments)], backend="software", **options)
    finally:
        program.unlink()
