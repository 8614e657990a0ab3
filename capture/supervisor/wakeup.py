"""How the supervisor sleeps: until input, a child's event, a request to terminate or a timeout."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import select
import signal
import struct
from collections.abc import Iterable, Iterator

PATIENCE = 5  # seconds that the supervisor may spend between two waits, once it is in a hurry
_F_SETOWN_EX, _F_OWNER_TID = 15, 0


class StuckError(Exception):
    """Raised in the main thread, wherever it is, when that has run out of patience."""


class Wakeup:
    """Takes over the process's signals.

    SIGCHLD stays blocked, and is read from a signalfd, as a tracer gets one for each stop of its
    tracee. The others get handlers, which a child's exec puts back to their defaults.

    SIGTERM, SIGURG from the caller, the caller's hanging up or a failure puts it in a hurry.
    Nothing that blocks can then keep it from ending the recording.
    """

    def __init__(self, channel: int) -> None:
        self._terminated = self._is_hurried = self._is_patient = False
        self._channel = channel
        self._caller = os.getppid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, self._terminate)
        signal.signal(signal.SIGURG, self.hurry)
        signal.signal(signal.SIGALRM, self._give_up)
        signal.signal(signal.SIGIO, self._check_channel)
        # For the main thread: a signal that another thread takes interrupts nothing.
        fcntl.fcntl(channel, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, os.getpid()))
        fcntl.fcntl(channel, fcntl.F_SETFL, fcntl.fcntl(channel, fcntl.F_GETFL) | os.O_ASYNC)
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
        self._wind_up()
        poll = select.poll()
        for descriptor in (self._children, *descriptors):
            poll.register(descriptor, select.POLLIN)
        ready = {descriptor for descriptor, _ in poll.poll(max(0.0, seconds) * 1000)}
        if self._children in ready:
            with contextlib.suppress(BlockingIOError):
                os.read(self._children, 4096)
        return ready

    @contextlib.contextmanager
    def patient(self) -> Iterator[None]:
        """For long work that keeps no target waiting."""
        self._is_patient = True
        try:
            yield
        finally:
            self._is_patient = False
            self._wind_up()

    def _terminate(self, *_: object) -> None:
        self._terminated = True
        self.hurry()

    def _check_channel(self, *_: object) -> None:
        poll = select.poll()
        poll.register(self._channel, select.POLLRDHUP)
        if poll.poll(0):
            self.hurry()

    def hurry(self, *_: object) -> None:
        if not self._is_hurried:
            self._is_hurried = True
            self._wind_up()

    def _wind_up(self) -> None:
        if self._is_hurried:
            signal.setitimer(signal.ITIMER_REAL, PATIENCE, PATIENCE)

    def _give_up(self, *_: object) -> None:
        if self._is_hurried and not self._is_patient:
            raise StuckError(f"it did not answer for {PATIENCE} s")
