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
