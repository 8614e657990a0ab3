"""`ptcap verify`."""

from __future__ import annotations

from pathlib import Path

import click

from ptcap.cli import _show
from ptcap.cli._progress import progress
from ptcap.reader.session import load
from ptcap.reader.verify import find_damage


@click.command("verify")
@_show.session_argument
@_show.json_option
def command(path: Path, as_json: bool) -> int:
    """Check that a session is whole: no file missing, cut or altered, and no trace lost.

    Exits 1 if it is damaged or incomplete. A missing image is listed, but is neither.

    \b
    Examples:
      ptcap verify out
      ptcap verify --json out | jq .problems
    """
    session = load(path)
    with progress("verifying") as update:
        damage = find_damage(session, update)
    problems = [*damage, *session.problems]
    complete = session.complete
    if as_json:
        listed = [problem.to_json() for problem in problems]
        verdict = {"ok": complete and not damage, "complete": complete, "damaged": bool(damage)}
        _show.echo_json({"path": session.path, **verdict, "problems": listed})
    else:
        faults = ["damaged"] * bool(damage) + ["incomplete"] * (not complete)
        verdict_line = f"{_show.quoted(session.path)} is {' and '.join(faults) or 'whole'}"
        _show.echo_lines([*_show.problem_lines(problems), verdict_line])
    return 0 if complete and not damage else 1
