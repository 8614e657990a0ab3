"""Notes how far each running thread has come, from its log alone, so that none has to stop."""

from __future__ import annotations

import time
from collections.abc import Mapping

from ptcap.capture.host._native import read_tsc
from ptcap.capture.software.output.files import Output
from ptcap.capture.software.output.log import Kind
from ptcap.capture.software.thread import InCache, Thread

# Seconds between looks. Waking the tracer for one costs the target about 50 microseconds.
PERIOD, _WHILE_IDLE = 0.004, 0.01
_SECONDS_FOR_A_THREAD = 0.0001  # so that looking at thousands takes a small share of the time


class Timestamps:
    def __init__(self, threads: Mapping[int, Thread], output: Output) -> None:
        self._threads, self._output = threads, output
        self._seen: dict[int, tuple[InCache, int]] = {}  # each thread's position, at the last look
        self._last_look = 0
        self._due = 0.0

    def take(self) -> float:
        """Look, if it is time to, and return the seconds until the next look."""
        now = time.monotonic()
        if now < self._due:
            return self._due - now
        tsc, seen, pause = read_tsc(), {}, _WHILE_IDLE
        # A block that was under way as its code was replaced must stay before that time.
        is_safe = self._output.last_birth < self._last_look
        for tid, thread in self._threads.items():
            if isinstance(state := thread.state, InCache) and thread.area:
                position = len(thread.area.entries())
                seen[tid], (earlier, before) = (state, position), self._seen.get(tid, (None, 0))
                if position != (before if earlier is state else 0):
                    pause = PERIOD
                    if is_safe and thread.log.stamped < self._last_look:
                        state.notes.append((position, Kind.TIME, tsc))
        self._seen, self._last_look = seen, tsc
        pause = max(pause, len(seen) * _SECONDS_FOR_A_THREAD)
        self._due = now + pause
        return pause
