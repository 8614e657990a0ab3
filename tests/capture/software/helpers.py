"""Running the programs under tests/programs/behaviour, traced and not."""

import subprocess

import ptcap
from ptcap.capture import client
from tests.judges import libipt
from tests.support import ROOT, build


def behaviour(source, *flags):
    return build(f"behaviour/{source}", *flags)


def record(argv, **options):
    options = {"backend": "software", "stdout": subprocess.PIPE, "timeout": 200, **options}
    return ptcap.run(argv, **options)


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
