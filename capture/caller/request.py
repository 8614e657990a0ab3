"""The caller's side of one recording: asks the supervisor for it, and follows it to its end."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ptcap.capture.caller.client import Client
from ptcap.capture.supervisor.channel import Control, Live, Plan, Record, Saved
from ptcap.errors import UsageError

if TYPE_CHECKING:
    from ptcap.reader.session.directory import Session

Output = str | os.PathLike[str] | None


class LiveRecording:
    """A recording under way, as `on_start` gets it. Its methods may be called from any thread.

    It also has the `pid` of the target, and the name of the `backend`.
    """

    def __init__(self, client: Client, live: Live) -> None:
        self.pid = live.pid
        """The process being recorded."""
        self.backend = live.backend
        self._client: Client | None = client

    def snapshot(self) -> None:
        """Have the flight recorder of `last` write out what it holds."""
        self._send(Control("snapshot"))

    def stop(self) -> None:
        """End the recording, and let the process run on."""
        self._send(Control("stop"))

    def _send(self, message: Control) -> None:
        if client := self._client:
            client.send(message)


def absolute(output: Output) -> str | None:
    return None if output is None else os.path.abspath(output)


def process_id(process: int | str) -> int:
    """The process to attach to, given its id or its name."""
    if isinstance(process, str) and not re.fullmatch(r"-?[0-9]*", process):
        from ptcap.capture.target.processes import find

        return find(process)
    if not 0 < int(process or 0) < 2**31:
        raise UsageError(f"{process!r} is not a process id", remedy="give an id, or a name")
    return int(process)


def converse(
    client: Client,
    request: Record,
    *,
    on_start: Callable[[LiveRecording], object] | None = None,
    on_news: Callable[[object], None] | None = None,
    wait: Callable[[int], None] | None = None,
    sent: Callable[[], None] | None = None,
) -> Saved | Plan:
    """Send `request`, and return the last word. `wait` is given the socket before each read."""
    if request.options.python:
        from ptcap.capture.caller import python_frames
    client.send(python_frames.prepared(request) if request.options.python else request)
    if sent:
        sent()
    recording = None
    try:
        while True:
            if wait:
                wait(client.fileno())
            message = client.receive()
            if isinstance(message, Saved) and message.final:
                if request.options.python:
                    python_frames.remove_maps(request, message.path)
                return message
            if isinstance(message, Plan) and request.dry_run:
                return message
            if on_news:
                on_news(message)
            if isinstance(message, Live) and on_start:
                on_start(recording := LiveRecording(client, message))
    finally:
        if recording:
            recording._client = None  # it must not steer a later recording


def open_session(request: Record, saved: object) -> Session:
    """The session that the supervisor has saved."""
    from ptcap.reader.session.directory import load, load_temporary

    assert isinstance(saved, Saved)
    named = request.output or request.directory
    session = load(saved.path) if named else load_temporary(Path(saved.path))
    session.returncode, session.timed_out = saved.returncode, saved.timed_out
    return session
