"""What the engines tell the encoder: each thread's log of the paths that it took.

native/log.h describes the entries. The translator's code writes them itself, and these are for
the single-stepper and for the tracer.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from enum import IntEnum

from ptcap.capture.host._native import read_tsc

Entries = bytes | bytearray | memoryview

_WORD = struct.Struct("<i")
_LENGTH = struct.Struct("<xh")
_NEAR_CALL = struct.Struct("<IiI")
_LONG = struct.Struct("<IQI")
_BETWEEN_STAMPS = 500_000  # TSC ticks, at least


class Kind(IntEnum):
    NEAR = 0
    NEAR_CALL = 1
    FAR = 2
    FAR_CALL = 3
    INDIRECT = 4
    INDIRECT_CALL = 5
    RETURN = 6
    KERNEL = 7
    INTERRUPT = 8
    RESUME = 9
    BORN = 10
    TIME = 11
    VALUES = 12
    ROUNDS = 13


class Log:
    """One thread's entries, on their way to `send` in lots of about `batch` bytes."""

    def __init__(
        self,
        send: Callable[[Entries], None],
        once_encoded: Callable[[Callable[[], None]], None],
        batch: int,
    ) -> None:
        self.once_encoded = once_encoded  # calls a function when all that was sent is done with
        self._batch = batch
        self.running = False  # whether the last entry leaves the thread in user mode
        self.unsent = bytearray()
        self.stamped = 0  # the TSC of its last timestamp from us
        self._send = send

    def extend(self, entries: Entries) -> None:
        self.unsent += entries
        if len(self.unsent) >= self._batch:
            self.flush()

    def lend(self, entries: Entries) -> None:
        """Pass on many entries with no copy. They must stay as they are, until `once_encoded`."""
        self.flush()
        self._send(entries)

    def flush(self) -> None:
        if self.unsent:
            entries, self.unsent = self.unsent, bytearray()
            self._send(entries)

    def reached(self, ip: int, outcomes: int = 0) -> None:
        """The thread has come to `ip`, past the conditional branches in `outcomes`."""
        self.extend(_LONG.pack(Kind.FAR << 4 | outcomes, ip, 0))

    def branched(self, kind: Kind, size: int, target: int, rsp: int) -> None:
        """A path of just one instruction, of `size` bytes."""
        self.extend(_LONG.pack(kind << 4 | size << 8 | size << 24, target, rsp & 0xFFFFFFFF))

    def born(self, tsc: int) -> None:
        """What follows is code that decoders know only from `tsc`."""
        self.note(Kind.BORN, tsc)

    def note(self, kind: Kind, tsc: int) -> None:
        self.extend(_LONG.pack(kind << 4, tsc, 0))

    def resume(self, ip: int, rsp: int) -> None:
        """The thread goes on at `ip`. If it has only stopped for us, that is a time to note."""
        tsc = read_tsc()
        if not self.running:
            self.running = True
            self.reached(ip)
            self.extend(_LONG.pack(Kind.RESUME << 4, tsc, rsp & 0xFFFFFFFF))
        elif tsc - self.stamped > _BETWEEN_STAMPS:
            self.note(Kind.TIME, tsc)
        else:
            return
        self.stamped = tsc

    def enter_kernel(self) -> None:
        self._stop(Kind.KERNEL)

    def interrupt(self) -> None:
        self._stop(Kind.INTERRUPT)

    def _stop(self, kind: Kind) -> None:
        if self.running:
            self.running = False
            self.note(kind, read_tsc())


def without_last_branch(entries: bytes, ip: int) -> tuple[bytes, int, int] | None:
    """Undo the indirect branch that ends `entries`, which start at `ip`. None if there is none.

    Returns the entries before its path, its own address, and the outcomes on the way to it.
    """
    at = 0
    while at < len(entries):
        (word,), (length,) = _WORD.unpack_from(entries, at), _LENGTH.unpack_from(entries, at)
        kind, after = word >> 4 & 15, ip + length
        if kind == Kind.ROUNDS:
            at += _WORD.size
        elif kind == Kind.NEAR:
            ip, at = ip + (word >> 8), at + _WORD.size
        elif kind == Kind.NEAR_CALL:
            ip, at = after + _NEAR_CALL.unpack_from(entries, at)[1], at + _NEAR_CALL.size
        elif kind == Kind.VALUES:
            at += max(word >> 8 & 0xFFFF, _WORD.size)
        elif at + _LONG.size == len(entries) and Kind.INDIRECT <= kind <= Kind.RETURN:
            return entries[:at], after - (word >> 24), word & 15
        else:
            ip = _LONG.unpack_from(entries, at)[1] if kind <= Kind.RETURN else after
            at += _LONG.size
    return None
