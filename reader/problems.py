"""What a session lacks, and why."""

from typing import NamedTuple

# The kinds that mean trace or side-band data was lost.
LOSSES = frozenset(
    {"truncated", "partial", "gap", "lost-records", "unfinished", "size-limit"}
    | {"left-running", "filter-gap"}
)
FREE_SPACE = "free some space, or choose another place with --output"


class Problem(NamedTuple):
    """One thing that is missing from a session, or wrong with it.

    `stream` names a stream's file within the session, and `position` is an offset in that file.
    `remedy` is the setting or the step that avoids the problem.
    """

    kind: str
    message: str
    stream: str | None = None
    position: int | None = None
    remedy: str | None = None

    @property
    def is_loss(self) -> bool:
        """Whether this makes the session incomplete."""
        return self.kind in LOSSES

    def to_json(self) -> dict[str, object]:
        """The fields that are set. `Problem(**fields)` reverses it."""
        return {name: value for name, value in self._asdict().items() if value is not None}
