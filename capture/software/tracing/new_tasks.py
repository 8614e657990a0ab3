"""Pairs the first stop of a new thread or process with its parent's report, in either order."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Mapping

from ptcap.capture.software.notices import Notices
from ptcap.capture.software.thread import Child, Thread
from ptcap.capture.software.tracing.stop_queue import StopQueue
from ptcap.capture.target import procfs, ptrace
from ptcap.reader.problems import Problem


class NewTasks:
    def __init__(self, stops: StopQueue, threads: Mapping[int, Thread], notices: Notices) -> None:
        self.early: dict[int, int] = {}  # the status of each task whose parent has yet to report
        self._stops, self._threads, self._notices = stops, threads, notices

    def unknown(self, tid: int, status: int) -> None:
        """A task that no parent has reported has stopped or ended."""
        is_exiting = status >> 16 == ptrace.EVENT_EXIT
        self.early[tid] = signal.SIGKILL if is_exiting else status
        if is_exiting:
            ptrace.detach(tid)

    def first_status(self, tid: int) -> int:
        return self.early.pop(tid) if tid in self.early else self._stops.wait_for(tid)

    def release_orphans(self) -> None:
        """Let go of those whose parents were killed before they could report them."""
        if any(thread.child is Child.EXPECTED for thread in self._threads.values()):
            return
        while self.early:
            tid, status = self.early.popitem()
            if os.WIFSTOPPED(status):
                with contextlib.suppress(OSError):
                    is_process = procfs.status(tid)["Tgid"] == str(tid)
                    ptrace.detach(tid)
                    if is_process:
                        message = f"process {tid} ran untraced: its parent was killed in the fork"
                        self._notices.add(Problem("missed-threads", message))
