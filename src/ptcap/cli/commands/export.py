"""`ptcap export`."""

from __future__ import annotations

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from ptcap.cli import _show
from ptcap.cli._progress import erase, exit_on_termination, progress
from ptcap.errors import UsageError
from ptcap.export import FORMATS, Exported, export
from ptcap.text import plural
from ptcap.units import format_size

_FORMAT_LIST = "\n".join(f"  {name:<10}{format.summary}" for name, format in FORMATS.items())
_HELP = f"""Write a session in another tool's format, and print the command that opens it.

\b
Formats:
{_FORMAT_LIST}

\b
Examples:
  ptcap export perfetto out -o out.pftrace
  ptcap export lcov out-1 out-2 -o coverage.info
  ptcap export folded out -o - | flamegraph.pl > out.svg
  ptcap export lldb out -o bundle
"""


@click.command("export", help=_HELP)
@click.argument("format", metavar="FORMAT", type=click.Choice(list(FORMATS)))
@click.argument("sessions", metavar="SESSION...", nargs=-1, required=True, type=click.Path())
@click.option(
    "-o",
    "--output",
    type=click.Path(allow_dash=True, readable=False),
    help="Default: named after the session. `-` is standard output.",
)
@click.option("--force", is_flag=True, help="Replace a file, or an earlier export.")
@click.option("--start", metavar="TIME", help="perfetto: leave out what is before this.")
@click.option("--end", metavar="TIME", help="perfetto: leave out what is after this.")
@click.option("--min-duration", metavar="TIME", help="perfetto: leave out shorter calls.")
@click.option("--one-clock", is_flag=True, help="perfetto: line up a software trace's threads.")
@click.option(
    "--min-share",
    type=click.FloatRange(0, 100),
    metavar="PERCENT",
    help="folded: sum up the calls that have less of the instructions.",
)
@click.option("--inline", is_flag=True, help="perfetto, folded: show inlined calls as frames.")
@click.option(
    "--binary",
    metavar="NAME",
    help="bolt, lcov: the program or library to cover, by its path, its name or the start of that.",
)
@click.option("-j", "--jobs", type=click.IntRange(1), metavar="N", help="Decode on N cores.")
@click.option("-q", "--quiet", is_flag=True, help="Print only notes.")
@_show.json_option
def command(
    format: str,
    sessions: tuple[str, ...],
    output: str | None,
    quiet: bool,
    as_json: bool,
    **options: Any,
) -> None:
    exit_on_termination()
    suffix = FORMATS[format].suffix
    if output == "-" and (suffix is None or as_json):
        cause = "--json needs standard output" if as_json else f"{format} makes a directory"
        raise UsageError(cause, remedy="give --output a name")
    if output == "-":
        with tempfile.TemporaryDirectory(prefix="ptcap-") as scratch:
            exported = _export(format, sessions, Path(scratch, format), quiet, options)
            with exported.path.open("rb") as file:
                shutil.copyfileobj(file, sys.stdout.buffer)
    else:
        default = Path(sessions[0]).resolve().name + (suffix or f"-{format}")
        exported = _export(format, sessions, Path(output or default), quiet, options)

    notes = [_show.field("note", note) for note in exported.notes]
    if as_json:
        _show.echo_json(exported._asdict())
    elif quiet or output == "-":
        _show.echo_lines(notes, err=True)
    else:
        size = format_size(sum(file.stat().st_size for file in exported.files))
        amount = size if suffix else f"{size} in {plural(len(exported.files), 'file')}"
        wrote = _show.field("wrote", f"{_show.quoted(exported.path)} ({amount})")
        _show.echo_lines([wrote, *notes, _show.field("open", exported.command)])


def _export(
    format: str, sessions: tuple[str, ...], output: Path, quiet: bool, options: dict[str, Any]
) -> Exported:
    def warn(message: str) -> None:
        erase()
        _show.echo_lines([f"ptcap: {message}"], err=True)

    with progress("exporting", quiet=quiet) as update:
        return export(format, sessions, output, progress=update, warn=warn, **options)
