"""Values by ranges of addresses."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from operator import itemgetter
from typing import Generic, TypeVar

NO_END = 1 << 64

Value = TypeVar("Value")


class Intervals(Generic[Value]):
    """Where ranges overlap, the one that starts first wins, or else the first given."""

    def __init__(self, ranges: Iterable[tuple[int, int, Value]]) -> None:
        self._ends: list[int] = []
        self._values: list[Value | None] = []
        covered = 0
        for start, end, value in sorted(ranges, key=itemgetter(0)):
            if end <= covered or end <= start:
                continue
            if start > covered:
                self._ends.append(start)
                self._values.append(None)
            self._ends.append(end)
            self._values.append(value)
            covered = end
        self._ends.append(NO_END)
        self._values.append(None)

    def at(self, address: int) -> tuple[Value | None, int]:
        """The value at an address, and the address up to which that stays the answer."""
        index = bisect_right(self._ends, address, 0, len(self._ends) - 1)
        return self._values[index], self._ends[index]
