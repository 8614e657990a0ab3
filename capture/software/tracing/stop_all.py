"""Stops the threads of some or all processes at once, for what none of them may run through."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ptcap.capture.software.thread import Child, Thread


class _Action(NamedTuple):
    call: Callable[[], None]
    pids: set[int] | None  # None for all

    def concerns(self, thread: Thread) -> bool:
        return self.pids is None or thread.pid in self.pids


class Hold:
    """The tracer parks each thread that stops while an action `concerns` it."""

    def __init__(self, threads: Mapping[int, Thread], proceed: Callable[[Thread], None]) -> None:
        self.actions: list[_Action] = []
        self.parked: dict[int, Thread] = {}
        self._threads, self._proceed = threads, proceed

    def __call__(self, call: Callable[[], None], pids: set[int] | None = None) -> None:
        """Stop every thread of these processes, then call the function, then let them go on."""
        action = _Action(call, pids)
        for thread in self._threads.values():
            if action.concerns(thread) and not self.concerns(thread):
                thread.nudge()
        self.actions.append(action)

    def concerns(self, thread: Thread) -> bool:
        return any(action.concerns(thread) for action in self.actions)

    def act_if_stopped(self) -> None:
        while action := next(filter(self._is_due, self.actions), None):
            self.actions.remove(action)
            action.call()
            for thread in list(self.parked.values()):
                if not self.concerns(thread):
                    del self.parked[thread.tid]
                    with contextlib.suppress(ProcessLookupError):
                        self._proceed(thread)

    def _is_due(self, action: _Action) -> bool:
        """A vfork's parent cannot stop before its child goes on, but it runs no code either."""
        threads = filter(action.concerns, self._threads.values())
        return all(t.tid in self.parked or t.child is Child.AWAITED for t in threads)
