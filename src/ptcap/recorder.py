"""Recording a command, many commands, or a running process."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Self, Unpack

from ptcap.capture.caller import inherit
from ptcap.capture.caller.client import Client
from ptcap.capture.caller.inherit import Text
from ptcap.capture.caller.pipes import Pipes, Redirect
from ptcap.capture.caller.request import (
    LiveRecording,
    Output,
    absolute,
    converse,
    open_session,
    process_id,
)
from ptcap.capture.options import RecordingOptions, parse_options
from ptcap.capture.supervisor.channel import Control, Record, Saved
from ptcap.errors import UsageError
from ptcap.units import parse_time

if TYPE_CHECKING:
    from ptcap.reader.session.directory import Session

OnStart = Callable[[LiveRecording], object] | None


class Recorder:
    """Records many commands with the same options, at far less cost each than `run`.

    It probes the machine once, and its sessions share each image by hard links. On hardware it
    prefers the direct backend, whose buffers go down to 4 MiB while the runs stay small. Threads
    that share a recorder take turns. Close it, or use `with`.

        with ptcap.Recorder(preset="coverage") as recorder:
            for data in inputs:
                with recorder.run(["./target"], input=data) as session:
                    ...
    """

    _repeated = True

    def __init__(self, **options: Unpack[RecordingOptions]) -> None:
        self._options = parse_options(options, "run")
        self._client: Client | None = None
        self._closed = False
        self._turn = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the supervisor process. The sessions stay usable."""
        with self._turn:
            self._closed = True
            if self._client:
                self._client.close()

    def run(
        self,
        argv: Text | Iterable[Text],
        *,
        output: Output = None,
        force: bool = False,
        env: Mapping[str, str] | Mapping[bytes, bytes] | None = None,
        cwd: Text | None = None,
        stdin: Redirect = None,
        stdout: Redirect = None,
        stderr: Redirect = None,
        input: bytes | None = None,
        timeout: float | str | None = None,
        on_start: OnStart = None,
    ) -> Session:
        """Record one command, as `ptcap.run` does."""
        seconds = None if timeout is None else parse_time(timeout)
        with self._turn, Pipes(stdin, stdout, stderr, input) as pipes:
            if self._closed:
                raise UsageError("this Recorder is closed", remedy="make a new one")
            command = inherit.command(argv, pipes.descriptors, env, cwd)
            request = Record("run", self._options, absolute(output), force, command=command)
            request = request._replace(timeout=seconds, repeated=self._repeated)
            if not self._client or self._client.closed:
                self._client = Client()
            deadline = None if seconds is None else time.monotonic() + seconds
            try:
                saved = converse(
                    self._client,
                    request,
                    on_start=on_start,
                    wait=pipes.serve_until_readable,
                    sent=pipes.handed_over,
                )
            except BaseException as error:
                if error is not self._client.last_error:
                    self._client.close()  # which kills the target, and finishes its session
                raise
            session = open_session(request, saved)
            pipes.drain(deadline)
            session.stdout, session.stderr = pipes.output(1), pipes.output(2)
            return session


def run(
    argv: Text | Iterable[Text],
    *,
    output: Output = None,
    force: bool = False,
    env: Mapping[str, str] | Mapping[bytes, bytes] | None = None,
    cwd: Text | None = None,
    stdin: Redirect = None,
    stdout: Redirect = None,
    stderr: Redirect = None,
    input: bytes | None = None,
    timeout: float | str | None = None,
    on_start: OnStart = None,
    **options: Unpack[RecordingOptions],
) -> Session:
    """Record a command, and return its session.

    `env` to `timeout` are as for `subprocess.run`, except that a timeout returns the session,
    with `timed_out` set. With no `output`, the session is temporary until it is saved.
    `on_start` is called, in this thread, once recording is live.

    Input and output are bytes. Pipes fill `session.stdout` and `session.stderr`, and
    `session.returncode` is -N for signal N. A timeout kills the target, and ends the wait of
    `wait_all`. So does an exception in the caller, such as KeyboardInterrupt, after which a session
    with an `output` is still written. The other keywords are the options of `ptcap run`.
    """
    with Recorder(**options) as recorder:
        recorder._repeated = False
        return recorder.run(
            argv,
            output=output,
            force=force,
            env=env,
            cwd=cwd,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            input=input,
            timeout=timeout,
            on_start=on_start,
        )


def attach(
    pid: int | str,
    *,
    output: Output = None,
    force: bool = False,
    on_start: OnStart = None,
    **options: Unpack[RecordingOptions],
) -> Session:
    """Record every thread of a running process, and leave it running.

    `pid` is its id, or the name of its program if no other process runs that.
    The recording ends after `duration`, when the process exits, at `LiveRecording.stop`, or at a
    KeyboardInterrupt. `on_start` is called, in this thread, once recording is live.
    """
    checked = parse_options(options, "attach")
    request = Record("attach", checked, absolute(output), force, tid=process_id(pid))
    client = Client()
    try:
        try:
            saved: object = converse(client, request, on_start=on_start)
        except KeyboardInterrupt:
            client.send(Control("stop"))
            while not isinstance(saved := client.receive(), Saved):
                pass
        return open_session(request, saved)
    finally:
        client.close()
