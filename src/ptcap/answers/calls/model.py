"""What `function_calls` and `call_detail` give."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate

from ptcap.decode.model import Function, Gaps

MEASURES = ("instructions", "waited", "time")  # of a call
FIGURES = ("min", "p50", "p90", "p99", "max")  # of a distribution


@dataclass(frozen=True)
class Distribution:
    """One figure of all the whole calls. `total` counts a call within another only once."""

    min: int
    p50: int
    p90: int
    p99: int
    max: int
    total: int
    counts: Mapping[int, int] = field(repr=False)
    """How many calls have each value, from the least."""

    @classmethod
    def of(cls, counts: Mapping[int, int], total: int) -> Distribution:
        """Each percentile is the value of a call: that of the nearest rank."""
        values = sorted(value for value, count in counts.items() if count)
        ranks = [*accumulate(counts[value] for value in values)]
        least, p50, p90, p99, most = (
            values[bisect_left(ranks, -(-ranks[-1] * share // 100))]
            for share in (0, 50, 90, 99, 100)
        )
        return cls(least, p50, p90, p99, most, total, {value: counts[value] for value in values})


@dataclass(frozen=True, slots=True)
class Call:
    """One call, with all that it called. Times are nanoseconds, or None where there are none."""

    number: int | None
    """From 1, in order of entry. None if the call was found running."""
    function: Function
    pid: int
    tid: int
    index: int | None
    """Among its own thread's calls of the function, from 0."""
    instructions: int
    waited: int | None
    time: int | None
    cause: tuple[Function, ...]
    """The path that holds most of its excess over a typical call. Empty for its own code."""
    cause_of: str | None
    """The figure that `cause` explains, or None if the call has no more of it than is typical."""
    is_cut_short: bool
    start: int
    """Its thread's instructions before it: a position for a `Cursor`, as `end` is."""
    end: int
    start_time: int | None
    """On the session's clock, which in a software trace includes the tracing."""
    end_time: int | None
    window: tuple[int, int]
    """Where it lies in a Perfetto export: that export's `start` and `end`, in nanoseconds."""
    arguments: tuple[object, ...] | None = None
    """As `--values` recorded them. None, here and in `result`, is what is not known."""
    result: object = None


@dataclass(frozen=True)
class FunctionCalls:
    """`count` and the distributions are of whole calls. Those that were cut short stand apart."""

    function: Function
    count: int
    instructions: Distribution | None
    waited: Distribution | None
    time: Distribution | None
    calls: list[Call] = field(repr=False)
    """The slowest."""
    cut_short: int
    """The calls that a gap or an end of the trace cut into."""
    cut_short_instructions: int
    cut_short_calls: list[Call] = field(repr=False)
    """The slowest of those, with what was seen of them."""
    gaps: Gaps
    guesses: int


@dataclass(frozen=True, slots=True)
class CallBranch:
    """A path within one call. Figures are inclusive. A stay in the kernel has only a `name`."""

    depth: int
    name: str
    function: Function | None
    calls: int
    own_instructions: int
    instructions: int
    waited: int | None
    time: int | None


@dataclass(frozen=True)
class CallDetail:
    """`tree` is flat, with parents first and then the costliest. `among` has all the calls."""

    call: Call
    tree: list[CallBranch] = field(repr=False)
    among: FunctionCalls = field(repr=False)
