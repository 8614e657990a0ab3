"""Running the programs under tests/programs/behaviour, traced and not."""

import contextlib
import os
import subprocess

from ptcap.capture.caller import client
from tests import supervisors
from tests.judges import libipt, perf
from tests.support import ROOT, build, tool

DEFAULTS = {"backend": "software", "stdout": subprocess.PIPE, "timeout": 200}


def behaviour(source, *flags):
    return build(f"behaviour/{source}", *flags)


def record(argv, **options):
    return supervisors.run(argv, **DEFAULTS | options)


def record_as_native(argv, *, problems=(), **options):
    """Record, and check that the program has behaved as it does untraced."""
    same = {name: options[name] for name in ("cwd", "env", "input") if name in options}
    native = subprocess.run(argv, stdout=subprocess.PIPE, check=False, **same)
    session = record(argv, **options)
    assert (session.stdout, session.returncode) == (native.stdout, native.returncode)
    assert [problem.kind for problem in session.problems] == list(problems), session.problems
    return session


def passes(argv, **options):
    """Record a program that checks itself, and check that libipt decodes it with no error."""
    session = record_as_native(argv, **options)
    assert session.stdout.endswith(b"ok\n")
    assert len(libipt.instructions(session)) == len(session.streams)
    return session


def flows(session):
    """Each thread's instructions, in the order of the threads' ids."""
    return [flow for _, flow in sorted(libipt.instructions(session).items())]


def patch_supervisor(monkeypatch, statement):
    """Have supervisors run a statement first."""
    prelude = f"import sys; sys.path.append({str(ROOT)!r}); {statement}; "
    monkeypatch.setattr(client, "_BOOTSTRAP", prelude + client._BOOTSTRAP)


def stops_counter(monkeypatch, folder):
    """A function that tells how many stops supervisors have handled since it was last called."""
    tally = folder / "stops"
    patch_supervisor(
        monkeypatch,
        "from ptcap.capture.software.tracing.loop import PtraceLoop as Loop; "
        f"handle = Loop._handle; tally = open({str(tally)!r}, 'ab', buffering=0); "
        "Loop._handle = lambda *arguments: tally.write(b'.') and handle(*arguments)",
    )

    def stops():
        count = tally.stat().st_size
        os.truncate(tally, 0)
        return count

    return stops


def worker(*flags):
    return behaviour("worker.c", "-no-pie", *flags)


def extent_of(program, name):
    """The addresses of a function, in a program that is not position independent."""
    symbols = subprocess.check_output([tool("nm"), "--print-size", program], text=True)
    row = next(row for row in map(str.split, symbols.splitlines()) if row[-1] == name)
    return range(int(row[0], 16), int(row[0], 16) + int(row[1], 16))


def address_of(program, name):
    return extent_of(program, name).start


def calls_by_perf(session, name):
    """How many calls of a function perf finds."""
    calls = perf.script(session.path / "perf.data", "--itrace=c", "--fields=addr,sym")
    return sum(line.split()[-1] == name for line in calls)


@contextlib.contextmanager
def running(argv, **options):
    """A process with pipes, which is killed on the way out if it is still there."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0, **options}
    with subprocess.Popen(list(map(str, argv)), **options) as process:
        try:
            yield process
        finally:
            process.kill()
