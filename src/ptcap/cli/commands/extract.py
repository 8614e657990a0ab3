"""`ptcap extract`."""

from __future__ import annotations

from pathlib import Path

import click

from ptcap.cli import _show
from ptcap.cli._progress import exit_on_termination, progress
from ptcap.intake import Options, extract_into, inputs
from ptcap.reader.build.from_perf_data import staging_for
from ptcap.reader.session.staging import Staging

_PATH = click.Path(path_type=Path, readable=False)


@click.command("extract")
@click.argument("source", metavar="TRACE", type=click.Path(allow_dash=True, readable=False))
@click.option("-o", "--output", type=_PATH, metavar="DIR", help="Default: ptcap-NAME-N.")
@click.option("--force", is_flag=True, help="Replace a session at DIR.")
@click.option("--sysroot", type=_PATH, metavar="DIR", help="The recording machine's files.")
@click.option("--archive", type=_PATH, metavar="FILE", help="A tarball from `perf archive`.")
@click.option(
    "--image",
    multiple=True,
    metavar="FILE[:ADDRESS]",
    help="Code that ran, and where its lowest segment was loaded. It may be repeated.",
)
@click.option("--cpu-model", metavar="FAMILY/MODEL", help="The CPU that traced, for its errata.")
@click.option("-q", "--quiet", is_flag=True, help="Print only problems.")
@_show.json_option
def command(
    source: str,
    output: Path | None,
    force: bool,
    sysroot: Path | None,
    archive: Path | None,
    image: tuple[str, ...],
    cpu_model: str | None,
    quiet: bool,
    as_json: bool,
) -> None:
    """Make a session from a perf.data, a bare PT stream, an lldb bundle or an export for ptxed.

    A file may be compressed with gzip, xz, bzip2 or zstd. `-` reads standard input.

    \b
    Examples:
      ptcap extract perf.data -o out
      perf record -e intel_pt//u -o - ./target | ptcap extract - -o out
      ptcap extract perf.data.xz -o out --sysroot /mnt/server
      ptcap extract trace.pt --image ./target:0x555555554000 --cpu-model 6/85 -o out
      ptcap extract bundle/trace.json -o out
    """
    data = inputs.named(source)
    exit_on_termination()
    name = "stdin" if source == "-" else Path(source).name.partition(".")[0]
    staging = staging_for(data, output, force) if output else Staging.numbered(name)
    with progress("extracting", quiet=quiet) as update:
        options = Options(sysroot, archive, list(image), cpu_model)
        session = extract_into(staging, data, options, update)
    if as_json:
        _show.echo_json(_show.session_json(session))
    elif quiet:
        _show.echo_lines(_show.problem_lines(session.problems), err=True)
    else:
        where = _show.quoted(session.path)
        lines = [_show.field("session", where), *_show.summary_lines(session)]
        _show.echo_lines([*lines, _show.field("next", f"ptcap report {where}")])
