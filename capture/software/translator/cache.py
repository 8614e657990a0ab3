"""One address space's translated blocks, and the links between them."""

from __future__ import annotations

import copy
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

from ptcap.capture.software import syscalls
from ptcap.capture.software.inject import Call
from ptcap.capture.software.log import Paths
from ptcap.capture.software.space import PAGE, Space, pages_within
from ptcap.capture.software.translator import layout
from ptcap.capture.software.translator import templates as t
from ptcap.capture.software.translator.block import Block, Piece, Translation
from ptcap.capture.software.translator.memory import LogAreas, Shared
from ptcap.capture.software.translator.templates import i32, u32, u64

_HEADROOM = 1 << 20  # more than one call of `entry` can use
_LOOKAHEAD = 6  # blocks translated on the chance that they run, saving a trap each
_NO_LINK = bytes([t.UNLINKED, 0, 0, 0, 0])

# (first, rest): a list that is never changed in place, so that a fork can share it.
Chain = tuple[Any, "Chain"] | None


class CodeCache:
    """Offsets are from `address`. Code is only ever added, until `clear`."""

    def __init__(self, space: Space, paths: Paths, shared: Shared, areas: LogAreas) -> None:
        self.paths = paths
        self._attach(space, shared, areas)
        self.clear()

    def fork(self, space: Space, shared: Shared, areas: LogAreas) -> CodeCache:
        """A copy, for a child that has new memory at the same addresses."""
        child = copy.copy(self)
        child._attach(space, shared, areas)
        child.memory[: self.used] = memoryview(self.memory)[: self.used]
        for name in ("blocks", "pieces", "_links", "_landings", "_by_page"):
            setattr(child, name, getattr(self, name).copy())
        return child

    def clear(self) -> None:
        """Drop every translation. No thread may be in the cache."""
        self.used = layout.BLOCKS
        self.blocks: dict[int, Block] = {}
        self.pieces: list[Piece] = [(layout.MISS, t.MISS, 0, 0, None)]
        self._links: dict[int, Chain] = {}  # the links that lead to an address, on or off
        self._landings: set[int] = set()
        self._by_page: dict[int, Chain] = {}
        self._write(layout.MISS, t.MISS.code % t.MISS.trap(layout.MISS))
        self._write(layout.TRAP, t.TRAP_ROUTINE.code % ())
        self._write(layout.OPEN_GATE, syscalls.GATE_ROW_NUMBERS)
        self._write(layout.OPEN_GATE + layout.GATE_ROWS, syscalls.GATE_ROWS)
        self._write(layout.TABLE, bytes(layout.BLOCKS - layout.TABLE))

    @property
    def cramped(self) -> bool:
        return self.used + _HEADROOM > self.shared.size

    def grow(self, call: Call) -> None:
        self.shared.double(call)
        self._attach(self._space, self.shared, self.areas)

    def entry(self, ip: int, tid: int) -> int | None:
        """The address of the translation of `ip`, or None if that instruction must be stepped."""
        if ip not in self.blocks:
            likely = self._translate(ip, tid)
            for _ in range(_LOOKAHEAD):
                if not likely:
                    break
                address, by_return = likely.pop(0)
                if self._space.is_stable(address) and address not in self._space.triggers:
                    if by_return:
                        self.add_landing(address)
                    if address not in self.blocks:
                        likely += self._translate(address, None)
        block = self.blocks.get(ip)
        return self.address + block.offset if block else None

    def add_landing(self, ip: int) -> None:
        """Let indirect branches reach `ip` with no trap."""
        if ip in self._landings:
            return
        self._landings.add(ip)
        at, offsets, slot = self.used, t.LANDING.offsets, ip & 0xFFFF
        chain = i32(self._table[slot] - (at + offsets["chain"] + 4))
        holes = (u64(-ip % 2**64), chain, self.link(at + offsets["link"], ip), *t.LANDING.trap(at))
        self.pieces.append((at, t.LANDING, ip, 0, None))
        self._append(t.LANDING.code % holes)
        self._table[slot] = at

    def link(self, at: int, ip: int) -> bytes:
        """The code of a link, which from now on is switched on whenever `ip` has a block."""
        self._links[ip] = (at, self._links.get(ip))
        block = self.blocks.get(ip)
        return b"%c%b" % (t.LINKED, i32(block.offset - at - 5)) if block else _NO_LINK

    def invalidate(self, start: int, end: int, page: bytes | None) -> None:
        """Retire the blocks in a range: all, or those that differ from a new version of a page."""
        for address in pages_within(self._by_page, start, end):
            kept: Chain = None
            for block in _walk(self._by_page.pop(address)):
                if page and _agrees(block, address, page):
                    kept = (block, kept) if self.blocks.get(block.start) is block else kept
                else:
                    self.retire(block)
            if kept:
                self._by_page[address] = kept

    def retire(self, block: Block) -> None:
        """Let no thread enter the block again. Those inside it leave as usual."""
        if self.blocks.get(block.start) is block:
            del self.blocks[block.start]
            for at in _walk(self._links.get(block.start)):
                self.memory[at] = t.UNLINKED

    def piece_at(self, offset: int) -> Piece:
        return self.pieces[bisect_left(self.pieces, (offset + 1,)) - 1]

    def path_of(self, piece: Piece) -> int:
        at = piece[0] + piece[1].offsets["path"]
        return int.from_bytes(self.memory[at : at + 4], "little")

    def dispatch_of(self, path: int) -> Piece:
        """The piece that logs an indirect path. This is slow."""
        at = layout.BLOCKS
        while (at := self.memory.find(u32(path), at + 1, self.used)) >= 0:
            piece = self.piece_at(at)
            if piece[1] is t.DISPATCH and self.path_of(piece) == path:
                return piece
        raise ValueError("the program overwrote its log of branches")

    def _attach(self, space: Space, shared: Shared, areas: LogAreas) -> None:
        self._space, self.shared, self.areas, self.address = space, shared, areas, shared.address
        self.memory = shared.view()
        self._table = memoryview(self.memory)[layout.TABLE : layout.BLOCKS].cast("I")
        space.on_change = self.invalidate

    def _translate(self, ip: int, tid: int | None) -> list[tuple[int, bool]]:
        translation = Translation(self, self._space, ip, tid)
        if translation.code:
            block = self.blocks[ip] = translation.block
            self._append(translation.code)
            for page in {ip & -PAGE, (block.end - 1) & -PAGE}:
                self._by_page[page] = (block, self._by_page.get(page))
            memory = self.memory
            for at in _walk(self._links.get(ip)):
                memory[at + 1 : at + 5] = i32(block.offset - at - 5)
                memory[at] = t.LINKED
        return translation.likely

    def _append(self, code: bytes | bytearray) -> None:
        self._write(self.used, code)
        self.used += len(code)

    def _write(self, offset: int, data: bytes | bytearray) -> None:
        self.memory[offset : offset + len(data)] = data


def _walk(chain: Chain) -> Iterator[Any]:
    while chain:
        first, chain = chain
        yield first


def _agrees(block: Block, address: int, page: bytes) -> bool:
    start, end = max(block.start, address), min(block.end, address + PAGE)
    ours = block.source[start - block.start : end - block.start]
    return ours == page[start - address : end - address]
