"""What is known of the moment at which a process died: registers, and with a core, memory."""

from __future__ import annotations

import struct
from bisect import bisect_right
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ptcap.decode.image_files import is_altered, open_elf, read_saved
from ptcap.elf.file import PT_LOAD, PT_NOTE, notes_in

if TYPE_CHECKING:
    from ptcap.debugger.motion.track import Track
    from ptcap.reader import Crash, Session

_NT_PRSTATUS, _NT_FPREGSET = 1, 2
_STATUS = struct.Struct("<32xi76x27Q")  # struct elf_prstatus: the thread, and its registers
_NAMES = (
    "r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp ss "
    "fs_base gs_base ds es fs gs"
)
_FXSAVE = struct.Struct("<24xI4x" + "10s6x" * 8 + "16s" * 16)
_FLOATS = [*(f"st{n}" for n in range(8)), *(f"xmm{n}" for n in range(16))]
_MOST_NOTES = 1 << 30  # bytes


class Death:
    """`crash` is None for a process that had none."""

    def __init__(self, session: Session, crash: Crash | None) -> None:
        self.crash = crash
        self.threads: dict[int, dict[str, int]] = {}  # the registers of those in the core
        # Then a trace may end at the same instruction as the process did, but at an earlier time.
        ends = {(stream.file, stream.size) for stream in session.streams}
        self._is_cut_short = any(
            p.kind in ("size-limit", "unfinished") or (p.is_loss and (p.stream, p.position) in ends)
            for p in session.problems
        )
        self._path = crash.core if crash and crash.core else None
        if self._path and is_altered(session, self._path):
            self._path = None
        headers = open_elf(self._path).program_headers if self._path else []
        self._loads = sorted((h for h in headers if h.type == PT_LOAD), key=lambda h: h.vaddr)
        for header in headers:
            if header.type == PT_NOTE:
                notes = read_saved(self._path, header.offset, min(header.filesz, _MOST_NOTES))
                self.threads |= _threads_in(notes)

    def registers(self, track: Track, position: int) -> dict[str, int]:
        """Empty, unless the thread's trace ends at this position, and where the process died."""
        crash, known = self.crash, self.threads.get(track.tid)
        if position != track.total or not crash:
            return {}
        known = known or (crash.registers if track.tid == crash.tid else None)
        is_there = known and known.get("rip") == track.address(position)
        return known if known and is_there and not self._is_cut_short else {}

    def has_memory(self, track: Track, position: int) -> bool:
        return track.tid in self.threads and bool(self.registers(track, position))

    def read(self, address: int, size: int) -> bytes:
        """As much from the start as the core has."""
        index = bisect_right(self._loads, address, key=lambda load: load.vaddr)
        if not index:
            return b""
        load = self._loads[index - 1]
        distance = address - load.vaddr
        return read_saved(self._path, load.offset + distance, min(size, load.filesz - distance))


def _threads_in(notes: bytes) -> Iterator[tuple[int, dict[str, int]]]:
    registers: dict[str, int] = {}
    for _, kind, body in notes_in(notes):
        if kind == _NT_PRSTATUS and len(body) >= _STATUS.size:
            tid, *values = _STATUS.unpack_from(body)
            yield tid, (registers := dict(zip(_NAMES.split(), values, strict=True)))
        elif kind == _NT_FPREGSET and len(body) >= _FXSAVE.size:
            registers["mxcsr"], *floats = _FXSAVE.unpack_from(body)
            numbers = (int.from_bytes(value, "little") for value in floats)
            registers.update(zip(_FLOATS, numbers, strict=True))
