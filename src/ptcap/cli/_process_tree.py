"""A session's processes, as lines for people."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from ptcap.cli._show import field
from ptcap.errors import SessionError
from ptcap.reader.session import layout
from ptcap.text import plural, process_label, short_command

if TYPE_CHECKING:
    from ptcap.reader import Process, Session

LISTED = 30
DEEPEST = 20  # levels that are indented


def lines(session: Session, *, everything: bool) -> list[str]:
    """Nothing where the target's own line says it all."""
    try:
        processes = session.processes
    except SessionError as error:
        return [field("processes", f"not known: {error.problem}")]
    is_plain = [len(process.commands) for process in processes] == [1]
    if not processes or (is_plain and (session.target or not processes[0].name)):
        return []
    listed = processes if everything else _chosen(processes)
    pids = max(len(str(process.pid)) for process in listed)
    statuses = max(len(process.status) for process in listed)
    found = [field("processes", f"{len(processes):,}")]
    for process in listed:
        indent = "  " * min(process.depth, DEEPEST)
        command = _commands(process, everything)
        found.append(f"  {process.pid:>{pids}}  {process.status:<{statuses}}  {indent}{command}")
    if rest := len(processes) - len(listed):
        found.append(f"  and {rest:,} more; see `ptcap info --all`")
    return found + [f"  {reason}" for reason in _unknowns(session)]


def _chosen(processes: list[Process]) -> list[Process]:
    """Of too many, first those that were killed or failed, each with its ancestors."""
    chosen: set[Process] = set()
    for wanted in sorted(processes, key=lambda p: (not p.returncode, (p.returncode or 0) > 0)):
        if len(chosen) >= LISTED:
            break
        process: Process | None = wanted
        for _ in range(DEEPEST):
            if process:
                chosen.add(process)
                process = process.parent
    return [process for process in processes if process in chosen]


def _commands(process: Process, everything: bool) -> str:
    *earlier, last = process.commands
    if last is None:
        text = process_label(process.name)
    else:
        text = shlex.join(last) if everything else short_command(last)
    notes = ["a fork"] if process.forked else []
    if before := [shlex.join(argv if everything else argv[:1]) for argv in earlier if argv]:
        notes.append(f"after {', '.join(before if everything else before[-3:])}")
    if len(process.tids) > 1:
        notes.append(plural(len(process.tids), "thread"))
    return f"{text}  ({'; '.join(notes)})" if notes else text


def _unknowns(session: Session) -> list[str]:
    lack_arguments = any(process.argv is None for process in session.processes)
    lack_status = any(p.exited and p.returncode is None for p in session.processes)
    if not (lack_arguments or lack_status):
        return []
    if not session.target:
        return ["an extracted recording has names, in brackets, but no arguments or statuses"]
    if not session.file(layout.PROCESSES):
        return ["this session keeps arguments and a status only for its target"]
    reasons = ["[name]: its arguments could not be read before they were gone"] * lack_arguments
    if lack_status and session.is_hardware:
        reasons.append("on hardware, a status needs Linux 6.15 and a process that was seen alive")
    return reasons
