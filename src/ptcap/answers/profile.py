"""How often each function ran, from where, and for how long."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from operator import add
from typing import TYPE_CHECKING, NamedTuple

from ptcap.decode import _native as native
from ptcap.decode.following import Follower, SessionContext
from ptcap.decode.model import Function, Gaps, has_hardware_time
from ptcap.decode.schedule import Progress, all_pieces, eagerly, no_such_thread
from ptcap.decode.stacks.thread_stack import ThreadStack
from ptcap.errors import UsageError

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from ptcap.reader import Clock, Session

_TOTAL = struct.Struct("<6Q8x")  # Total, of stacks/tally.h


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
        totals: bytes = b"",
        guesses: int = 0,
        system_calls: int | None = None,
    ) -> None:
        """`nodes` and `totals` are a tally's. One of them may be empty."""
        self.guesses = guesses
        """How often the trace left open which frame a branch led to. Own counts stay exact."""
        self.system_calls = system_calls
        """How many were made. None for one thread, and where a filter or the kernel was traced."""
        self._totals = totals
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
        rows = _TOTAL.iter_unpack(self._totals or _totals_of(self._nodes))
        entries = [
            FunctionProfile(self._names[f], calls, own, inclusive, *map(self._time, (ticks, total)))
            for f, calls, own, ticks, inclusive, total in rows
            if f
        ]
        return sorted(entries, key=lambda entry: (-entry.instructions, entry.function))

    @cached_property
    def roots(self) -> list[CallNode]:
        """The call tree of all threads together: its outermost functions."""
        roots: list[CallNode] = []
        families = [roots]
        rows = zip(*(column[1:] for column in _columns_of(self._tree())), strict=True)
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

    def _tree(self) -> bytes:
        if not self._nodes:
            raise UsageError("the profile has no call tree", remedy="make it with tree=True")
        return self._nodes

    def _time(self, ticks: int) -> int | None:
        return ticks * self._clock.mult >> self._clock.shift if self._clock else None


def _totals_of(nodes: bytes) -> bytes:
    """Those that a tally would have given for this tree."""
    parents, ids, calls, own, inclusive, ticks, inclusive_ticks = _columns_of(nodes)
    children: list[list[int]] = [[] for _ in parents]
    for node in range(1, len(parents)):
        children[parents[node]].append(node)
    sums = {function: [0] * 5 for function in ids}
    open_functions: set[int] = set()
    pending = children[0]  # nodes to visit, and negated, those whose function closes
    while pending:
        if (node := pending.pop()) < 0:
            open_functions.discard(ids[-node])
            continue
        figures = [calls[node], own[node], ticks[node], 0, 0]
        if ids[node] not in open_functions:
            figures[3:] = inclusive[node], inclusive_ticks[node]
            open_functions.add(ids[node])
            pending.append(-node)
        sums[ids[node]] = [*map(sum, zip(sums[ids[node]], figures, strict=True))]
        pending += children[node]
    return b"".join(_TOTAL.pack(function, *figures) for function, figures in sums.items())


def _columns_of(nodes: bytes) -> tuple[list[int], ...]:
    words = memoryview(nodes).cast("Q")
    parents, ids, calls, own, ticks = (words[column::5].tolist() for column in range(5))
    inclusive, inclusive_ticks = own.copy(), ticks.copy()
    for node in range(len(parents) - 1, 0, -1):
        inclusive[parents[node]] += inclusive[node]
        inclusive_ticks[parents[node]] += inclusive_ticks[node]
    return parents, ids, calls, own, inclusive, ticks, inclusive_ticks


def profile(
    session: Session,
    *,
    tid: int | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
    inline: bool = False,
    python: bool = False,
    tree: bool = True,
) -> Profile:
    """Decode the whole session, or one thread of it, into counts by function and by call path.

    Pieces of the trace run on `executor`, if there is one, with the same result. `progress` is
    called with the bytes done and their total. With `inline`, inlined calls are frames. With
    `python`, CPython's own code counts as the Python function that it runs. Without
    `tree` there are no call paths, which on a large program saves much time and memory.
    """
    return _count(session, tid, executor, progress, inline, python, tree or python, None)


class Tree(NamedTuple):
    """A tally's nodes, and the functions that they name."""

    nodes: bytes
    names: dict[int, Function]


def tree_of(whole: Profile) -> Tree:
    return Tree(whole._tree(), whole._names)


def profile_by_thread(
    session: Session, tid: int | None, executor: Executor | None, progress: Progress | None
) -> tuple[Profile, list[Tree]]:
    """The totals, with inlined calls, and a tree for each of their `threads`."""
    trees: dict[int, bytes] = {}
    whole = _count(session, tid, executor, progress, True, False, True, trees)
    return whole, [Tree(trees[thread.tid], whole._names) for thread in whole.threads]


def _count(
    session: Session,
    tid: int | None,
    executor: Executor | None,
    progress: Progress | None,
    inline: bool,
    python: bool,
    tree: bool,
    apart: dict[int, bytes] | None,
) -> Profile:
    """With `apart`, each thread's tree goes there, and the profile has none."""
    own: dict[int, native.Tally] = {}
    context, tally, gaps = SessionContext(session, inline=inline), native.Tally(tree), Gaps()
    stacks: dict[int, ThreadStack] = {}
    wanted = all_pieces(session, tid=tid)
    mode = native.MODE_TREE if tree else native.MODE_TOTALS
    system_calls = 0

    def absorb(summary: tuple[dict[int, Function], int]) -> None:
        nonlocal system_calls
        context.functions.update(summary[0])
        system_calls += summary[1]

    for part in eagerly(context, mode, wanted, _summarize, absorb, executor, progress):
        if tid in (None, part.tid):
            if part.tid not in stacks:
                own[part.tid] = tally if apart is None else native.Tally(tree)
                stacks[part.tid] = ThreadStack(context, part, own[part.tid])
            context.add_gaps(part, stacks[part.tid].instructions, gaps)
            stacks[part.tid].follow(part)
    if tid is not None and not stacks:
        raise no_such_thread(tid)
    for stack in stacks.values():
        stack.engine.clear()
    called = {thread.tid: thread.name for thread in session.threads}
    threads = [
        ThreadProfile(stack.pid, thread, called.get(thread), stack.instructions)
        for thread, stack in sorted(stacks.items())
        if stack.instructions
    ]
    clock = session.clock if has_hardware_time(session) else None
    totals, nodes = tally.take() if apart is None else (_take_apart(own, apart), b"")
    names = {f: context.function(f) for f, *_ in _TOTAL.iter_unpack(totals) if f}
    guesses = sum(stack.engine.guesses for stack in stacks.values())
    if python:
        from ptcap.answers.python_calls import fold_interpreter

        totals, (nodes, names) = b"", fold_interpreter(nodes, names)
    is_counted = tid is None and not (session.config.filter or session.config.kernel)
    counted = system_calls if is_counted else None
    return Profile(nodes, names, threads, gaps, clock, totals, guesses, counted)


def _take_apart(tallies: dict[int, native.Tally], trees: dict[int, bytes]) -> bytes:
    """The sum of their totals."""
    sums: dict[int, list[int]] = {}
    for tid, tally in tallies.items():
        totals, trees[tid] = tally.take()
        for function, *figures in _TOTAL.iter_unpack(totals):
            sums[function] = [*map(add, sums[function], figures)] if function in sums else figures
    return b"".join(_TOTAL.pack(f, *figures) for f, figures in (sums or {0: [0] * 5}).items())


def _summarize(follower: Follower) -> tuple[dict[int, Function], int]:
    return follower.functions(), follower.flow.system_calls
