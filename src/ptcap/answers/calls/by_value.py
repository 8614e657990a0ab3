"""The recorded calls that took or returned a value, each with its stack."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from ptcap.decode.call_values import CallValues
from ptcap.decode.stacks.cursor import Cursor, Position
from ptcap.errors import UsageError
from ptcap.reader.session.value_search import Found, Sought, ValueSearch
from ptcap.reader.session.values import Place, Pointer, ThreadValues, Watched, thread_values

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from ptcap.decode.stacks.places import Frame
    from ptcap.reader import Session

_SIZES = {"malloc": (0,), "calloc": (0, 1), "realloc": (1,)}  # the arguments to multiply


class HeapBlock(NamedTuple):
    pid: int
    start: int
    size: int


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
    for thread, recorded in _threads(session, values, pid, tid):
        search = ValueSearch(recorded, values.watched, value)
        found = sorted(islice(search.newest_first(), last or None), key=lambda f: f.place)
        calls += _placed(session, values, thread, found, sources)
    return [call for _, call in sorted(calls, key=lambda pair: pair[0])][-last:]


def block_around(
    session: Session, address: int, pid: int | None, most: int | None = None
) -> HeapBlock | None:
    """The last recorded one that held it, of each thread's `most` newest."""
    values, blocks = CallValues(session), []
    for thread, recorded in _threads(session, values, pid, None):
        for place, start, size in islice(_allocations(recorded, values.watched), most):
            if start <= address < start + size:
                calls = ValueSearch(recorded, values.watched, start).newest_first()
                own = [*islice((call for call in calls if call.place == place), 1)]
                time = _placed(session, values, thread, own, False)[0][0] if own else 0
                blocks.append((time, HeapBlock(thread[0], start, size)))
                break
    return max(blocks)[1] if blocks else None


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


def _threads(
    session: Session, values: CallValues, pid: int | None, tid: int | None
) -> Iterator[tuple[tuple[int, int], ThreadValues]]:
    for own_pid, own_tid in dict.fromkeys((thread.pid, thread.tid) for thread in session.threads):
        if pid in (None, own_pid) and tid in (None, own_tid):
            yield (own_pid, own_tid), thread_values(session, own_tid, values.watched)


def _allocations(
    recorded: ThreadValues, watched: Sequence[Watched]
) -> Iterator[tuple[Place, int, int]]:
    """Newest first: the record, start and size of each block, where both were recorded."""
    allocators = [number for number, one in enumerate(watched) if one.function in _SIZES]
    for place, number in recorded.newest_calls(allocators):
        if values := recorded.values(number, place):
            factors, given = _SIZES[watched[number].function], enumerate(values.arguments)
            sizes = [size for n, size in given if n in factors and isinstance(size, int)]
            if isinstance(values.result, int) and values.result and len(sizes) == len(factors):
                yield place, values.result, math.prod(sizes)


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
