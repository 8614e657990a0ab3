"""Processes that decode a session's pieces side by side."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ptcap.errors import PtcapError

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from ptcap.reader import Session

BYTES_PER_JOB = 16 << 20  # with less, a worker costs more to start than it saves


@contextlib.contextmanager
def workers(session: Session, jobs: int | None) -> Iterator[Executor | None]:
    """A pool of processes, or None for one job."""
    size = sum(stream.size for stream in session.streams)
    jobs = jobs or min(len(os.sched_getaffinity(0)), size // BYTES_PER_JOB)
    if jobs <= 1:
        yield None
        return
    import multiprocessing
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    context = multiprocessing.get_context("fork")
    try:
        with ProcessPoolExecutor(jobs, context, _start_worker, (os.getpid(),)) as pool:
            yield pool
    except BrokenProcessPool:
        remedy = "if memory ran out, use fewer with --jobs"
        raise PtcapError("a decoding process was killed", remedy=remedy) from None


def _start_worker(parent: int) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it."""
    import ctypes
    import signal

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    pr_set_pdeathsig = 1
    ctypes.CDLL(None).prctl(pr_set_pdeathsig, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
