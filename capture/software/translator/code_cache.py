"""One address space's translated blocks, and the links between them."""

from __future__ import annotations

import copy
import mmap
import struct
from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

from iced_x86 import Decoder, Instruction

from ptcap.capture.software.code import instructions
from ptcap.capture.software.code.address_space import LONGEST_INSTRUCTION, PAGE, Space, pages_within
from ptcap.capture.software.output.log import Paths
from ptcap.capture.software.tracing import syscalls
from ptcap.capture.software.tracing.inject import Call
from ptcap.capture.software.translator import _native, layout, templates
from ptcap.capture.software.translator.shared_memory import LogAreas, Shared

_HEADROOM = 1 << 20

# Translating a block that may never run costs a tenth of the trap that it may save.
_BLOCKS_AT_A_TRAP, _BLOCKS_OF_A_CALLEE, _CALLEES = 64, 16, 8

_PIECE = struct.Struct("<IBBHQQ")

# The cache's memory, its end, its blocks, links, landings and pieces; new paths, and their base.
Workspace = tuple[
    mmap.mmap, int, dict[int, int], dict[int, int], dict[int, int], bytearray, bytearray, int
]

# A decoder, its code and the address of that; since when decoders know the code, or a function
# that tells this for a block of some size; and, if the code can change, `may_store`.
Source = tuple[
    Decoder, bytes, int, int | Callable[[int], int], Callable[[Instruction], bool] | None
]

_native.configure(
    [template.for_assembler() for template in templates.ALL],
    instructions.TRANSLATOR_KINDS,
    layout.TRAP,
    layout.TABLE,
)


class Piece(NamedTuple):
    """struct piece: what the code from `offset` to the next piece stands for."""

    offset: int
    template: int  # an index in `templates.ALL`
    branches: int
    into_block: int
    ip: int
    born: int


class CodeCache:
    """Offsets are from `address`. Code is only ever added, until `clear`."""

    def __init__(self, space: Space, paths: Paths, shared: Shared, areas: LogAreas) -> None:
        self._paths = paths
        self._attach(space, shared, areas)
        self.clear()

    def fork(self, space: Space, shared: Shared, areas: LogAreas) -> CodeCache:
        """A copy, for a child that has new memory at the same addresses."""
        child = copy.copy(self)
        child._attach(space, shared, areas)
        shared.write(memoryview(self._memory)[: self._used])
        for name in ("_blocks", "_links", "_landings", "_pieces", "_pages"):
            setattr(child, name, getattr(self, name).copy())
        child._checked = {page: blocks.copy() for page, blocks in self._checked.items()}
        return child

    def clear(self) -> None:
        """Drop every translation. No thread may be in the cache."""
        self._blocks: dict[int, int] = {}
        self._links: dict[int, int] = {}  # the newest link to an address, which names the next
        self._landings: dict[int, int] = {}
        self._pieces = bytearray()
        self._pages: set[int] = set()  # those with blocks that trust their code not to change
        self._checked: dict[int, dict[int, bytes]] = {}  # the others' code, by page and address
        self._used = layout.MISS
        _native.start(self._workspace())
        self._used = layout.BLOCKS
        for offset, data in (
            (layout.TRAP, templates.TRAP_ROUTINE.code),
            (layout.OPEN_GATE, syscalls.GATE_ROW_NUMBERS),
            (layout.OPEN_GATE + layout.GATE_ROWS, syscalls.GATE_ROWS),
            (layout.TABLE, bytes(layout.BLOCKS - layout.TABLE)),
        ):
            self._memory[offset : offset + len(data)] = data

    @property
    def cramped(self) -> bool:
        return self._used + _HEADROOM > self.shared.size

    def grow(self, call: Call) -> None:
        self.shared.double(call)
        self._attach(self._space, self.shared, self.areas)

    def entry(self, ip: int, tid: int) -> int | None:
        """The address of the translation of `ip`, or None if that instruction must be stepped."""
        if ip not in self._blocks:
            for callee in self._translate(ip, tid, _BLOCKS_AT_A_TRAP)[:_CALLEES]:
                if callee not in self._space.triggers and self._space.is_stable(callee):
                    self._translate(callee, None, _BLOCKS_OF_A_CALLEE)
        offset = self._blocks.get(ip)
        return offset and self.address + offset

    def add_landing(self, ip: int) -> None:
        self._used = _native.add_landing(self._workspace(), ip)

    def invalidate(self, start: int, end: int, page: bytes | None) -> None:
        """Retire the blocks in a range: all, or those that differ from a new version of a page."""
        for address in pages_within(self._pages, start, end):
            self._pages.remove(address)
            for ip in self._blocks.keys() & range(address - LONGEST_INSTRUCTION, address + PAGE):
                self.retire(ip)
        for address in pages_within(self._checked, start, end):
            checked = self._checked[address]
            for ip, code in list(checked.items()):
                first = max(ip, address)
                ours = code[first - ip : address + PAGE - ip]
                if not (page and page.startswith(ours, first - address)):
                    del checked[ip]
                    self.retire(ip)

    def retire(self, ip: int) -> None:
        """Let no thread enter a block again. Those inside it leave as usual."""
        link = self._blocks.pop(ip, 0) and self._links.get(ip)
        while link:
            self._memory[link] = templates.UNLINKED
            link = self._read32(link + templates.NEXT_LINK)

    def piece_at(self, offset: int) -> Piece:
        with memoryview(self._pieces) as pieces:
            index = bisect_right(pieces.cast("I")[:: _PIECE.size // 4], offset) - 1
        return Piece._make(_PIECE.unpack_from(self._pieces, index * _PIECE.size))

    def path_of(self, piece: Piece) -> int:
        return self._read32(piece.offset + templates.ALL[piece.template].offsets["path"])

    def dispatch_of(self, path: int) -> Piece:
        """The piece that logs an indirect path. This is slow."""
        at = layout.BLOCKS
        while (at := self._memory.find(templates.u32(path), at + 1, self._used)) >= 0:
            piece = self.piece_at(at)
            if templates.ALL[piece.template] is templates.DISPATCH and self.path_of(piece) == path:
                return piece
        raise ValueError("the program overwrote its log of branches")

    def _attach(self, space: Space, shared: Shared, areas: LogAreas) -> None:
        self._space, self.shared, self.areas, self.address = space, shared, areas, shared.address
        self._memory = shared.view()
        space.on_change = self.invalidate

    def _workspace(self) -> Workspace:
        tables = (self._blocks, self._links, self._landings, self._pieces)
        return (self._memory, self._used, *tables, self._paths.new, self._paths.first_new)

    def _translate(self, ip: int, tid: int | None, budget: int) -> list[int]:
        """A block stays within its page, unless it starts in the last few bytes."""
        space, address = self._space, ip & -PAGE
        if not (page := space.page(address, tid)):
            return []
        pages, code = [page], page.data
        if ip + LONGEST_INSTRUCTION > address + PAGE and (
            second := space.page(address + PAGE, tid)
        ):
            pages, code = [page, second], code + second.data[:LONGEST_INSTRUCTION]
        if (index := bisect_right(space.boundaries, ip)) < len(space.boundaries):
            code = code[: space.boundaries[index] - address]
        volatile = page.volatile or pages[-1].volatile

        def publish(size: int) -> int:
            born = space.publish_span(pages, ip, size)
            for touched in {address, (ip + size - 1) & -PAGE}:
                if volatile:
                    self._checked.setdefault(touched, {})[ip] = code[ip - address :][:size]
                else:
                    self._pages.add(touched)
            return born

        if volatile or len(pages) > 1 or space.boundaries:
            born: int | Callable[[int], int] = publish
            budget = 1
        else:
            born = page.born
            self._pages.add(address)
        may_store = instructions.may_store if volatile else None
        source = (Decoder(64, code), code, address, born, may_store)
        beyond: list[int] = []
        self._used = _native.translate(self._workspace(), source, ip, budget, beyond)
        return beyond

    def _read32(self, offset: int) -> int:
        return int.from_bytes(self._memory[offset : offset + 4], "little")
