"""Starts a supervisor as a fork of the command line, which spares it Python's start-up."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os

SUPERVISOR = "ptcap.capture.supervisor.server"  # the module whose `main` it runs
_NAME = b"supervisor"


class ForkedSupervisor:
    """Like a Popen. Only a process with no threads, which has done nothing yet, may make one."""

    def __init__(self, descriptor: int, module: str = SUPERVISOR) -> None:
        self.returncode: int | None = None
        own_group = os.getpgrp() != 0
        self.pid = os.fork()
        if own_group:
            with contextlib.suppress(OSError):  # on both sides, so that neither gets ahead
                os.setpgid(self.pid, 0)
        if not self.pid:
            try:
                gc.disable()
                _part_from_caller(descriptor)
                importlib.import_module(module).main(descriptor)
            finally:
                os._exit(1)

    def wait(self) -> int:
        if self.returncode is None:
            try:
                self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            except ChildProcessError:  # SIGCHLD is ignored
                self.returncode = 0
        return self.returncode


def _part_from_caller(keep: int) -> None:
    """Drop its descriptors, and its name: what `pkill ptcap` sends is for the caller to pass on."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(nothing, descriptor)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, keep}:
        with contextlib.suppress(OSError):
            os.close(descriptor)
    with contextlib.suppress(OSError, ValueError):
        with open("/proc/self/comm", "wb", buffering=0) as comm:
            comm.write(_NAME)
        with open("/proc/self/stat", "rb") as stat:
            start, end = map(int, stat.read().rpartition(b")")[2].split()[45:47])
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), _NAME.ljust(end - start, b"\0")[: end - start], start)
