"""Looks over the whole machine, with psutil: for a process, its descendants, or an idle CPU.

psutil takes 25 ms to import, so a plain `ptcap run` does not load this module.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Collection, Iterable

import psutil

from ptcap.capture.host import machine
from ptcap.capture.target import procfs
from ptcap.errors import RecordingError, UsageError

_INTERPRETER = re.compile(r"(python|pypy|node|ruby|perl|php|lua|(ba|da|z)?sh)[\d.]*")
_LISTED, _LONGEST_COMMAND = 10, 60
_LOAD_SAMPLE = 0.05  # seconds


def find(name: str) -> int:
    """The one other process that runs a program of this name or path, or else such a script."""
    programs, scripts = [], []
    for process in psutil.process_iter(["name", "exe", "cmdline"]):
        argv = process.info["cmdline"]  # zombies and the kernel's threads have none
        if not argv or process.pid == os.getpid() or _is_our_supervisor(process):
            continue
        script = next((word for word in argv[1:] if not word.startswith("-")), None)
        if _is_among(name, process.info["name"], process.info["exe"], argv[0]):
            programs.append(process.pid)
        elif _INTERPRETER.fullmatch(os.path.basename(argv[0])) and _is_among(name, script):
            scripts.append(process.pid)
    if not (found := programs or scripts):
        raise RecordingError(f"no process is named {name}", remedy="look it up with ps or pgrep")
    if len(found) > 1:
        raise UsageError(
            f"{len(found)} processes are named {name}: {listing(found)}",
            remedy="give the id of one",
        )
    return found[0]


def command_line(pid: int) -> list[str]:
    """Empty for a process that is gone."""
    try:
        return psutil.Process(pid).cmdline()
    except psutil.Error:
        return []


def listing(pids: Collection[int]) -> str:
    """Such as `7 (server --port 80), 9 (sleep 1)`."""
    entries = []
    for pid in sorted(pids)[:_LISTED]:
        command = shlex.join(command_line(pid))
        if len(command) > _LONGEST_COMMAND:
            command = f"{command[:_LONGEST_COMMAND]}..."
        entries.append(f"{pid} ({command})" if command else str(pid))
    return ", ".join(entries) + f", and {len(pids) - _LISTED:,} more" * (len(pids) > _LISTED)


def with_descendants(pids: Iterable[int]) -> set[int]:
    """Those of these processes that live, and all that descend from them."""
    found: set[int] = set()
    for pid in pids:
        if pid not in found:
            with contextlib.suppress(psutil.Error):
                found |= {pid, *(c.pid for c in psutil.Process(pid).children(recursive=True))}
    return set(filter(procfs.is_alive, found))


def idlest_cpu(among: Collection[int]) -> int:
    loads = psutil.cpu_percent(_LOAD_SAMPLE, percpu=True)
    load_of = dict(zip(machine.online_cpus(), loads, strict=False))
    return min(among, key=lambda cpu: (load_of.get(cpu, 0), cpu))


def _is_among(name: str, *paths: str | None) -> bool:
    spellings = {name, os.path.realpath(name)} if "/" in name else {name}
    return any(path and {path, os.path.basename(path)} & spellings for path in paths)


def _is_our_supervisor(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.ppid() == os.getpid() and "supervisor" in " ".join(process.cmdline())
    return False
