"""One list of an image's functions, merged from every source that names or bounds them."""

from __future__ import annotations

import os
import re
from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property

from ptcap.elf.debug_files import DebugSearch, has_symbols
from ptcap.elf.demangling import (
    PART,
    demangle,
    language_of,
    without_clone_marks,
    without_parameters,
)
from ptcap.elf.file import Elf, Symbol
from ptcap.elf.go_functions import go_functions
from ptcap.elf.jit_logs import read_perf_map
from ptcap.elf.unnamed_functions import plt_stubs, unindexed_ranges, unwound_ranges

_KALLSYMS_LINE = re.compile(r"^([0-9a-f]+) ([tTwW]) (\S+)", re.MULTILINE)


class SymbolTable:
    """Functions that do not overlap, in `symbols` by address. Some have the empty name."""

    def __init__(self, symbols: Iterable[Symbol], end: int = 1 << 64, language: str = "") -> None:
        """`end` bounds the last symbol, if it has no size. `language` is for `demangle`."""
        self.language = language
        self._aliases = list(dict.fromkeys(symbols))
        chosen: dict[int, Symbol] = {}
        for symbol in self._aliases:
            rival = chosen.setdefault(symbol.address, symbol)
            if rival is not symbol and _preference(symbol) < _preference(rival):
                chosen[symbol.address] = symbol
        self.symbols: list[Symbol] = []
        covered = 0
        for address in sorted(chosen):
            symbol = chosen[address]
            # A label inside a function is no function, and nor is a nameless part of one.
            if address >= covered or (symbol.size and symbol.name):
                self.symbols.append(symbol)
                covered = address + symbol.size
        self._starts = [symbol.address for symbol in self.symbols]
        for index, limit in enumerate([*self._starts[1:], end][: len(self._starts)]):
            symbol = self.symbols[index]
            if not 0 < symbol.size <= limit - symbol.address:
                self.symbols[index] = symbol._replace(size=max(limit - symbol.address, 1))

    @classmethod
    def of_elf(
        cls, elf: Elf, filename: str | None = None, *, search: DebugSearch | None = None
    ) -> SymbolTable:
        """The functions of an image. `filename`, where it was run from, helps find debug files."""
        search = search or DebugSearch(filename)
        symbols, language = elf.functions(), language_of(elf.symbol_names())
        ranges = [*unwound_ranges(elf)]
        if debug := search.symbol_file(elf):
            symbols += debug.functions()
            language = language or language_of(debug.symbol_names())
        elif not has_symbols(elf):
            symbols += go_functions(elf)
            ranges += unindexed_ranges(elf)
        indirect = sorted((s for s in symbols if s.indirect), key=_preference, reverse=True)
        ifuncs = {symbol.address: symbol.name for symbol in indirect}
        stubs = list(plt_stubs(elf, ifuncs))
        known = {symbol.address for symbol in symbols + stubs}
        unnamed = [Symbol("", *span) for span in ranges if span[0] not in known]
        code = elf.segments[0] if elf.segments else None
        end = code.vaddr + code.memsz if code else 1 << 64
        return cls(symbols + stubs + unnamed, end, language)

    @classmethod
    def of_perf_map(cls, text: str) -> SymbolTable:
        """The functions in a JIT compiler's perf-PID.map. The last name for an address wins."""
        entries = read_perf_map(os.fsencode(text))
        return cls({e.address: Symbol(e.name, e.address, e.size) for e in entries}.values())

    @classmethod
    def of_kallsyms(cls, text: str) -> SymbolTable:
        """The functions in a copy of /proc/kallsyms, which hides its addresses as zeros."""
        rows = _KALLSYMS_LINE.findall(text)
        symbols = (Symbol(name, int(start, 16), 0, kind == "t") for start, kind, name in rows)
        return cls(symbol for symbol in symbols if symbol.address)

    def next_after(self, address: int) -> int:
        """Where the first function after `address` starts, or 2**64."""
        index = bisect_right(self._starts, address)
        return self._starts[index] if index < len(self._starts) else 1 << 64

    def at(self, address: int) -> Symbol | None:
        """The function that holds a link-time address."""
        index = bisect_right(self._starts, address) - 1
        if index >= 0 and address - self._starts[index] < self.symbols[index].size:
            return self.symbols[index]
        return None

    def find(self, name: str) -> list[Symbol]:
        """The functions called `name`: mangled or not, with or without parameters."""
        found = [symbol for symbol in self._aliases if symbol.name == name]
        by_address = {symbol.address: symbol for symbol in found or self._spellings.get(name, [])}
        return [
            symbol._replace(size=symbol.size or (home.address + home.size - address if home else 0))
            for address, symbol in by_address.items()
            for home in [self.at(address)]
        ]

    def copies_of(self, name: str) -> list[Symbol]:
        """The whole copies that the compiler made of the functions called `name`."""
        return [
            symbol
            for symbol in self.symbols
            if "." in symbol.name and not PART.search(symbol.name)
            if (whole := without_clone_marks(symbol.name)) != symbol.name
            and name in (whole, *self._spellings_of(whole))
        ]

    def aliases_of(self, symbol: Symbol) -> list[Symbol]:
        """Every symbol that starts where it does."""
        return self._by_address.get(symbol.address, [])

    @cached_property
    def _by_address(self) -> dict[int, list[Symbol]]:
        aliases: dict[int, list[Symbol]] = {}
        for symbol in self._aliases:
            aliases.setdefault(symbol.address, []).append(symbol)
        return aliases

    def names(self) -> list[str]:
        """Every source-level name that `find` knows, to suggest close matches from."""
        return list(self._spellings)

    @cached_property
    def _spellings(self) -> dict[str, list[Symbol]]:
        spellings: dict[str, list[Symbol]] = {}
        for symbol in self._aliases:
            if symbol.name.endswith("@plt"):
                continue
            for spelling in self._spellings_of(symbol.name):
                spellings.setdefault(spelling, []).append(symbol)
        return spellings

    def _spellings_of(self, name: str) -> set[str]:
        plain = demangle(name.partition("@")[0], self.language)
        whole = plain.endswith(")") and "(." in plain  # a part that the compiler split off
        short = plain if whole else without_parameters(plain)
        return {plain, short, short.removesuffix("[abi:cxx11]")} - {""}


def _preference(symbol: Symbol) -> tuple[bool, bool, int, int, str]:
    """Among aliases, the name that a programmer would call comes first."""
    name = symbol.name
    underscores = len(name) - len(name.lstrip("_")) + 9 * name.startswith("__GI_")  # glibc's own
    return not symbol.size, symbol.local, underscores, len(name), name
