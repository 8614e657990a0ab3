"""The stops and exits of traced threads, in the order to handle them."""

from __future__ import annotations

import contextlib
import os
from collections import deque

from ptcap.capture.target import ptrace
from ptcap.capture.target._native import next_status

_PATIENCE = 0.1  # seconds


class StopQueue:
    """A queue of (tid, wait status). SIGCHLD must be blocked."""

    def __init__(self) -> None:
        self._queue: deque[tuple[int, int]] = deque()

    def next(self, seconds: float, *, many: bool) -> tuple[int, int] | None:
        """The next event, if one comes in time. With `many` threads, each gets its turn."""
        with contextlib.suppress(ChildProcessError):
            if not self._queue and (event := next_status(seconds)):
                if not many:
                    return event
                while event:
                    self._queue.append(event)
                    event = next_status(0)
        return self._queue.popleft() if self._queue else None

    def wait_for(self, tid: int) -> int:
        """The next status of one thread. Those of others keep their order."""
        for event in self._queue:
            if event[0] == tid:
                self._queue.remove(event)
                return event[1]
        while True:
            if not (new := next_status(_PATIENCE)):
                self._let_threads_exit()
            elif new[0] == tid:
                return new[1]
            else:
                self._queue.append(new)

    def waiting(self) -> list[tuple[int, int]]:
        """All the events that have happened, and are still to be taken."""
        while event := next_status(0):
            self._queue.append(event)
        return list(self._queue)

    def is_forgotten(self, tid: int) -> bool:
        """Whether a thread is in a stop that has been taken from this queue already."""
        try:
            ptrace.get_registers(tid)
        except ProcessLookupError:
            return False
        flags = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT | ptrace.WALL
        return not os.waitid(os.P_PID, tid, flags) and all(tid != other for other, _ in self._queue)

    def put_back(self, tid: int, status: int) -> None:
        self._queue.appendleft((tid, status))

    def _let_threads_exit(self) -> None:
        """A leader that has been killed is reported only after its threads, which wait for us."""
        for event in [event for event in self._queue if event[1] >> 16 == ptrace.EVENT_EXIT]:
            self._queue.remove(event)
            with contextlib.suppress(ProcessLookupError):
                ptrace.resume(event[0])
