"""How the supervisor sleeps: until input, a child's event, a request to terminate or a timeout."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import struct
from collections.abc import Iterable


class Wakeup:
    """Takes over the process's signals.

    SIGCHLD stays blocked, and is read from a signalfd, as a tracer gets one for each stop of its
    tracee. The others get handlers, which a child's exec puts back to their defaults.
    """

    def __init__(self) -> None:
        self._terminated = False
        self._caller = os.getppid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, self._terminate)
        for name in ("SIGINT", "SIGHUP", "SIGQUIT", "SIGTSTP", "SIGUSR1", "SIGUSR2"):
            signal.signal(signal.Signals[name], lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGCHLD})
        mask = struct.pack("<Q120x", 1 << signal.SIGCHLD - 1)
        self._children: int = ctypes.CDLL(None).signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC)

    @property
    def abandoned(self) -> bool:
        """Whether we were told to go, or the caller has died while its fork holds our socket."""
        return self._terminated or os.getppid() != self._caller

    def wait(self, descriptors: Iterable[int], seconds: float) -> set[int]:
        """Those of `descriptors` that are ready."""
        poll = select.poll()
        for descriptor in (self._children, *descriptors):
            poll.register(descriptor, select.POLLIN)
        ready = {descriptor for descriptor, _ in poll.poll(max(0.0, seconds) * 1000)}
        if self._children in ready:
            with contextlib.suppress(BlockingIOError):
                os.read(self._children, 4096)
        return ready

    def _terminate(self, *_: object) -> None:
        self._terminated = True
