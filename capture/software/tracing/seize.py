"""Attaches to every thread of a running process."""

from __future__ import annotations

import os

from ptcap.capture.host import explain_ptrace_denial
from ptcap.capture.target import procfs, ptrace
from ptcap.errors import RecordingError

OPTIONS = (
    ptrace.O_TRACESYSGOOD
    | ptrace.O_TRACEFORK
    | ptrace.O_TRACEVFORK
    | ptrace.O_TRACECLONE
    | ptrace.O_TRACEEXEC
    | ptrace.O_TRACEEXIT
)


def seize_all(pid: int) -> list[int]:
    """Seize and stop the threads, and return their ids. Their stops are still to be waited for.

    None has any options yet, so one that is making a thread meanwhile leaves it for the next look.
    """
    seized: list[int] = []
    passed: set[int] = set()
    while new := [tid for tid in _threads(pid) if tid not in passed]:
        passed.update(new)
        stopping = [tid for tid in new if _seize(pid, tid, first=not seized)]
        for tid in stopping:
            stop = os.waitid(os.P_PID, tid, os.WSTOPPED | os.WEXITED | os.WNOWAIT | ptrace.WALL)
            if stop and stop.si_code == os.CLD_TRAPPED:
                ptrace.set_options(tid, OPTIONS)
                seized.append(tid)
    if not seized:
        raise RecordingError(f"process {pid} has already exited")
    return seized


def _threads(pid: int) -> list[int]:
    try:
        return procfs.threads(pid)
    except OSError:
        return []


def _seize(pid: int, tid: int, *, first: bool) -> bool:
    try:
        ptrace.seize(tid, ptrace.O_TRACEEXIT)
        ptrace.interrupt(tid)
    except ProcessLookupError:
        return False
    except OSError:
        try:
            exiting = procfs.status(tid)["State"][0] in "ZX"
        except OSError:
            exiting = True
        if first and not exiting:
            raise explain_ptrace_denial(pid) from None
        return False
    return True
