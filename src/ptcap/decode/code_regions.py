"""Code with its blocks and its names, cached by content for all the sessions of a process."""

from __future__ import annotations

import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import NamedTuple, TypeVar, cast

from ptcap.decode import _native as native
from ptcap.decode import x86
from ptcap.decode.model import Function, Image
from ptcap.decode.stacks.roles import BINDER_STARTS, role_of
from ptcap.elf import Symbol, SymbolTable, demangle
from ptcap.elf.file import ProgramHeader, address_of, offset_of
from ptcap.reader.session.identity import salt_of

PAGE = 4096
LONGEST_STRETCH = 1 << 32
CACHE_BYTES = 256 << 20
BYTES_PER_SYMBOL = 300
BYTES_PER_ENTRY = 1000

# Where part of generated code could not be saved, its file has zeros.
_HOLE = bytes(64)


def id_of(*words: str) -> int:
    """An odd number of 64 bits, so never 0."""
    digest = hashlib.blake2b(os.fsencode(" ".join(words)), digest_size=8).digest()
    return int.from_bytes(digest, "little") | 1


class Part(NamedTuple):
    """Some of a function's code: its cold part, say, or one compilation of it."""

    function: Function
    offset: int
    size: int
    entry: int  # the offset at which a call of it begins


class Names:
    """The functions of one image. Each has an id that is the same in every process."""

    def __init__(
        self,
        image: Image,
        table: SymbolTable | None = None,
        segments: list[ProgramHeader] | None = None,
        version: str = "",
    ) -> None:
        """Without `segments`, the table's addresses are the image's offsets."""
        self.image = image
        self._table = table or SymbolTable([])
        self._segments = segments
        self._ids: dict[Symbol, tuple[int, int, int]] = {}
        self._rest = id_of(image.filename, image._identity, version)
        name = image.name if image.name.startswith("[") else f"[{image.name}]"
        self.functions = {self._rest: Function(name, image, 0, 0)}
        self.bytes_held = BYTES_PER_SYMBOL * len(self._table.symbols)

    def at(self, offset: int) -> tuple[int, int, int]:
        """The id of the function at `offset`, a block's flags, and how far the function goes."""
        address = offset if self._segments is None else address_of(self._segments, offset)
        if address is None:
            return self._rest, native.BLOCK_VAGUE, PAGE - offset % PAGE
        symbol = self._table.at(address)
        if not symbol:
            return self._rest, native.BLOCK_VAGUE, self._table.next_after(address) - address
        if symbol not in self._ids:
            number, function, whole = self._identify(symbol)
            self.functions[number] = function
            self._ids[symbol] = number, whole.address, role_of(whole.name)
        number, entry, role = self._ids[symbol]
        flags = native.BLOCK_ENTRY * (address == entry) | role
        return number, flags, symbol.address + symbol.size - address

    def part_at(self, offset: int) -> Part | None:
        self.at(offset)
        address = offset if self._segments is None else address_of(self._segments, offset)
        symbol = None if address is None else self._table.at(address)
        return self._part(symbol) if symbol else None

    def parts(self) -> list[Part]:
        """Those that have been asked about."""
        return [self._part(symbol) for symbol in self._ids]

    def _part(self, symbol: Symbol) -> Part:
        number, entry, _ = self._ids[symbol]
        start = symbol.address
        offset = start if self._segments is None else offset_of(self._segments, start) or 0
        return Part(self.functions[number], offset, symbol.size, offset + entry - start)

    def _identify(self, part: Symbol) -> tuple[int, Function, Symbol]:
        """The id of the function that a symbol is part of, the function, and its own symbol."""
        symbol = part
        if ".cold" in part.name:  # the unlikely paths of a function, laid out apart from it
            symbol = self._by_name.get(part.name.partition(".cold")[0]) or part
        start = symbol.address
        offset = start if self._segments is None else offset_of(self._segments, start) or 0
        name = demangle(symbol.name, self._table.language) or f"{self.image.name}+{start:#x}"
        number = (self._rest + 2 * (start + 1)) % (1 << 64)
        return number, Function(name, self.image, offset, symbol.size), symbol

    @cached_property
    def _by_name(self) -> dict[str, Symbol | None]:
        """None for a name that several functions have."""
        symbols: dict[str, Symbol | None] = {}
        for symbol in self._table.symbols:
            symbols[symbol.name] = None if symbol.name in symbols else symbol
        return symbols


class Region(native.Graph):
    """`size` bytes from `offset` in an image, of which `code` has as many as were saved."""

    def __init__(self, names: Names, offset: int, size: int, code: bytes, flags: int = 0) -> None:
        super().__init__(offset, size, code)
        self.salt = salt_of(names.image._identity)
        self.names = names
        self.offset = offset
        self.code = code
        self._flags = flags

    def describe(self, offset: int, /) -> native._Stretch:
        function, flags, extent = self.names.at(self.offset + offset)
        if flags & native.BLOCK_STUB and self.code.startswith(BINDER_STARTS, offset):
            flags |= native.BLOCK_BINDER
        return min(extent, LONGEST_STRETCH), function, flags | self._flags

    def disassemble(self, offset: int, limit: int, word_bits: int, /) -> tuple[bytes, int, int]:
        code = self.code[offset : offset + limit + x86.LONGEST_INSTRUCTION]
        if not code or self.code.startswith(_HOLE, offset):
            return b"", native.ENDS_MISSING, 0
        return x86.scan_block(code, limit, word_bits)

    def function_at(self, offset: int) -> Function:
        return self.names.functions[self.names.at(self.offset + offset)[0]]

    def instructions(self, offset: int, count: int, word_bits: int) -> list[bytes]:
        code = self.code[offset : offset + count * x86.LONGEST_INSTRUCTION]
        return list(x86.split(code, count, word_bits))


Cached = TypeVar("Cached", Names, Region)


class Cache:
    """Keeps what was used last, up to a size. What is dropped lives on while a flow uses it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[Hashable, tuple[Names | Region, int]] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], Cached]) -> Cached:
        known = self._entries.get(key)
        value = known[0] if known else make()
        with self._lock:
            value, counted = self._entries.pop(key, (value, 0))
            size = BYTES_PER_ENTRY + value.bytes_held  # which grows with use
            size += len(value.code) if isinstance(value, Region) else 0
            self._entries[key] = value, size
            self._size += size - counted
            while self._size > self._capacity and len(self._entries) > 1:
                self._size -= self._entries.popitem(last=False)[1][1]
        return cast(Cached, value)

    def unlock(self) -> None:
        """A forked child does not have the thread that may hold the lock."""
        self._lock = threading.Lock()


cache = Cache(CACHE_BYTES)
os.register_at_fork(after_in_child=cache.unlock)
