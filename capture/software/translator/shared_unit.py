"""The translations of one file's code, which serve any process that maps it, at any address."""

from __future__ import annotations

import mmap
import os
import weakref
from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import ClassVar, NamedTuple

from ptcap.capture.software.code.address_space import LONGEST_INSTRUCTION, PAGE, Hooks
from ptcap.capture.software.translator import _native
from ptcap.capture.software.translator.unit import Code, Kind, Unit, code_to_translate

# Gives so many bytes of the code, from an offset in it.
Read = Callable[[int, int], bytes]

_EXPANSION = 16  # the most that the translations may take, for each byte of the code
_READ_TOGETHER = 64 << 10
_LEAST, _MOST = 1 << 20, 256 << 20
_TIGHT_EXPANSION, _TIGHT_MOST = 3, 16 << 20

# `jmp [rip + ...]` up to its displacement, with or without `endbr64` and `bnd`.
_STUBS = tuple(map(bytes.fromhex, ("ff25", "f2ff25", "f30f1efaff25", "f30f1efaf2ff25")))
_LONGEST_STUB = 11


def capacity(code_size: int, *, is_tight: bool) -> int:
    """The addresses that a unit takes in each process."""
    expansion, most = (_TIGHT_EXPANSION, _TIGHT_MOST) if is_tight else (_EXPANSION, _MOST)
    return min(max(expansion * code_size, _LEAST), most)


class Shape(NamedTuple):
    """All that translations depend on, but for the code's bytes. Places are offsets in the code."""

    size: int
    fixed_at: int  # the address of code that lies too low to be anywhere else, or else 0
    is_tight: bool  # whether it is for processes that are short of addresses
    boundaries: tuple[int, ...]  # which no block may cross
    triggers: tuple[int, ...]  # where no block may start
    entries: tuple[tuple[int, bytes], ...] = ()  # as in Hooks
    results: tuple[bytes, ...] = ()


class SharedUnit(Unit):
    """It keeps each page that it has translated from, and serves only code that has the same."""

    alive: ClassVar[weakref.WeakSet[SharedUnit]] = weakref.WeakSet()

    def __init__(self, shape: Shape) -> None:
        self.alive.add(self)
        self.shape = shape
        self.size = capacity(shape.size, is_tight=shape.is_tight)
        self.descriptor = os.memfd_create("ptcap")
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, self.size)
        super().__init__(mmap.mmap(self.descriptor, self.size))
        self.pages: dict[int, bytes] = {}  # by offset
        self._groups: list[list[tuple[int, bytes]]] = []  # of so many `_grouped` pages
        self._grouped = 0
        self.traps = 0  # that have added to it, since it was loaded or saved
        kind = Kind.FIXED if shape.fixed_at else Kind.RELOCATABLE
        buckets = 1 << (self.size >> 12).bit_length()
        self._start_afresh(kind, shape.fixed_at, shape.size, buckets)

    @property
    def full(self) -> bool:
        return self.room < 2 * _native.LARGEST_TRANSLATION

    def matches(self, read: Read) -> bool:
        """Whether this code has all those pages. Neighbours are read together."""
        if len(self.pages) != self._grouped:
            groups = groupby(sorted(self.pages.items()), lambda page: page[0] // _READ_TOGETHER)
            self._groups, self._grouped = [list(group) for _, group in groups], len(self.pages)
        for group in self._groups:
            first = group[0][0]
            code = _pages(read, first, group[-1][0] + PAGE - first)
            for offset, page in group:
                if not code.startswith(page, offset - first):
                    return False
        return True

    def entry(self, ip: int, read: Read, needs_landing: bool) -> int:
        """The offset of the translation of `ip`, or 0 if that instruction must be stepped."""
        if offset := _native.find(self.tables, ip, needs_landing):
            return offset
        before = self.used
        offset = self._translate(ip, needs_landing, partial(self._code_at, read))
        self.traps += self.used != before
        return offset

    def _code_at(self, read: Read, ip: int, _: bool) -> tuple[Code, bool] | None:
        """The page of `ip` and the start of the next, as far as the boundaries on either side."""
        shape = self.shape
        place = ip - shape.fixed_at
        first = place & -PAGE
        if place in shape.triggers or not (code := self._keep_page(read, first)):
            return None
        if place + LONGEST_INSTRUCTION > first + PAGE < shape.size:
            code += self._keep_page(read, first + PAGE)[:LONGEST_INSTRUCTION]
        edges = (0, *shape.boundaries, shape.size)
        index = bisect_right(edges, place)
        start = max(first, edges[index - 1] + (edges[index - 1] in shape.triggers))
        code = code[start - first : edges[index] - first]
        hooks = Hooks({shape.fixed_at + at: recipe for at, recipe in shape.entries}, shape.results)
        is_watched = shape.boundaries or shape.triggers or shape.entries
        slot_of = None if is_watched else partial(self._slot_of, read)
        address = shape.fixed_at + start
        return code_to_translate(code, address, 0, hooks, can_change=False, slot_of=slot_of), False

    def _slot_of(self, read: Read, ip: int) -> int:
        """If the code at `ip` only jumps through a slot, the address of that, or else 0."""
        place = ip - self.shape.fixed_at
        if not _pages(read, place, _LONGEST_STUB).startswith(_STUBS):
            return 0
        code = self._keep_page(read, place & -PAGE)[place % PAGE :][:_LONGEST_STUB]
        for stub in _STUBS:
            if code.startswith(stub) and len(code) >= (size := len(stub) + 4):
                return ip + size + int.from_bytes(code[len(stub) : size], "little", signed=True)
        return 0

    def _keep_page(self, read: Read, offset: int) -> bytes:
        if offset not in self.pages and (page := _pages(read, offset, PAGE)):
            self.pages[offset] = page
        return self.pages.get(offset, b"")


def _pages(read: Read, offset: int, size: int) -> bytes:
    """As a process sees them: the end of a file's last page is zeros, and beyond is nothing."""
    try:
        code = read(size, offset)
    except OSError:
        return b""
    return code + bytes(-len(code) % PAGE) if len(code) % PAGE else code
