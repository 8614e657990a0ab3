"""Tries what a recording will do.

A probe that fails raises UnavailableError, with the diagnosis.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import subprocess
import sys

from ptcap.capture.host import diagnosis, locked_memory, machine
from ptcap.capture.host.perf_event import (
    PERF_COUNT_SW_DUMMY,
    PERF_TYPE_SOFTWARE,
    Area,
    call,
    open_event,
)
from ptcap.capture.host.pmu import Pmu
from ptcap.reader.perfdata.event_attr import EventAttr, Flag

SMALLEST_RINGS = 8 * mmap.PAGESIZE  # of one CPU: its data and AUX rings
_DUMMY = EventAttr(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_DUMMY, flags=Flag.DISABLED | Flag.USER_ONLY)


def pt_event(pmu: Pmu, config: int, kernel: bool, tid: int = 0) -> int:
    """A PT event that is not started. Raises OSError."""
    flags = Flag.DISABLED | (0 if kernel else Flag.USER_ONLY)
    flags |= Flag.EXCLUDE_GUEST if pmu.shared_with_guests else 0
    return open_event(EventAttr(pmu.type, config, flags=flags), tid)


def open_pt(pmu: Pmu, *, kernel: bool = False) -> None:
    try:
        os.close(pt_event(pmu, pmu.mask("pt") | pmu.mask("branch"), kernel))
    except OSError as error:
        raise diagnosis.explain_open_failure(error.errno or 0, kernel=kernel) from None


@functools.cache
def kernel_accepts(*, flags: int = 0, read_format: int = 0) -> bool:
    """Whether the kernel is new enough for these bits of perf_event_attr."""
    try:
        os.close(open_event(_DUMMY._replace(flags=_DUMMY.flags | flags, read_format=read_format)))
    except OSError:
        return False
    return True


def lock_memory() -> None:
    """Map the least that a recording needs."""
    size, cpus = mmap.PAGESIZE + SMALLEST_RINGS, machine.online_cpus()
    with locked_memory.whole_budget(), contextlib.ExitStack() as held:
        for cpu in cpus:
            try:
                event = open_event(_DUMMY, cpu=cpu)
            except OSError as error:
                raise diagnosis.explain_open_failure(error.errno or 0) from None
            try:
                held.callback(Area(event, size).close)
            except OSError:
                raise locked_memory.explain_refusal(size * len(cpus)) from None
            finally:
                os.close(event)


def seize_a_child() -> None:
    waiting = [sys.executable, "-I", "-S", "-c", "input()"]
    with subprocess.Popen(waiting, stdin=subprocess.PIPE) as child:
        try:
            call(diagnosis.SYS_PTRACE, diagnosis.PTRACE_SEIZE, child.pid, 0, 0)
        except OSError:
            raise diagnosis.explain_ptrace_denial(None) from None
        finally:
            child.kill()
