"""`ptcap.ForkServer`."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self, Unpack

from ptcap.capture.caller import inherit
from ptcap.capture.caller.client import spawn
from ptcap.capture.caller.inherit import Text
from ptcap.capture.caller.pipes import Pipes, Redirect
from ptcap.capture.forking import memory
from ptcap.capture.options import RecordingOptions
from ptcap.capture.target.repeatable import fixed_addresses_if_allowed
from ptcap.errors import UsageError
from ptcap.fork_server.input_file import InputFile, unread
from ptcap.fork_server.one_cpu import OneCpu
from ptcap.fork_server.runs import CALLS_PER_CHILD, Runs, request_for
from ptcap.units import format_size, parse_time

if TYPE_CHECKING:
    from ptcap.capture.caller.request import Output
    from ptcap.reader.session.directory import Session

Data = bytes | bytearray | memoryview

_EMPTY = bytes(memory.BITMAP_SIZE)


@dataclass(slots=True)
class Outcome:
    """What one input did."""

    returncode: int
    """As for `subprocess`: minus the signal's number for a crash, and -9 after a time-out."""
    timed_out: bool
    complete: bool
    """False if covered code may have run whose edges the bitmap lacks."""
    bitmap: bytes = field(repr=False)
    """65,536 counters of edges, as `Coverage.bitmap` hashes them."""


class ForkServer:
    """Starts a program once, holds it at `fork_at`, and forks it there for each input.

    `@@` in an argument stands for a file that holds the input. With none, the input is standard
    input. Threads that share a server take turns.

        with ptcap.ForkServer(["./parser", "@@"], timeout="1s") as server:
            outcome = server.run(b"input")

    The bitmap covers the program's own file, and the libraries that `filter` names. `persistent`
    names a function of a pointer and a size, which each child calls for `calls_per_child` inputs.
    """

    def __init__(
        self,
        argv: Text | Iterable[Text],
        *,
        timeout: float | str | None = "1s",
        fork_at: int | str = "main",
        filter: str | Sequence[str] | None = None,
        persistent: int | str | None = None,
        calls_per_child: int = CALLS_PER_CHILD,
        env: Mapping[str, str] | Mapping[bytes, bytes] | None = None,
        cwd: Text | None = None,
        stdout: Redirect = subprocess.DEVNULL,
        stderr: Redirect = subprocess.DEVNULL,
        backend: str | None = None,
        cpu: int | str | Iterable[int] | None = None,
    ) -> None:
        self._timeout = None if timeout is None else parse_time(timeout)
        if self._timeout == 0:
            raise UsageError("a timeout of 0 would run nothing", remedy="give a time, or None")
        if subprocess.PIPE in (stdout, stderr):
            raise UsageError("nobody would read a fork server's pipe", remedy="give it a file")
        self._turn = threading.RLock()
        with contextlib.ExitStack() as stack:
            self._input = stack.enter_context(contextlib.closing(InputFile()))
            command = inherit.command(argv, {}, env, cwd)
            arguments = [word.replace("@@", self._input.path) for word in command.argv[1:]]
            self._is_by_file = arguments != command.argv[1:]
            stdin = subprocess.DEVNULL if self._is_by_file else self._input.file
            streams = stack.enter_context(Pipes(stdin, stdout, stderr, None)).descriptors
            self._request = request_for(
                command._replace(argv=[command.argv[0], *arguments], descriptors=streams),
                fork_at=fork_at,
                filter=filter,
                persistent=persistent,
                calls_per_child=calls_per_child,
                backend=backend,
                cpu=cpu,
            )._replace(folder=self._input.folder)
            with unread(self._input.file.fileno(), self._request):
                self._runs = Runs(self._request, spawn)
                stack.callback(self._runs.close)
            self._bitmap = memoryview(self._runs.connection.bitmap)
            follows = self._request.cpu == "auto" and not self._request.is_native
            server = self._runs.connection.held.pid
            self._placement = OneCpu(server) if follows else contextlib.nullcontext()
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the program, and all that it has started. Outcomes and sessions stay usable."""
        with self._turn:
            if not self._runs.connection.client.closed:
                self._resources.close()

    def run(self, input: Data) -> Outcome:
        """Run one input. Any process that it leaves running is killed."""
        runs, bitmap = self._runs, self._bitmap
        with self._turn, self._placement:
            self._put(input)
            bitmap[:] = _EMPTY
            try:
                runs.order()
                if is_late := not runs.wait(self._timeout):
                    runs.kill()
                returncode = os.waitstatus_to_exitcode(runs.report())
                complete = runs.finish(bitmap)
            except BaseException:
                self._resources.close()
                raise
            timed_out = is_late and returncode == -signal.SIGKILL
            return Outcome(returncode, timed_out, complete, bytes(bitmap))

    def record(
        self,
        input: Data,
        *,
        output: Output = None,
        force: bool = False,
        **options: Unpack[RecordingOptions],
    ) -> Session:
        """Record one input as an ordinary session, with every library in it.

        That is a new run of the whole command, or in persistent mode one call in a new child.
        `options` are those of `ptcap.run`, such as `last` or `core`.
        """
        from ptcap.recorder import run

        command, streams = self._request.command, self._request.command.descriptors
        options.setdefault("backend", "direct" if self._request.is_native else "software")
        with self._turn:
            self._put(input)
            if self._request.persistent:
                with self._runs.uncounted():
                    return self._record_call(output, force, options)
            with fixed_addresses_if_allowed():
                return run(
                    command.argv,
                    output=output,
                    force=force,
                    env=command.env,
                    cwd=command.cwd,
                    stdin=streams[0],
                    stdout=streams.get(1),
                    stderr=streams.get(2),
                    timeout=self._time_to_record(),
                    **options,
                )

    def _record_call(self, output: Output, force: bool, options: RecordingOptions) -> Session:
        """The program's main may never pass it the input, so this attaches to a child that will."""
        from ptcap.recorder import attach

        runs, bitmap, control = self._runs, self._bitmap, self._runs.connection.control
        options.setdefault("duration", self._time_to_record())
        control.recorded = 1
        runs.order()
        try:
            while control.recorded == 1 and not runs.wait(0.001):
                pass
            session = attach(
                control.recorded if control.recorded != 1 else 0,
                output=output,
                force=force,
                on_start=lambda _: runs.connection.release(),
                **options,
            )
        finally:
            runs.kill()
            returncode = os.waitstatus_to_exitcode(runs.report())
            runs.finish(bitmap)
            control.recorded = control.released = 0
        session.timed_out = session.returncode is None and returncode == -signal.SIGKILL
        session.returncode = returncode
        return session

    def _time_to_record(self) -> float | None:
        """A recording is slower than a run, and starts the program afresh."""
        return self._timeout and 2 * self._timeout + 3

    def _put(self, data: Data) -> None:
        if self._runs.connection.client.closed:
            raise UsageError("this ForkServer is closed", remedy="make a new one")
        if isinstance(data, str):
            raise UsageError("input is text", remedy="encode it as bytes")
        if type(data) is not bytes:
            data = memoryview(data).tobytes()
        if self._request.persistent:
            if len(data) > memory.LARGEST_INPUT:
                largest = format_size(memory.LARGEST_INPUT)
                raise UsageError(f"a persistent function's input may have at most {largest}")
            self._runs.connection.put_input(data)
        elif self._is_by_file:
            self._input.put_by_name(data)
        else:
            self._input.put_for_stdin(data)
