"""Translates the code that a child asks for, into the unit that all children share."""

from __future__ import annotations

import functools
import mmap
import os
from collections.abc import Sequence
from pathlib import Path

from ptcap.capture.forking import memory
from ptcap.capture.forking.memory import Answer, Control
from ptcap.capture.software.translator.counting import CountingUnit, Covered
from ptcap.capture.target import procfs
from ptcap.capture.target.code_places import Place
from ptcap.reader.session.identity import identity_of_file, salt_of

_WINDOW = 1 << 20  # of trusted code, which is read and explored together
_LONGEST_INSTRUCTION = 15
_KERNEL = 1 << 63


class Translations:
    """Code that the held program has, and cannot write, is trusted until some child remaps it.

    Any other may differ from one child to the next, and is checked each time that it runs.
    """

    def __init__(self, pid: int, shared: int, control: Control, covered: Sequence[Place]) -> None:
        """The process is held, and has none of our memory yet."""
        self._unit = CountingUnit(mmap.mmap(shared, memory.UNIT_SIZE, offset=memory.UNIT))
        self._control, self._places = control, covered
        self._salts = {
            path: salt_of(identity_of_file(Path(path))) for path in {p.path for p in covered}
        }
        self._held = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        self._read_held = functools.lru_cache(64)(functools.partial(os.pread, self._held))
        areas = procfs.executable_areas(pid)
        self._covered = self._covered_in(areas)
        self._trust(
            [
                range(area.start, area.end)
                for area in areas
                if not (area.prot & mmap.PROT_WRITE or area.shared or area.start >= _KERNEL)
            ]
        )

    def translate(self, ip: int, tid: int) -> Answer:
        try:
            span = next((span for span in self._trusted if ip in span), None)
            if span is None:
                return self._translate_checked(ip, tid)
            start = max(span.start, ip & -_WINDOW)
            end = min(span.stop, (ip & -_WINDOW) + _WINDOW + _LONGEST_INSTRUCTION)
            is_added = self._unit.add(ip, self._read_held(end - start, start), start, self._covered)
        except (OSError, OverflowError):
            return Answer.UNTRANSLATABLE
        return Answer.TRANSLATED if is_added else self._translate_checked(ip, tid)

    def locate(self, address: int) -> tuple[int, int]:
        return self._unit.state_at(address - memory.HOME - memory.UNIT) or (address, 0)

    def distrust(self, start: int, end: int) -> None:
        end += -end % mmap.PAGESIZE
        parts = (
            part
            for span in self._trusted
            for part in (
                range(span.start, min(span.stop, start)),
                range(max(span.start, end), span.stop),
            )
        )
        self._trust([part for part in parts if part])
        self._unit.forget()

    def tidy(self) -> None:
        """No child is alive."""
        if self._unit.full or self._unit.room < memory.UNIT_SIZE // 4:
            self._unit.clear()

    def _trust(self, spans: list[range]) -> None:
        self._trusted = spans[: memory.MOST_TRUSTED]
        self._control.trusted[: len(self._trusted)] = [(s.start, s.stop) for s in self._trusted]
        self._control.trusted_count = len(self._trusted)

    def _translate_checked(self, ip: int, tid: int) -> Answer:
        """One block, which stays within its page unless it starts in the last few bytes."""
        try:
            areas = procfs.executable_areas(tid)
            area = next((area for area in areas if area.start <= ip < area.end), None)
            if not area:
                return Answer.FAULTS
            size = max(mmap.PAGESIZE - ip % mmap.PAGESIZE, _LONGEST_INSTRUCTION)
            code = procfs.read_memory(tid, ip, size)
        except (OSError, OverflowError):
            return Answer.UNTRANSLATABLE
        is_writable = bool(area.prot & mmap.PROT_WRITE or area.shared)
        is_added = area.prot & mmap.PROT_READ and self._unit.add(
            ip, code, ip, self._covered_in(areas), is_checked=True, is_writable=is_writable
        )
        return Answer.TRANSLATED if is_added else Answer.UNTRANSLATABLE

    def _covered_in(self, areas: Sequence[procfs.Area]) -> list[Covered]:
        return [
            Covered(span.start, span.stop, span.start - area.start + area.offset, salt)
            for place in self._places
            for salt in [self._salts[place.path]]
            for area in areas
            for span in place.spans([area])
        ]
