"""The processes that a recording has followed from its target, and that still live."""

from __future__ import annotations

from ptcap.capture.backend import Recording
from ptcap.capture.target import procfs
from ptcap.reader.problems import Problem
from ptcap.text import plural


def living(recording: Recording, target: int) -> list[int]:
    """The backend knows them, as a tree of parents would not: a daemon's parent is gone."""
    gone = {target}
    # One that forks and exits as we look would hide its child, so look until none has.
    while candidates := set(recording.processes) - gone:
        if found := sorted(filter(procfs.is_alive, candidates)):
            return found
        gone |= candidates
    return []


def left_running(pids: list[int], waited: bool) -> Problem:
    from ptcap.capture.target.processes import listing

    count = plural(len(pids), "descendant")
    message = f"{count} outlived the target, and ran on untraced: {listing(pids)}"
    remedy = "pass --wait-all, which records until the last one has ended"
    return Problem("left-running", message, remedy=None if waited else remedy)
