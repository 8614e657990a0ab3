"""Pairs the first stop of a new thread or process with its parent's report, in either order."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Mapping

from ptcap.capture.software.thread import Thread
from ptcap.capture.software.tracing.stop_queue import Events
from ptcap.capture.target import procfs, ptrace
from ptcap.reader.problems import Problem


class Births:
    def __init__(
        self, events: Events, threads: Mapping[int, Thread], problems: list[Problem]
    ) -> None:
        self.early: dict[int, int] = {}  # the status of each task whose parent has yet to report
        self._events, self._threads, self._problems = events, threads, problems

    def unknown(self, tid: int, status: int) -> None:
        """A task that no parent has reported has stopped or ended."""
        is_exiting = status >> 16 == ptrace.EVENT_EXIT
        self.early[tid] = signal.SIGKILL if is_exiting else status
        if is_exiting:
            ptrace.detach(tid)

    def first_status(self, tid: int) -> int:
        return self.early.pop(tid) if tid in self.early else self._events.wait_for(tid)

    def release_orphans(self) -> None:
        """Let go of those whose parents were killed before they could report them."""
        if any(thread.cloning for thread in self._threads.values()):
            return
        while self.early:
            tid, status = self.early.popitem()
            if os.WIFSTOPPED(status):
                with contextlib.suppress(OSError):
                    is_process = procfs.status(tid)["Tgid"] == str(tid)
                    ptrace.detach(tid)
                    if is_process:
                        message = f"process {tid} ran untraced: its parent was killed in the fork"
                        self._problems.append(Problem("missed-threads", message))
