"""The calls of one function, summed up, and the slowest of them with their causes."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from ptcap.answers.calls import census
from ptcap.answers.calls.census import FACTS, Counted, ThreadCensus
from ptcap.answers.calls.model import (
    MEASURES,
    Call,
    CallBranch,
    CallDetail,
    Distribution,
    FunctionCalls,
)
from ptcap.answers.calls.trees import Paths, Tree, typical_of
from ptcap.answers.timeline import LEAST_SOFTWARE_WAIT
from ptcap.decode.call_values import CallValues
from ptcap.decode.model import Function, has_hardware_time, has_waits
from ptcap.errors import UsageError

if TYPE_CHECKING:
    from ptcap.decode.schedule import Progress
    from ptcap.reader import Session

TYPICAL_CALLS = 9  # of the sample, those nearest to the median stand for a typical call
UNUSUAL = 2  # times the median
# Nanoseconds of waiting that weigh as much as an instruction, which takes about one. Under a tracer
# any system call may seem to wait for milliseconds, and that must not hide a long computation.
SOFTWARE_INSTRUCTION = 30
_INSTRUCTIONS, _WAITED, _TIME = range(3)


class _Kept(NamedTuple):
    number: int  # or 0
    cost: tuple[int, ...]
    thread: ThreadCensus
    packed: bytes


def function_calls(
    session: Session,
    function: str,
    *,
    slowest: int = 10,
    sort: str | None = None,
    tid: int | None = None,
    inline: bool = False,
    progress: Progress | None = None,
) -> FunctionCalls:
    """Every call of `function`, and the `slowest` of them, or all for 0.

    The name is short or full, and may follow its image's and a colon. `sort` is `instructions`,
    `waited` or `time`. Without it the list has the calls with unusually many instructions, then
    those with unusual waits, then the rest. With `inline`, inlined calls count too, as they do for
    a function that has no others. With `tid`, only that thread's calls are counted and numbered.
    """
    if slowest < 0:
        raise UsageError("the number of calls to list is negative", remedy="give 0 for all")
    _check_sort(session, sort)
    keep = min(slowest or census.ALL, census.ALL)
    counted = census.count_named(
        session, function, inline=inline, keep=keep, tid=tid, progress=progress
    )
    return _Summary(session, counted).of_all(keep, sort)


def call_detail(
    session: Session,
    function: str,
    number: int,
    *,
    sort: str | None = None,
    tid: int | None = None,
    inline: bool = False,
    progress: Progress | None = None,
) -> CallDetail:
    """The call that `function_calls` gives this `number`, with its own tree."""
    _check_sort(session, sort)
    counted = census.count_named(
        session, function, inline=inline, keep=0, tid=tid, progress=progress
    )
    summary = _Summary(session, counted)
    thread, index = summary.numbers.locate(number)
    is_wanted = set(counted.wanted).__contains__
    one = census.count_calls(
        session, is_wanted, counted.inline, census.ALL, True, index, thread.tid, progress
    )
    rankings = one.threads[0].rankings
    calls = [*rankings[_INSTRUCTIONS], *rankings[census.CUT_SHORT]]
    packed = next(call for call in calls if FACTS.unpack_from(call)[0] == index)
    paths = Paths(one)
    tree = paths.tree_of_call(one.threads[0], packed)
    facts = FACTS.unpack_from(packed)
    kept = _Kept(number, facts[-3:], thread, packed)
    call = summary.call(kept, sort, summary.paths.folded(paths, tree), one.functions[facts[1]])
    return CallDetail(call, summary.branches(paths, tree), summary.of_all(0, sort))


def _check_sort(session: Session, sort: str | None) -> None:
    if sort not in (None, *MEASURES):
        raise UsageError(f"calls have no {sort!r}", remedy=f"sort by {', '.join(MEASURES)}")
    if sort == "time" and not has_hardware_time(session):
        raise UsageError(
            "no hardware measured time in this session", remedy="sort by instructions or waited"
        )
    if sort == "waited" and not has_waits(session):
        raise UsageError(
            "this session does not show waits", remedy="record with times, and without --filter"
        )


class _Numbers:
    """Puts the calls of all threads in order of entry."""

    def __init__(self, threads: list[ThreadCensus]) -> None:
        active = [thread for thread in threads if thread.entries]
        runs: list[tuple[int, int, int, int]] = []  # of calls that began at the same time
        for thread in active:
            words = memoryview(thread.entry_times).cast("q")[: None if len(active) > 1 else 2]
            ends = [*words[3::2], thread.entries]
            runs += zip(words[::2], [thread.tid] * len(ends), words[1::2], ends, strict=True)
        self._threads = {thread.tid: thread for thread in active}
        self._runs: dict[int, list[tuple[int, int]]] = {}  # the first index, and its number
        self._firsts: list[tuple[int, int, int]] = []  # that number, the thread and the index
        self._count = 0
        for _, tid, first, end in sorted(runs):
            self._runs.setdefault(tid, []).append((first, self._count + 1))
            self._firsts.append((self._count + 1, tid, first))
            self._count += end - first

    def of(self, tid: int, index: int) -> int:
        if index < 0:
            return 0
        runs = self._runs[tid]
        first, number = runs[bisect_right(runs, (index, census.ALL)) - 1]
        return number + index - first

    def locate(self, number: int) -> tuple[ThreadCensus, int]:
        if not 1 <= number <= self._count:
            remedy = (
                f"give one from 1 to {self._count}" if self._count else "no call's entry was traced"
            )
            raise UsageError(f"there is no call number {number}", remedy=remedy)
        start, tid, first = self._firsts[bisect_right(self._firsts, (number, census.ALL)) - 1]
        return self._threads[tid], first + number - start


class _Summary:
    def __init__(self, session: Session, counted: Counted) -> None:
        self.paths, self.numbers = Paths(counted), _Numbers(counted.threads)
        self._counted = counted
        self._values = CallValues(session)
        self._is_known = True, has_waits(session), has_hardware_time(session)
        self._instruction_time = 1 if session.is_hardware else SOFTWARE_INSTRUCTION
        self._count = sum(thread.whole for thread in counted.threads)
        self._distributions = [self._distribution(measure) for measure in range(3)]
        self._medians = [spread.p50 if spread else 0 for spread in self._distributions]
        self._typical: dict[int, Tree] = {}

    def of_all(self, keep: int, sort: str | None) -> FunctionCalls:
        counted = self._counted
        instructions, waited, time = self._distributions
        cut = sorted(self._kept(census.CUT_SHORT), key=lambda k: (-sum(k.cost[:2]), k.number))
        return FunctionCalls(
            min(counted.wanted, key=lambda function: (function.kind == "inline", function)),
            self._count,
            instructions,
            waited,
            time,
            self._list(self._slowest(keep, sort), sort),
            sum(thread.cut for thread in counted.threads),
            sum(thread.cut_total[_INSTRUCTIONS] for thread in counted.threads),
            self._list(cut[:keep], sort),
            counted.gaps,
            counted.guesses,
        )

    def call(self, kept: _Kept, sort: str | None, tree: Tree, function: Function) -> Call:
        index, _, is_cut, start, end, start_time, end_time, *rest = FACTS.unpack_from(kept.packed)
        measure = MEASURES.index(sort) if sort else self._likeliest_measure(kept)
        is_excess = kept.cost[measure] > self._medians[measure]
        cause = self.paths.cause(tree, self._typical_tree(measure), measure) if is_excess else []
        values = self._values.of(function, kept.thread.tid, start, end) if index >= 0 else None
        return Call(
            kept.number or None,
            function,
            kept.thread.pid,
            kept.thread.tid,
            index if index >= 0 else None,
            kept.cost[_INSTRUCTIONS],
            *self._times(kept.cost),
            tuple(cause),
            MEASURES[measure] if is_excess else None,
            bool(is_cut),
            start,
            end,
            start_time or None,
            end_time or None,
            (rest[0], rest[1]),
            tuple(values.arguments) if values else None,
            values.result if values else None,
        )

    def branches(self, paths: Paths, tree: Tree) -> list[CallBranch]:
        sums = [paths.inclusive({p: row[n] for p, row in tree.items()}) for n in (1, 2, 3)]
        children: dict[int, list[int]] = {}
        for path in sorted(sums[0].keys() - {0}, key=lambda p: (sums[0][p] + sums[1][p], -p)):
            children.setdefault(paths.parents[path], []).append(path)
        branches, pending = [], [(0, 0)]
        while pending:
            depth, path = pending.pop()
            subject, cost = paths.subjects[path], tuple(column[path] for column in sums)
            name = subject if isinstance(subject, str) else subject.name
            function = None if isinstance(subject, str) else subject
            calls, own = tree[path][:2]
            branches.append(
                CallBranch(depth, name, function, calls, own, cost[0], *self._times(cost))
            )
            pending += [(depth + 1, child) for child in children.get(path, ())]
        return branches

    def _list(self, calls: list[_Kept], sort: str | None) -> list[Call]:
        """Values are found quickest in the order of the trace."""
        order = sorted(range(len(calls)), key=lambda n: (calls[n].thread.tid, calls[n].number))
        made = {n: self._listed(calls[n], sort) for n in order}
        return [made[n] for n in range(len(calls))]

    def _listed(self, kept: _Kept, sort: str | None) -> Call:
        function = self._counted.functions[FACTS.unpack_from(kept.packed)[1]]
        return self.call(kept, sort, self.paths.tree_of_call(kept.thread, kept.packed), function)

    def _times(self, cost: tuple[int, ...]) -> tuple[int | None, int | None]:
        _, waited, time = (
            c if known else None for c, known in zip(cost, self._is_known, strict=True)
        )
        return waited, time

    def _distribution(self, measure: int) -> Distribution | None:
        if not (self._count and self._is_known[measure]):
            return None
        counts: Counter[int] = Counter()
        for thread in self._counted.threads:
            words = memoryview(thread.values).cast("q")
            for which, value, count in zip(words[::3], words[1::3], words[2::3], strict=True):
                if which == measure:
                    counts[value] += count
        counts[0] = self._count - counts.total()
        return Distribution.of(counts, sum(t.total[measure] for t in self._counted.threads))

    def _kept(self, ranking: int) -> list[_Kept]:
        return [
            _Kept(self.numbers.of(thread.tid, facts[0]), facts[-3:], thread, packed)
            for thread in self._counted.threads
            for packed in thread.rankings[ranking]
            for facts in [FACTS.unpack_from(packed)]
        ]

    def _by(self, measure: int) -> list[_Kept]:
        return sorted(self._kept(measure), key=lambda kept: (-kept.cost[measure], kept.number))

    def _slowest(self, keep: int, sort: str | None) -> list[_Kept]:
        if sort:
            return self._by(MEASURES.index(sort))[:keep]
        busiest = self._by(_INSTRUCTIONS)[:keep]
        busy = [
            k for k in busiest if k.cost[_INSTRUCTIONS] > UNUSUAL * self._medians[_INSTRUCTIONS]
        ]
        waiting = [kept for kept in self._by(_WAITED)[:keep] if self._has_long_wait(kept)]
        room = keep - min(len(waiting), keep // 2)
        ordered = [*busy[:room], *waiting, *busiest]
        return [*{kept.number: kept for kept in ordered}.values()][:keep]

    def _has_long_wait(self, kept: _Kept) -> bool:
        return kept.cost[_WAITED] >= UNUSUAL * self._medians[_WAITED] + LEAST_SOFTWARE_WAIT

    def _likeliest_measure(self, kept: _Kept) -> int:
        instructions, waited, _ = (c - m for c, m in zip(kept.cost, self._medians, strict=True))
        is_longer = waited > instructions * self._instruction_time
        return _WAITED if self._has_long_wait(kept) and is_longer else _INSTRUCTIONS

    def _typical_tree(self, measure: int) -> Tree:
        if measure not in self._typical:
            median = self._medians[measure]
            sample = sorted(
                self._kept(census.BY_CHANCE), key=lambda k: abs(k.cost[measure] - median)
            )
            nearest = sample[: min(TYPICAL_CALLS, (len(sample) + 1) // 2)]
            self._typical[measure] = typical_of(
                [self.paths.tree_of_call(kept.thread, kept.packed) for kept in nearest]
            )
        return self._typical[measure]
