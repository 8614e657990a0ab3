"""Processes that decode a session's pieces side by side.

Each is a fresh Python. The caller may have threads, so it must not be forked, and the other ways of
`multiprocessing` would run its main script again.
"""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from ptcap.errors import PtcapError

if TYPE_CHECKING:
    from ptcap.reader import Session

BYTES_PER_JOB = 16 << 20  # with less, a worker costs more to start than it saves
OBJECTS_BETWEEN_COLLECTIONS = 100_000
_BOOTSTRAP = (
    "import sys; sys.path += sys.argv[1:]; from ptcap.decode.worker_pool import serve; serve()"
)

Result = TypeVar("Result")


@contextlib.contextmanager
def workers(session: Session, jobs: int | None) -> Iterator[Executor | None]:
    """A pool of processes, or None for one job."""
    size = sum(stream.size for stream in session.streams)
    jobs = jobs or min(len(os.sched_getaffinity(0)), size // BYTES_PER_JOB)
    if jobs <= 1:
        yield None
        return
    with contextlib.closing(_Pool(jobs)) as pool:
        yield pool


class _Pool(ThreadPoolExecutor):
    """Each thread hands its tasks to a process of its own."""

    def __init__(self, jobs: int) -> None:
        super().__init__(jobs, "ptcap-worker")
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        try:
            return super().submit(self._run, pickle.dumps((fn, args, kwargs)))
        except RuntimeError as error:  # there is no room for a thread's stack
            raise MemoryError from error

    def _run(self, task: bytes) -> Any:
        me = threading.get_ident()
        if me not in self._processes:
            self._processes[me] = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, *filter(None, map(str, sys.path))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C is for the caller
            )
        process = self._processes[me]
        assert process.stdin and process.stdout
        try:
            process.stdin.write(task)
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            remedy = "if memory ran out, use fewer with --jobs"
            raise PtcapError("a decoding process was killed", remedy=remedy) from None
        if error:
            raise error
        return result

    def close(self) -> None:
        self.shutdown(wait=False, cancel_futures=True)
        for process in list(self._processes.values()):
            process.kill()
        self.shutdown()
        for process in self._processes.values():
            with contextlib.suppress(OSError), process:
                process.kill()


def serve() -> None:
    """Be a worker, until the pool hangs up or its process dies."""
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    tasks, results = sys.stdin.buffer, sys.stdout.buffer
    while tasks.peek(1):  # type: ignore[union-attr]
        try:
            function, arguments, keywords = pickle.load(tasks)
            answer = pickle.dumps((function(*arguments, **keywords), None))
        except Exception as error:
            answer = pickle.dumps((None, error))
        results.write(answer)
        results.flush()
