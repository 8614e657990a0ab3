"""Which tail calls get a frame: those that gdb infers from DWARF in a live process.

It starts from the call that the stack shows, and tries every chain of tail calls from there to the
running function. It keeps what all of those have in common at either end, and gives up at a call
whose target it does not know. The trace knows more, but then no backtrace would be gdb's own.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ptcap.debugger.images.libraries import Library
    from ptcap.elf import Symbol
    from ptcap.elf.libdw import Die

MOST_STEPS = 1000  # of one search
MOST_SCOPES = 100_000  # in one function

_CALL_SITES, _SCOPES = (0x48, 0x4109), (0x0B, 0x1D)  # tags: a block, and an inlined call
_NAME, _LOW_PC, _DECLARATION, _LINKAGE_NAME, _RETURN_PC = 0x03, 0x11, 0x3C, 0x6E, 0x7D
# Attributes, each with its older names.
_ORIGIN, _TAIL_CALL, _COMPUTED_TARGET = (0x7F, 0x31), (0x82, 0x2115), (0x83, 0x2113)
_LISTS_TAIL_CALLS = (0x7A, 0x7C, 0x2116, 0x2117)


class _Site(NamedTuple):
    """A call. Its target is a symbol's name, or the starts of a function's parts."""

    target: str | list[int]
    is_tail_call: bool


class _Function(NamedTuple):
    entry: int
    sites: dict[int, _Site]  # by the address after each


class _UnknownError(Exception):
    """gdb would give up."""


class TailCalls:
    """Among some libraries."""

    def __init__(self, libraries: list[Library]) -> None:
        self._libraries = libraries
        self._function = lru_cache(1024)(self._function_at)
        self._address = lru_cache(1024)(self._address_of)
        self._symbols = cache(_symbols_by_name)
        self.between = lru_cache(1024)(self._between)

    def _between(self, return_address: int, pc: int) -> set[int]:
        """The address after each jump that is shown, from a call to the function that has `pc`."""
        try:
            site = self._function(return_address - 1).sites.get(return_address, _Site([], False))
            steps = iter(range(MOST_STEPS))
            chains = [*self._chains(site, self._entry_of(pc), (), steps)]
        except _UnknownError:
            return set()
        ends = zip(*chains, strict=False), zip(*map(reversed, chains), strict=False)
        common = (takewhile(lambda jumps: len(set(jumps)) == 1, end) for end in ends)
        return {jumps[0] for end in common for jumps in end}

    def _chains(
        self, site: _Site, goal: int, chain: tuple[int, ...], steps: Iterator[int]
    ) -> Iterator[tuple[int, ...]]:
        targets = [self._address(site.target)] if isinstance(site.target, str) else site.target
        if not targets or next(steps, None) is None or len(chain) > 100:
            raise _UnknownError
        if goal in targets:
            yield chain
            return
        for target in targets:
            if (function := self._function(target)).entry != target:
                raise _UnknownError
            for after, jump in function.sites.items():
                if jump.is_tail_call and after not in chain:
                    yield from self._chains(jump, goal, (*chain, after), steps)

    def _entry_of(self, pc: int) -> int:
        try:
            return self._function(pc).entry
        except _UnknownError:
            library = self._library_at(pc)
            symbol = library.file.symbols.at(pc - library.bias)
            return symbol.address + library.bias if symbol else 0

    def _address_of(self, name: str) -> int:
        found = [
            (symbol.local, number, library.bias + symbol.address)
            for number, library in enumerate(self._libraries)
            for symbol in self._symbols(library).get(name, ())
        ]
        if not found:
            raise _UnknownError
        return min(found)[2]

    def _library_at(self, address: int) -> Library:
        for library in self._libraries:
            if library.overlaps(address, address + 1):
                return library
        raise _UnknownError

    def _function_at(self, address: int) -> _Function:
        file, bias = self._library_at(address)
        if not (function := file.function_die(address - bias)):
            raise _UnknownError
        is_listed, sites, scopes = any(map(function.has, _LISTS_TAIL_CALLS)), {}, [function]
        for _, scope in zip(range(MOST_SCOPES), scopes, strict=False):
            for die in scope.children():
                if die.tag in _SCOPES:
                    scopes.append(die)
                elif die.tag in _CALL_SITES and (
                    after := die.address(_RETURN_PC) or die.address(_LOW_PC)
                ):
                    is_tail_call = is_listed and any(map(die.has, _TAIL_CALL))
                    sites[after + bias] = _Site(_target_of(die, bias), is_tail_call)
        return _Function(function.ranges()[0][0] + bias, sites)


def _symbols_by_name(library: Library) -> dict[str, list[Symbol]]:
    table, named = library.file.symbols, dict[str, list["Symbol"]]()
    for symbol in table.symbols:
        for alias in table.aliases_of(symbol):
            named.setdefault(alias.name.partition("@@")[0], []).append(alias)
    return named


def _target_of(site: Die, bias: int) -> str | list[int]:
    origin = next(filter(None, map(site.reference, _ORIGIN)), None)
    if not origin or any(map(site.has, _COMPUTED_TARGET)):
        return []
    if origin.has(_DECLARATION):
        return origin.text(_LINKAGE_NAME) or origin.text(_NAME)
    return [start + bias for start, _ in origin.ranges()]
