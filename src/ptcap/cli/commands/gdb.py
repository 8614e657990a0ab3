"""`ptcap gdb`."""

from __future__ import annotations

from pathlib import Path

import click

from ptcap.cli import _decoding, _show
from ptcap.debugger.launch import become_gdb, find_gdb
from ptcap.debugger.programs import process_of
from ptcap.reader.session.directory import load


@click.command("gdb")
@_show.session_argument
@click.argument("arguments", metavar="[-- GDB ARGUMENTS]", nargs=-1, type=click.UNPROCESSED)
@click.option("--pid", type=int, help="This process. By default the one that crashed.")
@click.option("--tid", type=int, help="Start in this thread.")
@click.option("--gdb", "program", default="gdb", metavar="PATH", help="The gdb to use.")
def command(
    path: Path, arguments: tuple[str, ...], pid: int | None, tid: int | None, program: str
) -> None:
    """Step through a session in gdb, either way, from the crash or else from the end.

    The trace has the path and the call stacks. Registers and variables are known only at a crash,
    and where --values recorded them. In gdb, `help ptcap` lists the commands that ptcap adds.

    \b
    Examples:
      ptcap gdb out
      ptcap gdb out -- -ex 'break parse' -ex reverse-continue
      ptcap gdb out -- -batch -ex 'ptcap call handle 17000' -ex bt
    """
    session = load(path)
    process_of(session, pid, tid)
    gdb = find_gdb(program)
    _show.echo_lines(_decoding.fault_lines(session), err=True)
    start = {name: value for name, value in (("pid", pid), ("tid", tid)) if value is not None}
    become_gdb(gdb, session.path, start, arguments)
