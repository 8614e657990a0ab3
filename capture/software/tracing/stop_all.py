"""Stops all threads at once, for what none of them may run through."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping

from ptcap.capture.software.thread import Thread


class Hold:
    """While there are `actions`, the tracer parks each thread that stops."""

    def __init__(self, threads: Mapping[int, Thread], proceed: Callable[[Thread], None]) -> None:
        self.actions: list[Callable[[], None]] = []
        self.parked: dict[int, Thread] = {}
        self._threads, self._proceed = threads, proceed

    def __call__(self, action: Callable[[], None]) -> None:
        """Stop every thread, then call `action`, then let them go on."""
        if not self.actions:
            for thread in self._threads.values():
                thread.nudge()
        self.actions.append(action)

    def act_if_all_stopped(self) -> None:
        """A vfork's parent cannot stop before its child goes on, but it runs no code either."""
        threads = self._threads.values()
        while self.actions and all(t.tid in self.parked or t.in_vfork for t in threads):
            actions, self.actions = self.actions, []
            for action in actions:
                action()
            parked, self.parked = self.parked, {}
            for thread in parked.values():
                with contextlib.suppress(ProcessLookupError):
                    self._proceed(thread)
