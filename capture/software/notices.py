"""The problems that a software recording reports."""

from __future__ import annotations

import os

from ptcap.capture.software.thread import Thread
from ptcap.capture.software.tracing.syscalls import Obstacle
from ptcap.reader.problems import Problem

_LISTED = 100  # of each kind; the rest are counted in one more


class Notices:
    def __init__(self) -> None:
        self._found: dict[str, dict[Problem, None]] = {}
        self._unlisted: dict[str, int] = {}

    @property
    def problems(self) -> list[Problem]:
        listed = [problem for problems in self._found.values() for problem in problems]
        more = self._unlisted.items()
        return listed + [Problem(kind, f"and {count:,} more of this kind") for kind, count in more]

    def add(self, problem: Problem) -> None:
        found = self._found.setdefault(problem.kind, {})
        if len(found) < _LISTED:
            found[problem] = None
        elif problem not in found:
            self._unlisted[problem.kind] = self._unlisted.get(problem.kind, 0) + 1

    def let_go(self, thread: Thread, obstacle: Obstacle, pid: int | None = None) -> None:
        """The process of `thread`, or its child `pid`, is no longer traced."""
        message = f"{_who(thread, pid)} {obstacle.reason}, so from there on it ran untraced"
        self.add(Problem("unfinished", message, remedy=obstacle.remedy))

    def single_stepped(self, thread: Thread, obstacle: Obstacle) -> None:
        message = (
            f"{_who(thread)} {obstacle.reason}, so it was single-stepped: exact, but far slower"
        )
        self.add(Problem("single-stepped", message))

    def disturbed(self, thread: Thread, how: str) -> None:
        self.add(Problem("disturbed", f"in {_who(thread)}, {how}"))


def _who(thread: Thread, pid: int | None = None) -> str:
    return f"{os.fsdecode(thread.name)} (process {pid or thread.pid})"
