"""Has a fork server make one run at a time, on either backend."""

from __future__ import annotations

import os
import select
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from ptcap.capture.forking.connection import Connection, Start
from ptcap.capture.forking.messages import Serve
from ptcap.capture.host import choose_backend
from ptcap.capture.options import RecordingOptions, parse_options
from ptcap.capture.target import procfs
from ptcap.capture.target.launch import Command
from ptcap.errors import RecordingError, UsageError

if TYPE_CHECKING:
    from ptcap.fork_server.hardware import HardwareCollector

CALLS_PER_CHILD = 10_000
_ORDER = bytes(4)
_MOST_TRANSLATING = 10  # seconds of one run that do not count towards its time-out
_BETWEEN_KILLS = 0.05
_GLANCE = 0.001


def request_for(
    command: Command,
    *,
    fork_at: int | str,
    filter: str | Sequence[str] | None,
    persistent: int | str | None,
    calls_per_child: int,
    backend: str | None,
    cpu: object,
) -> Serve:
    """Check the options that `ForkServer` and `ptcap afl` share."""
    given: RecordingOptions = {"backend": backend, "filter": filter, "cpu": cpu}  # type: ignore[typeddict-item]
    options = parse_options(given, "run")
    if options.backend == "perf":
        raise UsageError(
            "a fork server cannot start perf for each input", remedy="pass --backend direct"
        )
    if calls_per_child < 1:
        raise UsageError(f"a child cannot make {calls_per_child} calls", remedy="give 1 or more")
    if persistent is not None:  # or the first call in each child would take edges of its own
        command = command._replace(env=command.env | {b"LD_BIND_NOW": b"1"})
    return Serve(
        command,
        hex(fork_at) if isinstance(fork_at, int) else fork_at,
        options.filter,
        hex(persistent) if isinstance(persistent, int) else persistent,
        calls_per_child,
        options.cpu,
        is_native=choose_backend(options.backend, region=True)[0] != "software",
    )


class Runs:
    """A fork server whose pipes are ours."""

    def __init__(self, request: Serve, start: Start) -> None:
        self._name, self._is_persistent = request.command.argv[0], bool(request.persistent)
        their_orders, orders = os.pipe()
        reports, their_reports = os.pipe()
        self._orders, self._reports = open(orders, "wb", 0), open(reports, "rb", 0)  # noqa: SIM115
        self._collector: HardwareCollector | None = None
        try:
            self.connection = Connection(request, their_orders, their_reports, start)
        except BaseException:
            self._close_pipes()
            raise
        finally:
            os.close(their_orders)
            os.close(their_reports)
        self._control = self.connection.control
        self._poll = select.poll()
        self._poll.register(reports, select.POLLIN)
        if request.is_native:
            self._start_collecting()
        self.connection.release()

    def close(self) -> None:
        self._stop_collecting()
        self.connection.client.close()
        self._close_pipes()

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """A task can have only one PT event, so a child that is to be recorded must lack ours."""
        was_collecting = bool(self._collector)
        self._stop_collecting()
        try:
            yield
        finally:
            if was_collecting:
                self._start_collecting()

    def order(self) -> None:
        """Start a run. Its input must be in place, and its bitmap empty."""
        if self._collector:
            self._collector.begin()
        self._control.helped_ns = 0
        try:
            self._orders.write(_ORDER)
        except BrokenPipeError:
            raise self._gone() from None

    def report(self) -> int:
        """The next one: a child's pid, if the request was for AFL, and then its wait status."""
        if len(word := self._reports.read(4)) < 4:
            raise self._gone()
        return int.from_bytes(word, "little")

    def wait(self, seconds: float | None, most_excused: float = _MOST_TRANSLATING) -> bool:
        """Whether a report has come within so long, less the time that went in translating."""
        start, left = time.monotonic(), seconds
        while left is None or left > 0:
            ready = self._poll.poll(left and left * 1000)
            if collector := self._collector:
                reports = [event for event in ready if event[0] != collector.descriptor]
                if ready != reports:
                    collector.drain()
                ready = reports
            if ready:
                return True
            if seconds is not None:
                is_translating = self._control.translating  # that time is added only at its end
                excused = self.connection.translating(most_excused)
                left = start + seconds + excused - time.monotonic()
                if left <= 0 and is_translating:
                    left = min(left + most_excused - excused, _GLANCE)
        return False

    def kill(self) -> None:
        """Until a report comes. The child may not have been forked yet."""
        self.connection.kill_child()
        while not self.wait(_BETWEEN_KILLS, most_excused=0):
            self.connection.kill_child()

    def finish(self, bitmap: memoryview) -> bool:
        """After the last report of a run: whether its bitmap is complete."""
        if self._collector and not self._collector.finish(bitmap):
            if self._is_persistent:  # a new child's trace has a PSB, and it is on the right CPU
                self._end_child()
            return False
        if self._control.is_lost:
            self._control.is_lost = False
            return False
        return True

    def _end_child(self) -> None:
        """If it were still dying on another CPU, the next run would count as incomplete too."""
        self.connection.kill_child()
        with suppress(OSError):
            while procfs.children(self.connection.held.pid):
                time.sleep(_GLANCE)

    def _start_collecting(self) -> None:
        from ptcap.fork_server.hardware import HardwareCollector

        try:
            self._collector = HardwareCollector(self.connection.held, self.connection.touched)
        except BaseException:  # every later run would look as if it had no edges
            self.close()
            raise
        self._poll.register(self._collector.descriptor, select.POLLIN)

    def _stop_collecting(self) -> None:
        if collector := self._collector:
            self._collector = None
            self._poll.unregister(collector.descriptor)
            collector.close()

    def _close_pipes(self) -> None:
        self._orders.close()
        self._reports.close()

    def _gone(self) -> RecordingError:
        self.connection.raise_any_failure()
        return RecordingError(
            f"the fork server in {self._name} has ended",
            remedy="it may have been killed by its child, or have failed to fork; start a new one",
        )
