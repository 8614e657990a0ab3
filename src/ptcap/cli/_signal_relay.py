"""Passes on to the target the signals that were sent to ptcap alone."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator, Set

ENDING = frozenset({signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT})

_WITNESS_PATIENCE = 0.05  # seconds; `timeout` signals its child, and only then the group


@contextlib.contextmanager
def listening(numbers: Set[signal.Signals], act: Callable[[int, bool], None]) -> Iterator[None]:
    """Call `act`, in another thread, with each signal and whether the whole group got it.

    A signal does not say whether it was sent to a process or to its group, which the target is
    in. So a witness stays in the group: what it has not had, the target has not either.
    The signals stay blocked afterwards, so that none cuts the summary short.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    questions, ask = os.pipe()
    answers, answer = os.pipe()
    if not (witness := os.fork()):
        try:
            _witness(questions, answer)
        finally:
            os._exit(0)

    def listen() -> None:
        with contextlib.suppress(OSError):
            while True:
                number = signal.sigwait(numbers)
                os.write(ask, bytes([number]))
                act(number, os.read(answers, 1) == b"y")

    os.close(answer)
    threading.Thread(target=listen, daemon=True).start()
    try:
        yield
    finally:
        os.kill(witness, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):  # if SIGCHLD is ignored
            os.waitpid(witness, 0)


def _witness(questions: int, answer: int) -> None:
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {questions, answer}:
        with contextlib.suppress(OSError):
            os.close(descriptor)
    while question := os.read(questions, 1):
        os.write(answer, b"y" if signal.sigtimedwait(question, _WITNESS_PATIENCE) else b"n")
