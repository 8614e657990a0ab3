"""`ptcap verify`."""

from __future__ import annotations

from pathlib import Path

import click

from ptcap.cli import _show
from ptcap.cli._progress import progress
from ptcap.decode import packet_counts
from ptcap.reader.problems import Problem
from ptcap.reader.session.directory import Session, Stream, load
from ptcap.reader.session.verify import find_damage
from ptcap.text import plural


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
    damaged = {problem.stream for problem in damage}
    overflows = _count_overflows(session, [s for s in session.streams if s.file not in damaged])
    problems = [*damage, *session.problems, *(_overflow(*count) for count in overflows.items())]
    complete = session.complete and not overflows
    if as_json:
        listed = [problem.to_json() for problem in problems]
        verdict = {"ok": complete and not damage, "complete": complete, "damaged": bool(damage)}
        counted = {"overflows": sum(overflows.values()), "problems": listed}
        _show.echo_json({"path": session.path, **verdict, **counted})
    else:
        faults = ["damaged"] * bool(damage) + ["incomplete"] * (not complete)
        verdict_line = f"{_show.quoted(session.path)} is {' and '.join(faults) or 'whole'}"
        _show.echo_lines([*_show.problem_lines(problems), verdict_line])
    return 0 if complete and not damage else 1


def _count_overflows(session: Session, streams: list[Stream]) -> dict[str, int]:
    """Loss inside the CPU, which only its packets show."""
    counts = {}
    done, total = 0, sum(stream.size for stream in streams)
    with progress("reading packets") as update:

        def report(part: int, _: int) -> None:
            if update:
                update(done + part, total)

        for stream in streams:
            if found := packet_counts(session, [stream], progress=report).get("OVF"):
                counts[stream.file] = found.packets
            done += stream.size
    return counts


def _overflow(stream: str, packets: int) -> Problem:
    return Problem(
        "overflow",
        f"the CPU's own buffer overflowed {plural(packets, 'time')} in {stream}",
        stream,
        remedy="make less trace: record without cyc, with a longer mtc_period, or with --filter",
    )
