"""The stops and exits of traced threads, in the order to handle them."""

from __future__ import annotations

import os
import signal
from collections import deque

from ptcap.capture import ptrace

_CHILDREN = {signal.SIGCHLD}


class Events:
    """A queue of (tid, wait status). SIGCHLD must be blocked."""

    def __init__(self) -> None:
        self._queue: deque[tuple[int, int]] = deque()
        self._early: dict[int, int] = {}  # first stops that came before the parent's report

    def next(self, seconds: float, *, many: bool) -> tuple[int, int] | None:
        """The next event, if one comes in time. With `many` threads, each gets its turn."""
        while not self._queue:
            try:
                while (event := os.waitpid(-1, os.WNOHANG | ptrace.WALL))[0]:
                    if not many:
                        return event
                    self._queue.append(event)
            except ChildProcessError:
                seconds = 0
            if not self._queue and not (seconds and signal.sigtimedwait(_CHILDREN, seconds)):
                return None
        return self._queue.popleft()

    def wait_for(self, tid: int) -> int:
        """The next status of one thread. Those of others keep their order."""
        if tid in self._early:
            return self._early.pop(tid)
        for event in self._queue:
            if event[0] == tid:
                self._queue.remove(event)
                return event[1]
        # Waiting for it alone could hang: a dead leader is reported only after its threads.
        while (event := os.waitpid(-1, ptrace.WALL))[0] != tid:
            self._queue.append(event)
        return event[1]

    def put_back(self, tid: int, status: int) -> None:
        self._queue.appendleft((tid, status))

    def too_early(self, tid: int, status: int) -> None:
        self._early[tid] = status

    def unclaimed(self) -> list[int]:
        """New threads whose parents died before they could report them."""
        early, self._early = self._early, {}
        return list(early)
