"""What a call spent on each path below it, and the path that explains an excess."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import add

from ptcap.answers.calls.census import FACTS, PATH, SHARE, Counted, ThreadCensus
from ptcap.answers.python_calls import EVALUATOR
from ptcap.decode import _native as native
from ptcap.decode.model import Function

# By path: its calls, and its own instructions, waiting and time. Path 0 is the function itself.
Tree = dict[int, list[int]]

SYSTEM_CALL, INTERRUPTION = "[system call]", "[interrupted]"
_NOTHING = [0, 0, 0, 0]


class Paths:
    """Numbers the paths of all threads alike, parents first. A stay in the kernel has a name.

    Below a Python function, the interpreter counts as the function that it runs.
    """

    def __init__(self, counted: Counted, hides_interpreter: bool = False) -> None:
        self.parents = [0]
        self.subjects: list[Function | str] = [min(counted.wanted)]
        self._functions, self._wanted = counted.functions, set(counted.wanted)
        self._children: dict[tuple[int, object], int] = {}
        self._by_thread: dict[int, dict[int, tuple[int, bool]]] = {}
        is_python = hides_interpreter or any(f.kind == "python" for f in counted.wanted)
        self._hidden = {f.image for f in counted.functions if is_python and f.name == EVALUATOR}

    def tree_of_call(self, thread: ThreadCensus, call: bytes) -> Tree:
        return self._tree(thread, SHARE.iter_unpack(call[FACTS.size :]), {})

    def tree_of_all(self, threads: list[ThreadCensus]) -> Tree:
        """From a flat census."""
        tree: Tree = {}
        for thread in threads:
            rows = enumerate(PATH.iter_unpack(thread.paths))
            self._tree(thread, ((path, *row[2:]) for path, row in rows), tree)
        return tree

    def folded(self, other: Paths, tree: Tree) -> Tree:
        """A flat census's tree, as one that is not flat would have it."""
        homes, folded = [0], {0: _NOTHING}
        for parent, subject in zip(other.parents[1:], other.subjects[1:], strict=True):
            home = homes[parent]
            is_again = subject == self.subjects[home]
            homes.append(
                0 if subject in self._wanted else home if is_again else self._child(home, subject)
            )
        for path, row in tree.items():
            folded[homes[path]] = _added(folded.get(homes[path], _NOTHING), row)
        return folded

    def inclusive(self, own: dict[int, int]) -> dict[int, int]:
        sums = dict(own)
        for path in own:
            while (path := self.parents[path]) not in sums:
                sums[path] = 0
        for path in sorted(sums, reverse=True)[:-1]:
            sums[self.parents[path]] += sums[path]
        return sums

    def cause(self, tree: Tree, typical: Tree, measure: int) -> list[Function]:
        """The longest path that holds most of the excess, or else the callee with the most."""
        column = measure + 1
        paths = tree.keys() | typical.keys()
        own = {p: tree.get(p, _NOTHING)[column] - typical.get(p, _NOTHING)[column] for p in paths}
        excess = self.inclusive(own)
        if excess.get(0, 0) <= 0:
            return []
        largest: dict[int, int] = {}
        for path in sorted(excess.keys() - {0}, key=lambda path: (excess[path], -path)):
            largest[self.parents[path]] = path
        cause: list[Function] = []
        path = 0
        while (child := largest.get(path)) and isinstance(
            subject := self.subjects[child], Function
        ):
            if 2 * excess[child] <= excess[0] and (path or excess[child] <= own.get(0, 0)):
                break
            cause.append(subject)
            path = child
        return cause

    def _tree(self, thread: ThreadCensus, shares: Iterable[Sequence[int]], tree: Tree) -> Tree:
        known = self._by_thread.setdefault(thread.tid, {0: (0, True)})
        for own_path, calls, *cost in shares:
            path, is_shown = known.get(own_path) or self._number(thread, own_path, known)
            tree[path] = _added(tree.get(path, _NOTHING), [calls * is_shown, *cost])
        return tree

    def _number(
        self, thread: ThreadCensus, own_path: int, known: dict[int, tuple[int, bool]]
    ) -> tuple[int, bool]:
        unknown = []
        while own_path not in known:
            parent, function, *_ = PATH.unpack_from(thread.paths, own_path * PATH.size)
            unknown.append((own_path, function))
            own_path = parent
        path = known[own_path][0]
        for own_path, function in reversed(unknown):
            stay = SYSTEM_CALL if function == native.SPAN_SYSTEM_CALL else INTERRUPTION
            subject = self._functions[function] if function >= 0 else stay
            is_shown = isinstance(subject, str) or subject.image not in self._hidden
            path = self._child(path, subject) if is_shown else path
            known[own_path] = path, is_shown
        return known[own_path]

    def _child(self, parent: int, subject: Function | str) -> int:
        is_python = isinstance(subject, Function) and subject.kind == "python"
        key = parent, subject[:2] if is_python else subject  # each process has a stub of its own
        if key not in self._children:
            self._children[key] = len(self.parents)
            self.parents.append(parent)
            self.subjects.append(subject)
        return self._children[key]


def _added(one: list[int], other: list[int]) -> list[int]:
    return [*map(add, one, other)]


def typical_of(trees: list[Tree]) -> Tree:
    """The median on each path."""
    return {
        path: [
            sorted(column)[(len(trees) - 1) // 2]
            for column in zip(*(tree.get(path, _NOTHING) for tree in trees), strict=True)
        ]
        for path in set().union(*trees)
    }
