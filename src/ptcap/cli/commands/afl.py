"""`ptcap afl`."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import sys
from typing import Any

import click

from ptcap.capture.caller import inherit
from ptcap.errors import PtcapError
from ptcap.fork_server import afl
from ptcap.fork_server.runs import CALLS_PER_CHILD, request_for
from ptcap.text import printable


@click.command("afl", context_settings={"allow_interspersed_args": False})
@click.option(
    "--fork-at", metavar="FUNCTION", default="main", help="Where to fork; main by default."
)
@click.option("--filter", metavar="CODE", multiple=True, help="A library to cover as well.")
@click.option("--persistent", metavar="FUNCTION", help="Call FUNCTION(data, size) for each input.")
@click.option(
    "--calls-per-child",
    metavar="N",
    default=CALLS_PER_CHILD,
    help=f"With --persistent, fork anew after so many; {CALLS_PER_CHILD:,} by default.",
)
@click.option("--backend", metavar="NAME", help="auto, direct or software.")
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, type=click.Path(readable=False))
def command(argv: tuple[str, ...], **given: Any) -> int:
    """Let AFL++ fuzz a program that was not built for it.

    This is the command to give afl-fuzz, afl-showmap, afl-tmin and afl-cmin. Started by hand,
    it checks the program, and prints the line to type.

    \b
    Examples:
      afl-fuzz -i in -o out -- ptcap afl -- ./parser @@
      afl-fuzz -i in -o out -- ptcap afl --filter libpng16 -- ./viewer
      afl-fuzz -i in -o out -- ptcap afl --persistent LLVMFuzzerTestOneInput -- ./harness
    """
    if not argv:
        raise click.UsageError("name a program: ptcap afl -- ./parser @@")
    if afl.BITMAP_ID not in os.environ:
        _advise(argv, given)
        return 0
    try:
        target = inherit.command(argv, inherit.inheritable_descriptors())
        return afl.serve(request_for(target, cpu="all", **given))
    except PtcapError as error:
        _tell_the_user(error)
        raise


def _advise(argv: tuple[str, ...], given: dict[str, Any]) -> None:
    from ptcap.fork_server.server import ForkServer

    with ForkServer(argv, **given) as server:
        covered = dict.fromkeys(place.path for place in server._runs.connection.held.places)
    words = ["afl-fuzz", "-i", "in", "-o", "out", "--"]
    if os.path.basename(sys.argv[0]) == "ptcap-python":  # which launcher.c starts
        launcher = sys.argv[0].removesuffix("-python")
        is_on_path = os.path.realpath(shutil.which("ptcap") or "") == os.path.realpath(launcher)
        words += ["ptcap" if is_on_path else launcher, *sys.argv[1:]]
    else:
        words = ["AFL_SKIP_BIN_CHECK=1", *words, sys.executable, "-m", "ptcap", *sys.argv[1:]]
    click.echo(f"Edges are counted in {printable(', '.join(covered))}, and nowhere else.")
    click.echo("This is for AFL++ to start. With some sample inputs in the folder `in`, type:\n")
    click.echo(f"    {printable(shlex.join(words))}")
    if not shutil.which("afl-fuzz"):
        click.echo("\nAFL++ is not installed. Debian and Ubuntu call it afl++.")


def _tell_the_user(error: PtcapError) -> None:
    """AFL throws away what its target prints, and would say only that its handshake failed."""
    with contextlib.suppress(OSError):
        if os.path.samestat(os.fstat(2), os.stat(os.devnull)):
            flags = os.O_WRONLY | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK
            with open(os.open(f"/proc/{os.getppid()}/fd/2", flags), "w") as theirs:
                theirs.write(f"\nptcap: {printable(str(error))}\n")
