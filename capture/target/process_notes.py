"""Notes the arguments and the status of each traced process, which perf's records lack."""

from __future__ import annotations

import _pickle as pickle  # as in channel.py
import os

from zlib_ng import zlib_ng

from ptcap.capture.target import procfs
from ptcap.reader.model import ProcessNote

MOST_BYTES = 64 << 20  # of arguments in one recording; those of later programs are not known
_LOT = 256


class ProcessNotes:
    def __init__(self) -> None:
        self.notes: list[ProcessNote] = []
        self._room = MOST_BYTES
        self._packed: list[bytes] = []  # lots of older notes

    def pack(self) -> None:
        """Have the notes take little memory, for a caller that will not change them any more."""
        if len(self.notes) >= _LOT:
            self._packed.append(zlib_ng.compress(pickle.dumps(self.notes)))
            self.notes = []

    def unpack(self) -> list[ProcessNote]:
        lots = (pickle.loads(zlib_ng.decompress(lot)) for lot in self._packed)
        return [note for lot in (*lots, self.notes) for note in lot]

    def arguments(self, pid: int) -> list[str] | None:
        """None if the process is gone, or so early in its exec that it has none yet."""
        try:
            text = procfs.read(pid, "cmdline") if self._room > 0 else b""
        except OSError:
            return None
        self._room -= len(text)
        return os.fsdecode(text.removesuffix(b"\0")).split("\0") if text else None

    def executed(self, time: int, pid: int) -> None:
        self.notes.append(ProcessNote("exec", time, pid, self.arguments(pid)))

    def exited(self, time: int, pid: int, status: int) -> None:
        self.notes.append(ProcessNote("exit", time, pid, None, os.waitstatus_to_exitcode(status)))
