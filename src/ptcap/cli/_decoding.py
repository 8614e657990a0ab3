"""What the commands that decode have in common."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click

from ptcap.cli import _show
from ptcap.elf.short_names import shorten
from ptcap.text import address_ranges, plural

if TYPE_CHECKING:
    from ptcap.decode import Function, Gap, Gaps
    from ptcap.reader import Session

LISTED_GAPS = 3  # of each kind
DEEPEST_INDENT = 40
COLLECT_EVERY = 1_000_000  # objects; symbols and nodes are many, and none is garbage

_MISLEADING = (
    "doubtful-image",
    "misplaced-image",
    "untimed-code",
    "mixed-threads",
)  # nothing is lost, but answers may be wrong
_REMEDIES = {
    "overflow": "record less at once, as with --filter or --preset coverage",
    "missing-code": "`ptcap info` says why the code was not saved",
    "bad-packet": "`ptcap verify` says whether the session was altered",
}

thread_option = click.option("--tid", type=int, help="Only this thread.")
inline_option = click.option(
    "--inline", is_flag=True, help="Count inlined calls as functions of their own."
)
python_option = click.option(
    "--python", is_flag=True, help="Count the interpreter as the Python that it runs."
)
jobs_option = click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="Decode in N processes. By default, as many as the trace's size and the CPUs warrant.",
)


def gap_json(gap: Gap) -> dict[str, object]:
    return {**gap._asdict(), "message": str(gap)}


def fault_lines(session: Session) -> list[str]:
    """The files that have changed since they were recorded, and the trace that was lost."""
    losses = [p for p in session.problems if p.is_loss or p.kind in _MISLEADING]
    return _show.problem_lines([*session.checksums.damage(), *losses])


def missing_lines(session: Session, gaps: Gaps) -> list[str]:
    """What a report of the whole trace leaves out."""
    lines = fault_lines(session)
    for kind, count in gaps.counts.items():
        found = [gap for gap in gaps if gap.kind == kind]
        if kind == "window":
            lines.append(f"only {plural(count, 'window')} of trace (snapshots or samples) recorded")
            continue
        if kind in ("missing-code", "altered"):
            files = Counter(gap.filename or _unnamed(gap) for gap in found)
            names = ", ".join(name for name, _ in files.most_common(LISTED_GAPS))
            more = ", and others" if len(files) > LISTED_GAPS else ""
            lines.append(f"{kind}: {plural(count, 'gap')}, in {names}{more}")
            if unmapped := [gap.address for gap in found if gap.address and not gap.filename]:
                lines.append(f"{kind}: no image is at {address_ranges(unmapped)}")
        else:
            lines += [f"{kind}: {gap}" for gap in found[:LISTED_GAPS]]
            lines += [f"{kind}: and {count - LISTED_GAPS:,} more"] * (count > LISTED_GAPS)
        lines += [f"  fix: {_REMEDIES[kind]}"] if kind in _REMEDIES else []
    if session.config.filter:
        lines.append("what ran outside --filter was not recorded")
    if not session.config.branch:
        lines.append("branches were not traced (branch=0); `ptcap packets` shows what was")
    if not (session.config.tsc and session.clock) and _shares_a_cpu(session):
        lines.append("the trace has no times, so all that a CPU ran is credited to one thread")
    return lines


def missing_json(lines: list[str]) -> list[str]:
    """Without their fixes."""
    return [line for line in lines if not line.startswith(" ")]


def no_python_lines(session: Session) -> list[str]:
    from ptcap.answers.python_calls import why_no_python

    cause, fix = why_no_python(session)
    return [f"no Python frames were seen: {cause}", f"  fix: {fix}"]


def _unnamed(gap: Gap) -> str:
    return gap.stream if gap.kind == "altered" else "unmapped memory"


def _shares_a_cpu(session: Session) -> bool:
    return any(stream.cpu is not None for stream in session.streams) and len(session.threads) > 1


def table(rows: Sequence[Sequence[str]], alignment: str, indent: str = "") -> Iterable[str]:
    """Rows in columns, each aligned by a `<` or a `>`. Empty columns take no room."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, alignment, widths, strict=True)
        yield (
            indent + "  ".join(f"{c:{side}{width}}" for c, side, width in cells if width)
        ).rstrip()


def tree_indent(depth: int) -> str:
    return "  " * min(depth, DEEPEST_INDENT) + f"[{depth}] " * (depth > DEEPEST_INDENT)


def pruning_note(min_share: float) -> str:
    return f"calls below {min_share:g}% are left out; --min-share 0 lists all"


def label(function: Function, width: int) -> str:
    """Its name, for people."""
    return shorten(function.name, width) + " (inlined)" * (function.kind == "inline")


def duration(nanoseconds: int | None) -> str:
    if nanoseconds is None:
        return ""
    for scale, unit in ((10**9, "s"), (10**6, "ms"), (10**3, "us")):
        if nanoseconds >= scale:
            return f"{nanoseconds / scale:.2f} {unit}"
    return f"{nanoseconds} ns"
