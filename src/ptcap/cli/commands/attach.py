"""`ptcap attach`."""

from __future__ import annotations

import signal
from typing import Any

import click

from ptcap.capture.caller.client import command_line_client
from ptcap.capture.caller.request import process_id
from ptcap.capture.supervisor.channel import Control
from ptcap.cli._ready_file import RecordingCommand
from ptcap.cli._recording import Conversation, recording_options
from ptcap.cli._signal_relay import ENDING, listening


@click.command("attach", cls=RecordingCommand)
@recording_options
@click.argument("process", metavar="PID|NAME")
def command(process: str, **given: Any) -> None:
    """Record all threads of a running process, and leave it running.

    The recording ends at Ctrl-C, after --duration, or when the process exits.

    \b
    Examples:
      ptcap attach --duration 1s 4242
      ptcap attach --trigger handle_timeout server
      mkfifo live; ptcap attach --ready-file live 4242 & read pid < live
    """
    conversation = Conversation("attach", given)
    conversation.request = conversation.request._replace(tid=process_id(process))
    client = command_line_client()

    def steer(number: int, _: bool) -> None:
        if number == signal.SIGTERM:
            client.hurry()
        client.send(Control("snapshot" if number == signal.SIGUSR2 else "stop"))

    try:
        with listening(ENDING | {signal.SIGUSR2}, steer):
            conversation.hold(client)
    finally:
        client.close()
