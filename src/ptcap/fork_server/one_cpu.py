"""Keeps a fork server on its caller's CPU, since waking another costs more than a short run."""

from __future__ import annotations

import contextlib
import ctypes
import os

from ptcap.capture.target import procfs

_current_cpu = ctypes.PyDLL(None).sched_getcpu


class OneCpu:
    """During a `with` block, this thread is pinned where it is, and the server with it.

    Between runs the kernel may move the thread, so several servers spread over the CPUs.
    """

    def __init__(self, server: int) -> None:
        self._server, self._cpus = server, (-1,)

    def __enter__(self) -> None:
        self._allowed = os.sched_getaffinity(0)
        if (cpus := (_current_cpu(),)) != self._cpus:
            self._cpus = cpus
            with contextlib.suppress(OSError):
                os.sched_setaffinity(self._server, cpus)
                for child in procfs.children(self._server):  # a persistent one
                    os.sched_setaffinity(child, cpus)
        if len(self._allowed) > 1:
            os.sched_setaffinity(0, cpus)

    def __exit__(self, *exception: object) -> None:
        if len(self._allowed) > 1:
            os.sched_setaffinity(0, self._allowed)
