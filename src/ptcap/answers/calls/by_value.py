"""The recorded calls that took or returned a value, each with its stack."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

from ptcap.decode.call_values import CallValues
from ptcap.decode.stacks.cursor import Cursor, Position
from ptcap.errors import UsageError
from ptcap.reader.session.value_search import Found, Sought, ValueSearch
from ptcap.reader.session.values import Pointer, thread_values

if TYPE_CHECKING:
    from collections.abc import Sequence

    from ptcap.decode.stacks.places import Frame
    from ptcap.reader import Session


@dataclass(frozen=True)
class ValueCall:
    """One call. Where the trace does not show it, `position` is None and `stack` is empty."""

    function: str
    pid: int
    tid: int
    arguments: tuple[object, ...]
    result: object
    took: bool
    returned: bool
    position: Position | None
    """Of its first instruction."""
    time: int | None
    stack: list[Frame] = field(repr=False)
    """Innermost first, from the function itself."""


def calls_with_value(
    session: Session,
    value: Sought,
    *,
    last: int = 16,
    pid: int | None = None,
    tid: int | None = None,
    sources: bool = True,
) -> list[ValueCall]:
    """The `last` calls, or all for 0, that had `value` as an argument or a result. Oldest first.

    Only the functions of `--values` are known. An integer also finds a string at that address.
    """
    values = CallValues(session)
    if not values.watched:
        raise UsageError(
            "this session has no recorded values",
            remedy="record with them, as in --values malloc --values free",
        )
    if last < 0:
        raise UsageError("the number of calls to list is negative", remedy="give 0 for all")
    calls: list[tuple[int, ValueCall]] = []
    for own_pid, own_tid in dict.fromkeys((thread.pid, thread.tid) for thread in session.threads):
        if pid in (None, own_pid) and tid in (None, own_tid):
            recorded = thread_values(session, own_tid, values.watched)
            search = ValueSearch(recorded, values.watched, value)
            found = sorted(islice(search.newest_first(), last or None), key=lambda f: f.place)
            calls += _placed(session, values, (own_pid, own_tid), found, sources)
    return [call for _, call in sorted(calls, key=lambda pair: pair[0])][-last:]


def pointers_given(session: Session, tid: int, stack: Sequence[Frame]) -> dict[str, int]:
    """Those of a thread's last call of the innermost recorded function on its stack, by name."""
    values = CallValues(session)
    watched = next(filter(None, (values.watching(frame.function) for frame in stack)), None)
    if not watched:
        return {}
    number, name = values.watched.index(watched), watched.function
    recorded = thread_values(session, tid, values.watched)
    last = recorded.last_call(number)
    known = recorded.values(number, last) if last else None
    arguments = enumerate(known.arguments if known else (), 1)
    return {f"argument {n} of {name}": int(a) for n, a in arguments if isinstance(a, Pointer)}


def _placed(
    session: Session, values: CallValues, thread: tuple[int, int], calls: list[Found], sources: bool
) -> list[tuple[int, ValueCall]]:
    """Each with a time to sort by."""
    placed, cursor, latest, tid = [], None, 0, thread[1]
    for function, place, key, (arguments, result), took, returned in calls:
        position, time, stack = None, key if session.is_hardware else None, []
        if (count := values.position_of(tid, place, key)) is not None:
            cursor = cursor or Cursor(session, tid=tid)
            cursor.seek(position := Position(tid, count))
            first, stack = cursor.instruction, cursor.stack(sources=sources)
            time = time or (first.time if first else None)
        latest = max(latest, time or 0)
        who = values.watched[function].function, thread[0], tid
        call = ValueCall(*who, tuple(arguments), result, took, returned, position, time, stack)
        placed.append((latest, call))
    return placed
