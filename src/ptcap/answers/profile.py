"""How often each function ran, from where, and for how long."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from ptcap.decode import _native as native
from ptcap.decode.following import Follower, Scene, Slice
from ptcap.decode.model import Function, Gaps, has_hardware_time
from ptcap.decode.schedule import Progress, all_pieces, eagerly, no_such_thread
from ptcap.decode.stack import ASSUMED, CALLED, Stack

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from ptcap.reader import Clock, Session

_NODE = struct.Struct("<5Q")  # Node, of tree.h
_INHERITED = (1 << 64) - 1


class FunctionProfile(NamedTuple):
    """`instructions` and `time` are the function's own; inclusive figures add its callees'.

    Times are nanoseconds, waits in the kernel included, or None unless hardware measured them.
    """

    function: Function
    calls: int
    instructions: int
    inclusive_instructions: int
    time: int | None
    inclusive_time: int | None


class ThreadProfile(NamedTuple):
    pid: int
    tid: int
    name: str | None
    instructions: int


@dataclass(slots=True, eq=False)
class CallNode:
    """A function as called along one path. `children` start with the most instructions."""

    function: Function
    calls: int
    instructions: int
    inclusive_instructions: int
    time: int | None
    inclusive_time: int | None
    children: list[CallNode] = field(default_factory=list, repr=False)


class Profile:
    """`functions` start with the most instructions of their own. Recursion counts once."""

    def __init__(
        self,
        nodes: bytes,
        names: dict[int, Function],
        threads: list[ThreadProfile],
        gaps: Gaps,
        clock: Clock | None,
    ) -> None:
        self.threads = threads
        self.instructions = sum(thread.instructions for thread in threads)
        self.gaps = gaps
        self.has_time = clock is not None
        self._nodes, self._names, self._clock = nodes, names, clock

    def __repr__(self) -> str:
        return f"<Profile of {self.instructions} instructions>"

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key != "roots"}  # too deep

    @cached_property
    def functions(self) -> list[FunctionProfile]:
        parents, ids, calls, own, inclusive, ticks, inclusive_ticks = self._columns
        first_child, next_sibling = [0] * len(parents), [0] * len(parents)
        for node in range(1, len(parents)):
            next_sibling[node], first_child[parents[node]] = first_child[parents[node]], node
        sums = {function: [0] * 5 for function in set(ids[1:])}
        open_functions: set[int] = set()
        pending = [first_child[0]]  # nodes to visit, and negated, those whose function closes
        while pending:
            node = pending.pop()
            if node <= 0:
                open_functions.discard(ids[-node])
                continue
            pending.append(next_sibling[node])
            total = sums[ids[node]]
            total[0] += calls[node]
            total[1] += own[node]
            total[3] += ticks[node]
            if ids[node] not in open_functions:
                total[2] += inclusive[node]
                total[4] += inclusive_ticks[node]
                open_functions.add(ids[node])
                pending.append(-node)
            pending.append(first_child[node])
        entries = [
            FunctionProfile(self._names[f], t[0], t[1], t[2], self._time(t[3]), self._time(t[4]))
            for f, t in sums.items()
        ]
        return sorted(entries, key=lambda entry: (-entry.instructions, entry.function))

    @cached_property
    def roots(self) -> list[CallNode]:
        """The call tree of all threads together: its outermost functions."""
        roots: list[CallNode] = []
        families = [roots]
        rows = zip(*(column[1:] for column in self._columns), strict=True)
        for parent, function, calls, own, inclusive, ticks, inclusive_ticks in rows:
            times = self._time(ticks), self._time(inclusive_ticks)
            node = CallNode(self._names[function], calls, own, inclusive, *times)
            families[parent].append(node)
            families.append(node.children)
        for family in families:
            if len(family) > 1:
                family.sort(key=lambda node: (-node.inclusive_instructions, node.function))
        return roots

    def walk(self, least: float = 0) -> Iterator[tuple[int, CallNode]]:
        """Each node of the tree with its depth, parents first, down to `least` instructions."""
        pending = [(0, root) for root in reversed(self.roots)]
        while pending:
            depth, node = pending.pop()
            if node.inclusive_instructions >= least:
                yield depth, node
                pending += [(depth + 1, child) for child in reversed(node.children)]

    @cached_property
    def _columns(self) -> tuple[list[int], ...]:
        words = memoryview(self._nodes).cast("Q")
        parents, ids, calls, own, ticks = (words[column::5].tolist() for column in range(5))
        inclusive, inclusive_ticks = own.copy(), ticks.copy()
        for node in range(len(parents) - 1, 0, -1):
            inclusive[parents[node]] += inclusive[node]
            inclusive_ticks[parents[node]] += inclusive_ticks[node]
        return parents, ids, calls, own, inclusive, ticks, inclusive_ticks

    def _time(self, ticks: int) -> int | None:
        return ticks * self._clock.mult >> self._clock.shift if self._clock else None


class ThreadTree(Stack):
    """One thread's part of the call tree, which joins `total` whenever the stack is cleared."""

    def __init__(self, total: native.Tree) -> None:
        super().__init__()
        self.instructions = 0
        self.was_interrupted = False
        self.word_bits = 64
        self.tsc = 0
        self._total = total
        self._tree = native.Tree()
        self._inner: list[tuple[native.Tree, int]] = []  # each with the caller found for it
        self._nodes = [0]
        self._unseated = 0, ASSUMED

    def entered(self, function: int, called: bool) -> None:
        self._nodes.append(self._tree.child(self._nodes[-1], function, called))

    def left(self, function: int) -> None:
        self._nodes.pop()

    def found_caller(self, function: int) -> None:
        self._inner.append((self._tree, function))
        self._tree = native.Tree()

    def clear(self) -> None:
        super().clear()
        place = 0
        for tree, caller in reversed([*self._inner, (self._tree, 0)]):
            place = self._total.child(place, caller, 0) if caller else 0
            nodes = tree.nodes()
            self._total.graft(place, nodes, 0, len(nodes) // _NODE.size)
        self._tree, self._inner = native.Tree(), []

    def add(self, scene: Scene, part: Slice, gaps: Gaps) -> None:
        self.begin(part)
        if gap := scene.opening_gap(part, self.instructions):
            gaps.add(gap)
        for record in part.records():
            kind, flags, address, subject, other, _, tsc = record
            if kind == native.RECORD_GRAFT:
                self._tree.graft(self._nodes[-1], part.bulk, subject, other)
            elif kind == native.RECORD_FRAME:
                frame = self._unseated if other == _INHERITED else (other, CALLED)
                self.push(subject, *frame, False)
            elif kind == native.RECORD_UNSEAT:
                self._unseated = self.pop()
            else:
                if kind == native.RECORD_GAP:
                    gaps.add(scene.gap(part, record, self.instructions))
                elif kind == native.RECORD_RESUME and 0 < self.tsc < tsc and not self.is_lost:
                    self._tree.wait_at(self._nodes[-1], tsc - self.tsc)
                self.was_interrupted = kind == native.RECORD_SUSPEND and bool(flags)
                if self.was_interrupted:
                    self.word_bits = flags
                self.transfer(kind, flags, address, subject, other)
            self.tsc = max(self.tsc, tsc)
        self.instructions += part.instructions


def profile(
    session: Session,
    *,
    tid: int | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> Profile:
    """Decode the whole session, or one thread of it, into counts by function and by call path.

    Pieces of the trace run on `executor`, if there is one, with the same result. `progress` is
    called with the bytes done and their total.
    """
    scene, total, gaps = Scene(session), native.Tree(), Gaps()
    names: dict[int, Function] = {}
    trees: dict[int, ThreadTree] = {}
    pids: dict[int, int] = {}
    wanted = all_pieces(session, tid=tid)
    mode = native.MODE_PROFILE
    for part in eagerly(scene, mode, wanted, Follower.functions, names.update, executor, progress):
        if tid in (None, part.tid):
            if part.tid not in trees:
                trees[part.tid] = ThreadTree(total)
            trees[part.tid].add(scene, part, gaps)
            pids[part.tid] = part.pid
    if tid is not None and not trees:
        raise no_such_thread(tid)
    for tree in trees.values():
        tree.clear()
    called = {thread.tid: thread.name for thread in session.threads}
    threads = [
        ThreadProfile(pids[thread], thread, called.get(thread), tree.instructions)
        for thread, tree in sorted(trees.items())
        if tree.instructions
    ]
    clock = session.clock if has_hardware_time(session) else None
    return Profile(total.nodes(), names, threads, gaps, clock)
