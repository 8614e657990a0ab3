from collections.abc import Callable, Generator

from typing_extensions import Buffer

_Costs = tuple[int, int, int]

class Census:
    """One thread's calls of one function. native/census.h says how it works.

    Each ranking has `keep` calls. If it `is_flat`, a call within another is an ordinary frame, and
    the paths have the sums of all calls. Unless `only` is -1, it is the index of the one call to
    follow. Shorter waits than `least_drawn_wait` take no room on the timeline.
    """

    def __init__(self, keep: int, is_flat: bool, only: int, least_drawn_wait: int) -> None: ...
    def follow(self, events: bytes, kinds: Buffer, /) -> None:
        """Take each SpanEvent. `kinds` has IS_WANTED and IS_INLINED for each function."""

    def finish(
        self,
    ) -> tuple[int, int, int, _Costs, _Costs, bytes, bytes, bytes, tuple[list[bytes], ...]]:
        """The first fields of `census.ThreadCensus`."""

_Slices = Generator[bytes]
_Side = tuple[int, int, int]

def compare_paths(
    old: _Slices,
    new: _Slices,
    number_of: Callable[[int, int], int],
    meeting_of: Callable[[int], int],
    /,
) -> tuple[list[tuple[int, int, _Side, _Side]], bytes, int]:
    """Compare two threads, given each slice's steps. The caller keeps their graphs alive.

    `number_of` takes a branch's graph and offset, and gives 0 for one that is not compared.
    `meeting_of` gives the first branch that all ways from a branch come to, or 0.

    Gives the first parting of each kind: the branch, whether the paths rejoin, and on each side the
    instructions so far and the graph and offset that come next. Then words in threes, for how often
    each kind came. Then whether a gap ended the comparison.
    """
