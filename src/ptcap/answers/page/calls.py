"""The page of a function's calls: a histogram, the slowest calls, and the tree of each."""

from __future__ import annotations

import math
from bisect import bisect_left
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from ptcap.answers.calls import census
from ptcap.answers.calls.census import FACTS
from ptcap.answers.calls.model import FIGURES, MEASURES
from ptcap.answers.calls.trees import Paths
from ptcap.answers.page.catalogue import Catalogue
from ptcap.answers.page.forest import Forest

if TYPE_CHECKING:
    from collections.abc import Callable

    from ptcap.answers.calls.model import Call, CallDetail, Distribution, FunctionCalls
    from ptcap.answers.calls.trees import Tree
    from ptcap.decode.schedule import Progress
    from ptcap.reader import Session

MOST_LISTED = 1000
BINS = 60
WIDEST_LINEAR = 20  # the ratio of the most to the least, beyond which the axis is logarithmic


class CallsPage:
    """The first tree is that of all calls, and each other that of one that is listed."""

    def __init__(self, session: Session, name: str, tid: int | None, inline: bool) -> None:
        self._session, self._name, self._tid, self._inline = session, name, tid, inline
        self._catalogue = Catalogue()
        self._forest = Forest(self._catalogue, ["calls"], MEASURES)

    def data(
        self,
        found: FunctionCalls,
        detail: CallDetail | None,
        sort: str | None,
        values_text: Callable[[Call], str],
        progress: Progress | None,
    ) -> dict[str, object]:
        counted = self._count(0, True, progress)
        paths = Paths(counted)
        self._add_paths(paths, paths.tree_of_all(counted.threads))
        if detail:
            listed, trees = [detail.call], [1]
            self._add_detail(detail)
        else:
            listed = [*found.calls[:MOST_LISTED], *found.cut_short_calls[:MOST_LISTED]]
            trees = self._add_listed(listed, max(len(found.calls), len(found.cut_short_calls)))
        spreads = {measure: getattr(found, measure) for measure in MEASURES}
        first = listed[0] if listed else None
        measures = [m for m in MEASURES if m == "instructions" or _is_known(spreads[m], first, m)]
        has_values = any(call.arguments is not None for call in listed)
        calls = [
            self._call(call, tree) | {"values": values_text(call) if has_values else ""}
            for call, tree in zip(listed, trees, strict=True)
        ]
        return {
            "kind": "calls",
            "measures": measures,
            "start": {"parts": "1" if detail else "0"} | ({"measure": sort} if sort else {}),
            "forests": {"native": self._forest.to_json()},
            "histograms": {m: _histogram(spread) for m, spread in spreads.items() if spread},
            "calls": calls,
            "areCallsFolded": not detail and _recurses(paths),
            "unlisted": 0 if detail else len(found.calls + found.cut_short_calls) - len(calls),
        } | self._catalogue.to_json()

    def _count(self, keep: int, is_flat: bool, progress: Progress | None) -> census.Counted:
        return census.count_named(
            self._session,
            self._name,
            inline=self._inline,
            keep=keep,
            is_flat=is_flat,
            tid=self._tid,
            progress=progress,
        )

    def _add_listed(self, listed: list[Call], keep: int) -> list[int]:
        counted = self._count(keep, False, None)
        keys = [(c.tid, -1 if c.index is None else c.index, c.start, c.end) for c in listed]
        paths, wanted = Paths(counted), set(keys)
        trees: dict[tuple[int, ...], int] = {}
        for thread in counted.threads:
            for packed in (packed for ranking in thread.rankings for packed in ranking):
                index, _, _, start, end, *_ = FACTS.unpack_from(packed)
                key = thread.tid, max(index, -1), start, end
                if key in wanted and key not in trees:
                    trees[key] = len(trees) + 1
                    self._add_paths(paths, paths.tree_of_call(thread, packed))
        return [trees[key] for key in keys]

    def _add_paths(self, paths: Paths, tree: Tree) -> None:
        order = sorted(paths.inclusive(dict.fromkeys([0, *tree], 0)))
        nodes = {path: node for node, path in enumerate(order, 1)}
        rows = [[0] * 4, *(tree.get(path, [0] * 4) for path in order)]
        self._forest.add(
            [0, *(nodes[paths.parents[path]] if path else 0 for path in order)],
            function=[0, *(self._catalogue.number(paths.subjects[path]) for path in order)],
            **dict(zip(("calls", *MEASURES), zip(*rows, strict=True), strict=True)),
        )

    def _add_detail(self, detail: CallDetail) -> None:
        parents, functions, calls, above = [0], [0], [0], [0]
        own: dict[str, list[int]] = {measure: [0] for measure in MEASURES}
        for branch in detail.tree:
            above[branch.depth + 1 :] = [len(parents)]
            parents.append(above[branch.depth])
            functions.append(self._catalogue.number(branch.function or branch.name))
            calls.append(branch.calls)
            for measure, column in own.items():
                column.append(getattr(branch, measure) or 0)
                column[parents[-1]] -= column[-1] if branch.depth else 0
        self._forest.add(parents, function=functions, calls=calls, **own)

    def _call(self, call: Call, tree: int) -> dict[str, object]:
        return {measure: getattr(call, measure) for measure in MEASURES} | {
            "number": call.number,
            "thread": call.tid,
            "tree": tree,
            "cause": [*map(self._catalogue.number, call.cause)],
            "causeOf": call.cause_of,
            "isCutShort": call.is_cut_short,
        }


def _recurses(paths: Paths) -> bool:
    subjects = paths.subjects
    below = zip(paths.parents[1:], subjects[1:], strict=True)
    return any(subject in (subjects[0], subjects[parent]) for parent, subject in below)


def _is_known(spread: Distribution | None, call: Call | None, measure: str) -> bool:
    return bool(spread or (call and getattr(call, measure) is not None))


def _histogram(spread: Distribution) -> dict[str, object]:
    """Each bin has the values from its edge up to the next. An axis of ratios has 0 apart."""
    values, ranks = [*spread.counts], [0, *accumulate(spread.counts.values())]
    low, high = next((value for value in values if value), 0), spread.max + 1
    is_logarithmic = high > WIDEST_LINEAR * low > 0
    if is_logarithmic:
        steps = (math.ceil(low * (high / low) ** (n / BINS)) for n in range(BINS))
        edges = sorted({spread.min, *steps, high})
    else:
        width = -(-(high - spread.min) // BINS)
        edges = [*range(spread.min, high + width, width)]
    bins = []
    for edge, following in pairwise(edges):
        start, end = bisect_left(values, edge), bisect_left(values, following)
        extremes = [values[start], values[end - 1]] if start < end else []
        bins.append([edge, ranks[end] - ranks[start], *extremes])
    figures = {name: getattr(spread, name) for name in FIGURES}
    return {"bins": bins, "isLogarithmic": is_logarithmic, "figures": figures}
