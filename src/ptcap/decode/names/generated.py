"""The names that generated code had when it ran, from its compiler's logs.

A compiler may put one function where another was, and a perf map has no times. So where entries
overlap, the first of these that the session allows decides:

1. A jitdump has each function's code, which is compared with the version that ran.
2. The software backend notes how long the perf map was at each version.
3. If the code at an address had as many versions as it has entries, they are paired in order.

Failing those, the name is `first or second`.
"""

from __future__ import annotations

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from ptcap.decode.code_regions import Names, cache, id_of
from ptcap.decode.model import Function, Image, PythonFunction
from ptcap.elf import Symbol, SymbolTable, demangle
from ptcap.elf.jit_logs import Logged

MAX_ALTERNATIVES = 3

_PYTHON = re.compile(r"py::([^:]*):(.*)")
# V8 marks each tier of a function: interpreted, baseline, and the two optimising compilers.
_TIER = re.compile(r"^(JS|LazyCompile|Function|InterpretedFunction|Eval|Script):[~^+*]'?")
_SIZE_LINE = re.compile(rb"^(\d{1,20}) (\d{1,20})$", re.MULTILINE)

Versions = Callable[[int], list[tuple[int, bytes]]]
"""For an address, the time of each version of the code, with its first bytes from there."""


class Version(NamedTuple):
    """The `size` bytes of generated code from `address`, as they were from `time` on."""

    address: int
    size: int
    time: int
    code: bytes


class Log:
    """One perf map or jitdump."""

    def __init__(
        self,
        entries: Iterable[Logged],
        sizes: Iterable[tuple[int, int]] = (),
        only_last: bool = False,
    ) -> None:
        """`sizes` are times, each with how long the log was then.

        `only_last` says that the session has just the last version of the code, as on hardware.
        """
        self._only_last = only_last
        self._entries = sorted(entries, key=lambda entry: entry.address)
        self._starts = [entry.address for entry in self._entries]
        self._reach = list(accumulate((entry.end for entry in self._entries), max))
        self._sizes = list(sizes)

    def within(self, start: int, end: int) -> list[Logged]:
        """The entries that overlap a range, by address."""
        near = self._entries[bisect_right(self._reach, start) : bisect_left(self._starts, end)]
        return [entry for entry in near if entry.end > start]

    def ranked(self, version: Version, versions: Versions) -> Iterator[Logged]:
        """The entries that may name `version`. Of those that overlap, the likeliest is first."""
        for rivals in _overlapping(self.within(version.address, version.address + version.size)):
            if len(rivals) == 1:
                yield rivals[0]
                continue
            births = {entry: self._birth(entry, versions) for entry in rivals}
            for *_, entry in sorted((*_rank(e, births[e], version), e) for e in rivals):
                yield _with_doubts(entry, births, version, versions)

    def function_of(self, entry: Logged, image: Image) -> Function:
        if python := _PYTHON.fullmatch(entry.name):
            return PythonFunction(python[1], Image(python[2]), entry.address, entry.size)
        name = _joined(entry.name)
        first = self._first_tiers.get(name, entry)
        return Function(demangle(name), image, first.address, first.size)

    @cached_property
    def _first_tiers(self) -> dict[str, Logged]:
        newest_first = sorted(self._entries, reverse=True)
        return {_joined(entry.name): entry for entry in newest_first if _TIER.match(entry.name)}

    def _birth(self, entry: Logged, versions: Versions) -> float | None:
        """From when an entry holds. None if that is not known."""
        noted = bisect_left(self._sizes, entry.position, key=lambda note: note[1])
        if noted < len(self._sizes):
            return self._sizes[noted][0]
        rivals = sorted(self.within(entry.address, entry.address + 1))
        changes: list[tuple[int, bytes]] = []
        for time, code in versions(entry.address):
            size = rivals[min(len(changes), len(rivals)) - 1].end - entry.address
            if code[:size].strip(b"\0\xcc") and not (
                changes and changes[-1][1].startswith(code[:size])
            ):
                changes.append((time, code))
        if len(changes) == len(rivals):
            return changes[rivals.index(entry)][0]
        if self._sizes:
            return math.inf
        return 0 if self._only_last and len(changes) <= 1 else None


def sizes_in(notes: bytes, perf_map: bytes) -> list[tuple[int, int]]:
    """A perf map's lengths. There are none to trust if it was written through a buffer."""
    sizes = sorted((int(time), int(size)) for time, size in _SIZE_LINE.findall(notes))
    lengths = [size for _, size in sizes]
    is_live = any(lengths) and lengths == sorted(lengths)
    whole = sum(perf_map[size - 1 : size] == b"\n" for size in lengths if size)
    return sizes if is_live and 2 * whole > len(lengths) - lengths.count(0) else []


def names_of(image: Image, logs: Iterable[tuple[Log, Version, Versions]]) -> Names:
    """The functions in one version of code. Each log fills what those before it left unnamed."""
    functions: dict[Symbol, Function] = {}
    starts: list[int] = []
    ends: list[int] = []
    for log, version, versions in logs:
        for entry in log.ranked(version, versions):
            index = bisect_right(ends, entry.address)
            if index == len(starts) or starts[index] >= entry.end:
                starts.insert(index, entry.address)
                ends.insert(index, entry.end)
                symbol = Symbol(entry.name, entry.address, entry.size)
                functions[symbol] = log.function_of(entry, image)
    key = image, image.filename, tuple(functions.items())
    return cache.get(key, lambda: _GeneratedNames(image, functions))


class _GeneratedNames(Names):
    def __init__(self, image: Image, functions: dict[Symbol, Function]) -> None:
        super().__init__(image, SymbolTable(functions))
        self._named = functions

    def _identify(self, part: Symbol) -> tuple[int, Function, Symbol]:
        function = self._named[part]
        return id_of(*map(str, function)), function, part


def _joined(name: str) -> str:
    return _TIER.sub(r"\1:", name)


def _overlapping(entries: list[Logged]) -> Iterator[list[Logged]]:
    """Groups, of which no two overlap."""
    group: list[Logged] = []
    reach = 0
    for entry in entries:
        if group and entry.address >= reach:
            yield group
            group = []
        group.append(entry)
        reach = max(reach, entry.end)
    if group:
        yield group


def _rank(entry: Logged, birth: float | None, version: Version) -> tuple[float, bool, int]:
    """Of the entries that had been written, the last. Then the first of the others."""
    is_future = (birth or 0) > version.time
    return _misfit(entry, version), is_future, entry.position if is_future else -entry.position


def _misfit(entry: Logged, version: Version) -> float:
    """The share of the logged code that differs from the version's."""
    start = max(entry.address, version.address)
    logged = entry.code[start - entry.address :]
    pairs = list(zip(logged, version.code[start - version.address :][: len(logged)], strict=False))
    return sum(first != second for first, second in pairs) / (len(pairs) or 1)


def _with_doubts(
    entry: Logged, births: dict[Logged, float | None], version: Version, versions: Versions
) -> Logged:
    """`entry`, under the names of all that it cannot be told from."""
    last_change = max((time for time, _ in versions(entry.address)), default=0)

    def is_possible(rival: Logged) -> bool:
        birth, is_twin = births[rival], (rival.address, rival.size) == (entry.address, entry.size)
        if entry.code:
            is_twin = is_twin and rival.code == entry.code
        elif birth is None or births[entry] is None:
            return rival.address < entry.end and entry.address < rival.end
        # The same bytes, written again under a new name, make no new version.
        return is_twin and version.time == last_change and (birth is None or birth > last_change)

    possible = sorted(rival for rival in births if rival == entry or is_possible(rival))
    names = list(dict.fromkeys(_joined(rival.name) for rival in possible))
    if len(names) == 1:
        return entry
    more = ["another"] * (len(names) > MAX_ALTERNATIVES)
    return entry._replace(name=" or ".join(names[:MAX_ALTERNATIVES] + more))
