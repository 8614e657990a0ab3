"""`ptcap run`."""

from __future__ import annotations

import os
import signal
from typing import Any

import click

from ptcap.capture.caller import inherit
from ptcap.capture.caller.client import command_line_client
from ptcap.capture.supervisor.channel import Control
from ptcap.cli._ready_file import RecordingCommand
from ptcap.cli._recording import Conversation, recording_options
from ptcap.cli._signal_relay import ENDING, listening


@click.command("run", cls=RecordingCommand, context_settings={"allow_interspersed_args": False})
@recording_options
@click.argument("argv", metavar="-- COMMAND...", nargs=-1, type=click.Path(readable=False))
def command(argv: tuple[str, ...], **given: Any) -> int:
    """Record a command into a session, and exit with its status.

    The target is pinned to one idle CPU, unless --cpu says otherwise.

    \b
    Examples:
      ptcap run -- ./target arg
      ptcap run --cpu all -o build -- make -j4
      ptcap run --wait-all -- ./daemon             until its children end too
      ptcap run --last 1M -- ./crashes             only the last moments
      ptcap run --trigger abort -- ./server        what led up to a call
      ptcap run --filter libz.so -- ./target       one library
    """
    descriptors = inherit.inheritable_descriptors()
    conversation = Conversation("run", given)
    request = conversation.request._replace(command=inherit.command(argv, descriptors))
    conversation.request = request
    client = command_line_client()

    def relay(number: int, whole_group: bool) -> None:
        if request.options.last and number in (signal.SIGINT, signal.SIGUSR2):
            client.send(Control("snapshot"))
        if number == signal.SIGTERM:
            client.hurry()
        if number in ENDING and request.options.wait_all:
            client.send(Control("stop-waiting"))
        arrived = whole_group and conversation.is_live  # before that, there may be no target
        if not arrived and not (request.options.last and number == signal.SIGUSR2):
            client.send(Control("signal", number))

    def let_go() -> None:
        """Whoever is at the other end of the target's pipes must see it close them."""
        with open(os.devnull, "r+b") as nothing:
            for descriptor in descriptors.keys() - ({1, 2} if request.dry_run else {2}):
                if descriptor > 2:
                    os.close(descriptor)
                else:
                    os.dup2(nothing.fileno(), descriptor)

    try:
        with listening(ENDING | {signal.SIGUSR1, signal.SIGUSR2}, relay):
            returncode = conversation.hold(client, let_go) or 0
    finally:
        client.close()
    return returncode if returncode >= 0 else 128 - returncode
