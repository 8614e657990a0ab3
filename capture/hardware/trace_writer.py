"""The part of a hardware recording that differs by backend: what writes perf.data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from ptcap.reader.problems import Problem


class TraceWriter(Protocol):
    """It is recording from the moment that it exists."""

    failure: Problem | None  # why it stopped by itself, if it has
    problems: list[Problem]  # what it missed as it started

    @property
    def size(self) -> int:
        """Bytes recorded so far."""

    @property
    def descriptors(self) -> Sequence[int]:
        """They become readable when `service` has work."""

    def service(self) -> None:
        """Do what is pending, without blocking."""

    def snapshot(self) -> None:
        """Return once the newest trace is in the file."""

    def pause(self) -> None:
        """Trace nothing until `resume`."""

    def resume(self) -> None: ...

    def set_filter_again(self, pid: int) -> bool:
        """Have every task look for the filtered code anew, which `pid` has. False if it cannot."""

    def reaped(self, pid: int, status: int) -> None:
        """Learn of a child of this process that something else has waited for."""

    def finish(self) -> None:
        """Take the last snapshot, complete the file, and release everything. It does not raise."""
