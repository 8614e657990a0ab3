"""The processes and threads that a page lets its reader choose among."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from ptcap.text import printable, process_label, short_command

if TYPE_CHECKING:
    from ptcap.answers.profile import ThreadProfile
    from ptcap.reader import Process, Session

COMMAND_WIDTH = 2000


def process_rows(session: Session, threads: list[ThreadProfile]) -> list[dict[str, object]]:
    """Parents first. A row's `trees` are those of its threads, as indexes of `threads`."""
    unplaced = {(thread.pid, thread.tid): index for index, thread in enumerate(threads)}
    rows = []
    for process in session.processes:
        own = [unplaced.pop(key) for tid in process.tids if (key := (process.pid, tid)) in unplaced]
        is_known = process.returncode is not None
        rows.append(
            {
                "label": command_of(process),
                "command": printable(shlex.join(process.argv or [])[:COMMAND_WIDTH]),
                "id": f"pid {process.pid}",
                "depth": process.depth,
                "trees": own,
                "status": process.status if is_known else "",
                "failed": bool(process.returncode),
            }
        )
        if len(process.tids) > 1:
            rows += [_thread_row(threads, index, process.depth + 1) for index in own]
    return rows + [_thread_row(threads, index, 0) for index in unplaced.values()]


def command_of(process: Process) -> str:
    text = short_command(process.argv) if process.argv else process_label(process.name)
    return printable(text) + " (a fork)" * process.forked


def _thread_row(threads: list[ThreadProfile], index: int, depth: int) -> dict[str, object]:
    _, tid, name, _ = threads[index]
    label = printable(name or "thread")
    return {"label": label, "id": f"thread {tid}", "depth": depth, "trees": [index]}
