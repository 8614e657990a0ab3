"""Call trees as packed columns, which the page's script merges and sums for itself."""

from __future__ import annotations

import base64
import zlib
from array import array
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import count
from operator import add, mul, sub
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ptcap.answers.page.catalogue import Catalogue
    from ptcap.answers.profile import Tree
    from ptcap.decode.model import Function

MOST_NODES = 2_000_000
LEFT_OUT = "[smaller calls]"


class Forest:
    """Trees one after another, parents first, each from a root of its own.

    A node has its own `counts` and `measures`, without its children's.
    """

    def __init__(
        self, catalogue: Catalogue, counts: Sequence[str], measures: Sequence[str]
    ) -> None:
        self._catalogue = catalogue
        self._measures = measures
        self._columns = {name: array("Q") for name in ("up", "function", *counts, *measures)}

    def __len__(self) -> int:
        return len(self._columns["up"])

    def add(self, parents: Iterable[int], **columns: Iterable[int]) -> None:
        """One tree, whose first node is its root. A column that it lacks is all 0."""
        columns["up"] = map(sub, count(), parents)
        for name, column in self._columns.items():  # `up` is the first
            column.extend(columns.get(name) or [0] * (len(self) - len(column)))

    def add_tally(
        self,
        tree: Tree,
        names: Sequence[str] = ("calls", "instructions", "time"),
        number: Callable[[Function], int] | None = None,
        uncalled: Container[Function] = (),
    ) -> None:
        """`names` are the columns for its calls, its instructions, and if wanted its ticks."""
        words = memoryview(tree.nodes).cast("Q")
        parents, ids, *figures = (words[column::5] for column in range(5))
        number = number or self._catalogue.number
        numbers = {f: number(tree.names[f]) if f else 0 for f in dict.fromkeys(ids)}
        columns: dict[str, Iterable[int]] = dict(zip(names, figures, strict=False))
        if uncalled:
            counted = {f for f in numbers if f and tree.names[f] not in uncalled}
            columns[names[0]] = map(mul, figures[0], map(counted.__contains__, ids))
        self.add(parents, function=map(numbers.__getitem__, ids), **columns)

    def to_json(self) -> dict[str, object]:
        """Beyond MOST_NODES, the smallest subtrees become one node under each of their parents."""
        is_cut = len(self) > MOST_NODES
        columns = self._largest() if is_cut else self._columns
        return {
            "size": len(columns["up"]),
            "columns": {name: [*_planes(column)] for name, column in columns.items()},
            "leftOut": self._catalogue.number(LEFT_OUT) if is_cut else None,
        }

    def _shares(self) -> array[float]:
        """Each node's inclusive share of all the measures."""
        shares = array("d", bytes(8 * len(self)))
        for name in self._measures:
            if whole := sum(column := self._columns[name]):
                shares = array("d", map(add, shares, map((1 / whole).__mul__, column)))
        for node, up in zip(count(len(self) - 1, -1), reversed(self._columns["up"])):
            if up:
                shares[node - up] += shares[node]
        return shares

    def _largest(self) -> dict[str, array[int]]:
        shares, left_out = self._shares(), self._catalogue.number(LEFT_OUT)
        least = sorted(shares)[-MOST_NODES // 2]
        kept = {name: array("Q") for name in self._columns}
        ups, functions = kept["up"], kept["function"]
        sources, homes = array("q"), array("q")  # of each new node, or -1; of each old one
        stand_ins: dict[int, int] = {}
        for node, up, function in zip(count(), self._columns["up"], self._columns["function"]):
            home, parent = len(ups), homes[node - up] if up else len(ups)
            is_kept = not up or shares[node] > least
            if not is_kept:
                home = parent if sources[parent] < 0 else stand_ins.setdefault(parent, home)
            if home == len(ups):
                ups.append(home - parent)
                functions.append(function if is_kept else left_out)
                sources.append(node if is_kept else -1)
            homes.append(home)
        for name in [*kept][2:]:
            sums = kept[name] = array("Q", bytes(8 * len(ups)))
            for home, figure in zip(homes, self._columns[name], strict=True):
                sums[home] += figure
        return kept


def _planes(column: array[int]) -> Iterable[str]:
    """The lowest byte of every number, then the next, and so on: they compress best that way."""
    data = column.tobytes()
    return (pack(data[n::8]) for n in range((max(column, default=0).bit_length() + 7) // 8))


def pack(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()
