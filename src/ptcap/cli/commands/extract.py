"""`ptcap extract`."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from ptcap.cli import _show
from ptcap.cli._progress import exit_on_termination, progress
from ptcap.errors import UsageError
from ptcap.reader.build.from_perf_data import extract, extract_into
from ptcap.reader.session.staging import Staging

_PATH = click.Path(path_type=Path, readable=False)


@click.command("extract")
@click.argument("source", metavar="PERF_DATA", type=click.Path(allow_dash=True, readable=False))
@click.option("-o", "--output", type=_PATH, metavar="DIR", help="Default: ptcap-NAME-N.")
@click.option("--force", is_flag=True, help="Replace a session at DIR.")
@click.option("--sysroot", type=_PATH, metavar="DIR", help="The recording machine's files.")
@click.option("--archive", type=_PATH, metavar="FILE", help="A tarball from `perf archive`.")
@click.option("-q", "--quiet", is_flag=True, help="Print only problems.")
@_show.json_option
def command(
    source: str,
    output: Path | None,
    force: bool,
    sysroot: Path | None,
    archive: Path | None,
    quiet: bool,
    as_json: bool,
) -> None:
    """Make a session from any perf.data that holds Intel PT.

    PERF_DATA is a file, a pipe stream or a directory, and may be compressed with gzip, xz, bzip2
    or zstd. `-` reads standard input.

    \b
    Examples:
      ptcap extract perf.data -o out
      perf record -e intel_pt//u -o - ./target | ptcap extract - -o out
      ptcap extract perf.data.xz -o out --sysroot /mnt/server
    """
    if source == "-" and (not sys.stdin or sys.stdin.isatty()):
        raise UsageError("nothing is piped to standard input", remedy="name a perf.data")
    exit_on_termination()
    data = sys.stdin.buffer if source == "-" else source
    with progress("extracting", quiet=quiet) as update:
        if output:
            session = extract(
                data, output, force=force, sysroot=sysroot, archive=archive, progress=update
            )
        else:
            name = "stdin" if source == "-" else Path(source).name.partition(".")[0]
            session = extract_into(Staging.numbered(name), data, sysroot, archive, update)
    if as_json:
        _show.echo_json(_show.session_json(session))
    elif quiet:
        _show.echo_lines(_show.problem_lines(session.problems), err=True)
    else:
        where = _show.quoted(session.path)
        lines = [_show.field("session", where), *_show.summary_lines(session)]
        _show.echo_lines([*lines, _show.field("next", f"ptcap report {where}")])
