"""--python: has CPython call each Python function through a stub of its own.

It names the stubs in /tmp/perf-PID.map, which the session saves as it does any compiler's.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable

from ptcap.capture.supervisor.channel import Record
from ptcap.errors import UnavailableError, UsageError

_SWITCH = b"PYTHONPERFSUPPORT"


def prepared(request: Record) -> Record:
    """A command, and every process that it starts, gets the switch. Others must have had it."""
    if command := request.command:
        return request._replace(command=command._replace(env=command.env | {_SWITCH: b"1"}))
    if not _has_stubs(request.tid) and os.path.exists(f"/proc/{request.tid}"):
        raise UsageError(
            f"--python cannot switch on Python frames in process {request.tid}, which is running",
            remedy="start it with `python -X perf` (CPython 3.12 or newer), or have it call "
            "sys.activate_stack_trampoline('perf')",
        )
    return request


def remove_maps(request: Record, session: str) -> None:
    """Delete the perf maps that we caused, now that they are saved and their processes are gone."""
    if request.command and request.command.env.get(_SWITCH, b"0") in (b"", b"0"):
        with contextlib.suppress(OSError):
            for name in os.listdir(f"{session}/images"):
                found = re.fullmatch(r"perf-(\d+)\.map", name)
                if found and not os.path.exists(f"/proc/{found[1]}") and _has_stubs(int(found[1])):
                    os.unlink(f"/tmp/{name}")


def activate() -> Callable[[], None]:
    """In this interpreter. Returns what puts it back as it was."""
    if sys.version_info < (3, 12) or sys.implementation.name != "cpython":
        raise UnavailableError(
            f"Python frames need CPython 3.12 or newer, and this is {sys.version.split()[0]}",
            remedy="run the program with a newer one, or leave out --python",
        )
    else:  # noqa: RET506, as type checkers take only an `else` to depend on the version
        if sys.is_stack_trampoline_active():
            return lambda: None
        try:
            sys.activate_stack_trampoline("perf")
        except (ValueError, SystemError) as error:  # which it is after about 250 activations
            raise UnavailableError(
                f"this CPython cannot give its functions frames ({error})",
                remedy="start it with `python -X perf`, or leave out --python",
            ) from None
        return sys.deactivate_stack_trampoline


def _has_stubs(pid: int) -> bool:
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # anyone can write to /tmp
    with contextlib.suppress(OSError), open(os.open(f"/tmp/perf-{pid}.map", flags), "rb") as file:
        return b" py::" in (file.read(1 << 20) or b"")
    return False
