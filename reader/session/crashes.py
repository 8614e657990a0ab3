"""The processes of a recording that crashed, as session.json describes them."""

from __future__ import annotations

import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ptcap.reader.model import Target
from ptcap.reader.session import layout

SIGNALS = {
    signal.SIGSEGV: "an invalid memory access",
    signal.SIGBUS: "a bus error",
    signal.SIGILL: "an illegal instruction",
    signal.SIGFPE: "an arithmetic error",
    signal.SIGABRT: "an abort",
    signal.SIGTRAP: "a trap",
    signal.SIGSYS: "a forbidden system call",
}
"""Those that make a death a crash, with all that can be said without their siginfo."""


class CrashEntry(NamedTuple):
    """As it is stored. `Crash` explains the fields."""

    signal: str
    code: int | None
    address: int | None
    pid: int
    tid: int | None
    registers: dict[str, int] | None
    cause: str
    sender: int | None = None
    is_handled: bool = False
    returncode: int | None = None
    core: str | None = None


class Crash:
    """What ended one process. What the backend could not know is None.

    Where a handler caught a fault and then ended the process, this is that fault.
    """

    def __init__(self, entry: CrashEntry, find: Callable[[str], Path | None]) -> None:
        self._entry, self._find = entry, find
        self.signal = entry.signal
        """Its name, such as `SIGSEGV`."""
        self.code = entry.code
        """The kernel's `si_code`."""
        self.address = entry.address
        """That of the memory, or of the instruction, at fault. Some faults have none."""
        self.pid, self.tid = entry.pid, entry.tid
        self.registers = entry.registers
        """By name, from before the instruction at `rip`."""
        self.cause = entry.cause
        """In words."""
        self.sender = entry.sender
        """The process that sent the signal, if one did. It may be `pid` itself."""
        self.is_handled = entry.is_handled
        """Whether a handler ran after it, so that the trace and the core go on past it."""
        self.returncode = entry.returncode
        """How the process ended, as `subprocess` gives it."""

    @property
    def core(self) -> Path | None:
        """The ELF core that --core saved."""
        return self._find(self._entry.core) if self._entry.core else None

    def __str__(self) -> str:
        where = "" if self.address is None else f" at {self.address:#x}"
        return f"{self.signal}{where}: {self.cause}"

    def __repr__(self) -> str:
        return f"<Crash of process {self.pid}, {self}>"

    def to_json(self) -> dict[str, object]:
        return self._entry._asdict()


def from_status(pid: int | None, returncode: int | None, tid: int | None) -> CrashEntry | None:
    """Where nothing was seen but how the process ended."""
    if pid is None or returncode is None or -returncode not in SIGNALS:
        return None
    number = signal.Signals(-returncode)
    return CrashEntry(
        number.name, None, None, pid, tid, None, SIGNALS[number], None, False, -number
    )


def entries_in(manifest: dict[str, Any], target: Target | None, source: Path) -> list[CrashEntry]:
    """The main one first. A session from before crashes were stored has its target's status."""
    if "crash" not in manifest:
        known = target and from_status(target.pid, target.returncode, target.signalled_tid)
        return [known] if known else []
    first = [] if manifest["crash"] is None else [manifest["crash"]]
    entries = layout.rows(CrashEntry, first, source)
    entries += layout.rows(CrashEntry, manifest.get("other_crashes", []), source)
    for entry in entries:
        values = (entry.registers or {}).values()
        if not all(type(value) is int and 0 <= value < 1 << 64 for value in values):
            raise layout.damaged(source, "a crash's `registers` are not all 64-bit numbers")
    return entries
