"""The translations of code that is one process's own: generated, patched, or able to change."""

from __future__ import annotations

import mmap
from bisect import bisect_right
from functools import partial

from ptcap.capture.software.code.address_space import LONGEST_INSTRUCTION, PAGE, Space, pages_within
from ptcap.capture.software.tracing.inject import Call
from ptcap.capture.software.translator import _native
from ptcap.capture.software.translator.shared_memory import Shared
from ptcap.capture.software.translator.unit import Code, Kind, Unit, code_to_translate

FIRST_SIZE, LARGEST_SIZE = 1 << 20, 256 << 20
_HEADROOM = 256 << 10
_BUCKETS = 1 << 15


class PrivateUnit(Unit):
    """Code is only ever added, until `clear`. Its addresses are the process's."""

    def __init__(self, shared: Shared, header: bytes) -> None:
        """`header` is the process's part of it."""
        super().__init__(shared.view())
        self.shared = shared
        self.space: Space | None = None  # that of the process which has it now
        self._header = header
        self._pages: set[int] = set()  # those with blocks that trust their code not to change
        self._checked: dict[int, dict[int, tuple[bytes, int]]] = {}  # the others' code and birth
        self._start()

    def clear(self) -> None:
        """Drop every translation. No thread may be in the unit, and no table may lead to it."""
        memory = self.tables[0]
        memory[_native.UNIT_BUCKETS : _native.UNIT_BUCKETS + 4 * _BUCKETS] = bytes(4 * _BUCKETS)
        self._pages.clear()
        self._checked.clear()
        self._start()

    def erase(self) -> None:
        """For another process."""
        memory, _, pieces = self.tables
        if pieces or self._pages or self._checked:
            memory.madvise(mmap.MADV_REMOVE)
            self.clear()

    @property
    def cramped(self) -> bool:
        return self.room < _HEADROOM

    def grow(self, call: Call) -> None:
        self.shared.grow(call, 2 * self.shared.size)
        self.tables = (self.shared.view(), self.tables[1], self.tables[2])

    def entry(self, ip: int, tid: int, needs_landing: bool) -> int:
        """The offset of the translation of `ip`, or 0 if that instruction must be stepped."""
        return _native.find(self.tables, ip, needs_landing) or self._translate(
            ip, needs_landing, partial(self._code_at, tid)
        )

    def births(self) -> set[int]:
        """Those of the blocks that check their code, which may be older than its last version."""
        return {born for blocks in self._checked.values() for _, born in blocks.values()}

    def retire(self, ip: int) -> None:
        _native.retire(self.tables, ip, ip + 1)

    def invalidate(self, start: int, end: int, page: bytes | None) -> None:
        """Retire the blocks in a range: all, or those that differ from a new version of a page."""
        for address in pages_within(self._pages, start, end):
            self._pages.remove(address)
            _native.retire(self.tables, max(0, address - LONGEST_INSTRUCTION), address + PAGE)
        for address in pages_within(self._checked, start, end):
            checked = self._checked[address]
            for ip, (code, _) in list(checked.items()):
                first = max(ip, address)
                ours = code[first - ip : address + PAGE - ip]
                if not (page and page.startswith(ours, first - address)):
                    del checked[ip]
                    self.retire(ip)
            if not checked:
                del self._checked[address]

    def _start(self) -> None:
        self._start_afresh(Kind.PRIVATE, 0, 0, _BUCKETS)
        self.tables[0][: len(self._header)] = self._header

    def _code_at(self, tid: int, ip: int, is_needed: bool) -> tuple[Code, bool] | None:
        """A block stays within its page, unless it starts in the last few bytes."""
        space, address, looker = self.space, ip & -PAGE, tid if is_needed else None
        assert space
        if ip in space.triggers or not (is_needed or space.is_stable(ip)):
            return None
        if not (page := space.page(address, looker)) or not (region := space.region(address)):
            return None
        self._cover(region.area.start, region.area.end)  # other regions may be in other units
        pages, code = [page], page.data
        straddles = ip + LONGEST_INSTRUCTION > address + PAGE
        if straddles and (second := space.page(address + PAGE, looker)):
            pages, code = [page, second], code + second.data[:LONGEST_INSTRUCTION]
        if (index := bisect_right(space.boundaries, ip)) < len(space.boundaries):
            code = code[: space.boundaries[index] - address]
        volatile = page.volatile or pages[-1].volatile
        if not (volatile or len(pages) > 1 or space.boundaries):
            self._pages.add(address)
            return code_to_translate(code, address, page.born, space.hooks, can_change=False), False

        def publish(size: int) -> int:
            born = space.publish_span(pages, ip, size)
            for touched in {address, (ip + size - 1) & -PAGE}:
                if volatile:
                    self._checked.setdefault(touched, {})[ip] = code[ip - address :][:size], born
                else:
                    self._pages.add(touched)
            return born

        return code_to_translate(code, address, publish, space.hooks, can_change=volatile), True
