"""What the supervisor says, and has in hand, when ptcap itself fails."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os

from ptcap.capture.supervisor.wakeup import StuckError
from ptcap.errors import PtcapError, RecordingError
from ptcap.reader.problems import Problem

_RESERVE = 8 << 20
_MORE_MEMORY = "give ptcap more memory: see `ulimit -v`, and the container's limit"

_reserve: list[mmap.mmap] = []


def keep_reserve() -> None:
    """Set address space aside, with which to clean up once the rest has run out."""
    with contextlib.suppress(OSError, MemoryError):
        _reserve.append(mmap.mmap(-1, _RESERVE, mmap.MAP_PRIVATE))


def explain(error: Exception) -> PtcapError:
    """Any exception, as its cause and its fix. This gives up the reserve."""
    if isinstance(error, PtcapError):
        return error
    _reserve.clear()
    if _is_lack_of_memory(error):
        return RecordingError("ptcap ran out of memory", remedy=_MORE_MEMORY)
    if isinstance(error, OSError):
        return RecordingError(f"cannot record: {error}")
    import traceback

    where = traceback.extract_tb(error.__traceback__)[-2 if isinstance(error, StuckError) else -1]
    failure = RecordingError(
        f"ptcap failed at {os.path.basename(where.filename)}:{where.lineno}: {error!r}",
        remedy="this is a fault in ptcap, so please report it",
    )
    failure.add_note("".join(traceback.format_exception(error)))
    return failure


def as_problem(error: Exception) -> Problem:
    cause = explain(error)
    return Problem("unfinished", f"the recording ended early: {cause.problem}", remedy=cause.remedy)


def _is_lack_of_memory(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    # Python has no class for a thread without room for its stack, nor for a library.
    words = ("can't start new thread", "failed to map segment")
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in words)
