"""The thread that encodes and writes, on another CPU than the target's."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from functools import partial

_HANDLED = (signal.SIGTERM, signal.SIGURG, signal.SIGALRM, signal.SIGIO)
_LOT = 32  # tasks that are handed over together, since each waking of the thread costs a stop
_BACKLOG = 8  # lots that may wait for the thread before the tracer waits too

Meanwhile = Callable[[Callable[[], None]], contextlib.AbstractContextManager[None]]


class Worker:
    """Runs tasks in order. After one has failed, it runs only those that are `always` run."""

    def __init__(self, busy_cpus: Collection[int], after_lot: Callable[[], None]) -> None:
        self.error: Exception | None = None
        self._after_lot = after_lot
        self._gathered: list[Callable[[], object]] = []
        self._lots: queue.SimpleQueue[list[Callable[[], object]]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, args=[busy_cpus], daemon=True)
        # It takes no signal, since only the main thread's waits can be cut short by one.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)
        try:
            self._thread.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def submit(self, function: Callable[..., None], *arguments: object) -> None:
        """It starts by the next `hand_over` at the latest."""
        self._gathered.append(partial(self._attempt, function, *arguments))
        if len(self._gathered) >= _LOT:
            self.hand_over()

    def always(self, function: Callable[[], None]) -> None:
        self._gathered.append(function)
        self.hand_over()

    def hand_over(self) -> None:
        if self._gathered and self._lots.qsize() >= _BACKLOG:
            self.drain()
        self._put()

    def drain(self) -> None:
        """Wait until all that has been submitted is done."""
        with self.meanwhile(lambda: None):
            pass

    @contextlib.contextmanager
    def meanwhile(self, function: Callable[[], None]) -> Iterator[None]:
        """Run a function that raises nothing, and wait for it at the end."""
        done = threading.Lock()
        done.acquire()
        self._gathered += [function, done.release]
        self._put()
        try:
            yield
        finally:
            done.acquire()

    def close(self) -> None:
        self._put()
        self._lots.put([])
        self._thread.join()

    def _put(self) -> None:
        if self._gathered:
            lot, self._gathered = self._gathered, []
            self._lots.put(lot)

    def _attempt(self, function: Callable[..., None], *arguments: object) -> None:
        if self.error is None:
            try:
                function(*arguments)
            except Exception as error:  # the tracer must not be left waiting for this thread
                self.error = error

    def _work(self, busy_cpus: Collection[int]) -> None:
        if others := os.sched_getaffinity(0) - set(busy_cpus):
            self._attempt(os.sched_setaffinity, 0, others)
        while lot := self._lots.get():
            for task in lot:
                task()
            self._attempt(self._after_lot)
            del lot, task  # they hold the memory of a process that may have ended
