"""Becomes the tracer of a running process's threads."""

from __future__ import annotations

import contextlib
import os

from ptcap.capture.host import explain_ptrace_denial
from ptcap.capture.target import procfs, ptrace
from ptcap.errors import RecordingError


def seize_all(pid: int, options: int, *, only: int | None = None) -> list[int]:
    """Seize and stop every thread, or `only` one. Their stops are still to be waited for.

    If one may not be traced, none is. A thread gets `options` only once it has stopped, so one
    that is making a thread meanwhile leaves it for the next look.
    """
    seized: list[int] = []
    tried: set[int] = set()
    while new := [tid for tid in _threads(pid, only) if tid not in tried]:
        tried.update(new)
        stopping = [tid for tid in new if _seize(tid)]
        seized += [tid for tid in stopping if _has_stopped(tid, options)]
        if refused := [tid for tid in set(new) - set(stopping) if procfs.is_running(tid)]:
            for tid in seized:
                _let_go(tid)
            raise explain_ptrace_denial(min(refused))
    if not seized:
        raise RecordingError(f"process {pid} has already exited")
    return seized


def _threads(pid: int, only: int | None) -> list[int]:
    try:
        return [only] if only else procfs.threads(pid)
    except OSError:
        return []


def _seize(tid: int) -> bool:
    try:
        ptrace.seize(tid, ptrace.O_TRACEEXIT)
        ptrace.interrupt(tid)
    except OSError:
        return False
    return True


def _has_stopped(tid: int, options: int) -> bool:
    with contextlib.suppress(ChildProcessError, ProcessLookupError):  # by another's exec or exit
        stop = os.waitid(os.P_PID, tid, os.WSTOPPED | os.WEXITED | os.WNOWAIT | ptrace.WALL)
        if stop and stop.si_code == os.CLD_TRAPPED:
            ptrace.set_options(tid, options)
            return True
    return False


def _let_go(tid: int) -> None:
    with contextlib.suppress(ChildProcessError, ProcessLookupError):
        status = os.waitpid(tid, ptrace.WALL)[1]
        ptrace.detach(tid, 0 if status >> 16 else os.WSTOPSIG(status))
