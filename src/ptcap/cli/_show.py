"""Sessions and their problems, as lines for people and as JSON for programs."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ptcap.text import plural, printable
from ptcap.units import format_size

if TYPE_CHECKING:
    from ptcap.reader import Problem, Session, Stream

LISTED_STREAMS = 8
LISTED_PROBLEMS = 5  # of each kind
SOFTWARE_TIMES = "times in a software trace include the overhead of tracing"
_SOURCES = {
    None: "a perf.data",
    "bare": "a bare stream",
    "lldb": "an lldb bundle",
    "export": "an export",
}

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
session_argument = click.argument("path", metavar="SESSION", type=click.Path(path_type=Path))


def echo_json(value: object, *, err: bool = False) -> None:
    """Print JSON, in ASCII. Paths become strings."""
    click.echo(json.dumps(value, indent=2, default=os.fspath), err=err)


def echo_lines(lines: Iterable[str], *, err: bool = False) -> None:
    """Print lines, with anything that a terminal would obey spelled as an escape."""
    if text := "\n".join(map(printable, lines)):
        click.echo(text, err=err)


def quoted(path: Path) -> str:
    """A path as a shell word: relative, where it is under the current directory."""
    import shlex

    try:
        name = str(path.absolute().relative_to(Path.cwd()))
    except (ValueError, OSError):
        name = str(path)
    return shlex.quote(f"./{name}" if name.startswith("-") else name)


def field(label: str, value: str) -> str:
    return f"{label:<10}{value}"


def summary_lines(session: Session, *, everything: bool = False) -> list[str]:
    """The backend, the CPUs, the streams, the mappings and the problems."""
    lines = [field("backend", backend_text(session))]
    if session.target and session.target.cpus:
        lines.append(field("cpu", cpu_list(session.target.cpus)))
    lines += stream_lines(session.streams, everything)
    saved = plural(session.image_count, "image")
    lines.append(field("mappings", f"{session.mapping_count:,}, with {saved} saved"))
    lines.append(field("loss", "none seen" if session.complete else "the session is incomplete"))
    return lines + problem_lines(session.problems, everything=everything)


def backend_text(session: Session) -> str:
    from ptcap.capture.options import BACKENDS

    if session.backend is None:
        return f"none: extracted from {_SOURCES.get(session.source, 'another format')}" + (
            "" if session.is_hardware else " that holds a software trace, not Intel PT hardware"
        )
    if session.backend not in BACKENDS:
        return f"{session.backend!r}, which this ptcap does not know"
    if session.is_hardware:
        return f"{session.backend}: Intel PT hardware"
    engine = f" ({session.engine})" if session.engine else ""
    reason = f": {session.backend_reason}" if session.backend_reason else ""
    return f"software{engine}, not Intel PT hardware{reason}"


def cpu_list(cpus: Iterable[int]) -> str:
    """Such as `0-3,8`."""
    runs: list[tuple[int, int]] = []
    for cpu in sorted(cpus):
        runs.append((runs.pop()[0] if runs and runs[-1][1] == cpu - 1 else cpu, cpu))
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def stream_lines(streams: list[Stream], everything: bool) -> list[str]:
    """The total, then each stream, or only the largest of many."""
    total = format_size(sum(stream.size for stream in streams))
    lines = [field("trace", f"{total} in {plural(len(streams), 'stream')}")]
    rest: list[Stream] = []
    if len(streams) > LISTED_STREAMS + 1 and not everything:
        by_size = sorted(streams, key=lambda stream: -stream.size)
        streams, rest = by_size[:LISTED_STREAMS], by_size[LISTED_STREAMS:]
    width = max((len(stream.file) for stream in streams), default=0)
    for stream in streams:
        kinds = Counter(segment.kind for segment in stream.segments)
        parts = [
            plural(count, "segment" if kind == "continuous" else kind)
            for kind, count in kinds.items()
            if (kind, count) != ("continuous", 1)
        ]
        size = format_size(stream.size)
        lines.append(f"  {stream.file:<{width}}  {size:>10}  {', '.join(parts)}".rstrip())
    if rest:
        lines.append(f"  and {len(rest):,} more, with {format_size(sum(s.size for s in rest))}")
    return lines


def problem_lines(problems: Iterable[Problem], *, everything: bool = False) -> list[str]:
    """Problems by kind, each kind followed by its fixes."""
    by_kind: dict[str, list[Problem]] = {}
    for problem in problems:
        by_kind.setdefault(problem.kind, []).append(problem)
    lines = []
    for kind, found in by_kind.items():
        listed = (
            found if everything or len(found) <= LISTED_PROBLEMS + 1 else found[:LISTED_PROBLEMS]
        )
        lines += [f"{kind}: {problem.message}" for problem in listed]
        if len(listed) < len(found):
            lines.append(f"{kind}: and {len(found) - len(listed):,} more; see `ptcap info --all`")
        remedies = dict.fromkeys(problem.remedy for problem in found if problem.remedy)
        lines += [f"  fix: {remedy}" for remedy in remedies]
    return lines


def session_json(session: Session) -> dict[str, object]:
    return {"path": session.path, **session.to_json()}
