"""Finds the arguments and the result of a call, among the records that --values made.

There is one record for each time that a function's first instruction ran. So within a stretch of
trace, the nth time has the nth record. If the two counts differ, nothing there is known.
"""

from __future__ import annotations

import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from ptcap.decode import _native as native
from ptcap.decode import records
from ptcap.decode.following import Follower, SessionContext, Slice
from ptcap.decode.schedule import all_pieces, lazily
from ptcap.reader.model import is_generated
from ptcap.reader.session.values import (
    LAST_KEY,
    Place,
    ThreadValues,
    Values,
    Watched,
    thread_values,
    watched_in,
)

if TYPE_CHECKING:
    from ptcap.decode.model import Function
    from ptcap.decode.pieces import Piece
    from ptcap.reader import Mapping, Session

PIECE_SIZE = 16 << 10
_REMEMBERED = 4  # threads, and stretches of each


class _Stretch(NamedTuple):
    """A piece of a software trace. Hardware's records have no offsets, so there it is all."""

    instructions: int  # of the thread, before it
    piece: Piece | None
    returns: tuple[int, ...] = ()


class _Entry(NamedTuple):
    """A time that a function's first instruction ran."""

    function: int
    record: Place | None
    may_be_resumed: bool  # straight from the kernel


class CallValues:
    """It is quickest when asked thread by thread, in order."""

    def __init__(self, session: Session) -> None:
        self.watched = watched_in(session)
        self._session = session
        self._numbers = {(_name(w.file), w.offset): n for n, w in enumerate(self.watched)}

        @lru_cache(_REMEMBERED)
        def thread(tid: int) -> tuple[ThreadValues, list[_Stretch]]:
            recorded = thread_values(session, tid, self.watched)
            return recorded, self._stretches(tid) if recorded.blocks else []

        self._thread = thread
        self._entries = lru_cache(_REMEMBERED)(self._match)

    def watching(self, function: Function) -> Watched | None:
        number = self._number_of(function)
        return None if number is None else self.watched[number]

    def of(self, function: Function, tid: int, start: int, end: int) -> Values | None:
        """Those of a call, which lies between these counts of its thread's instructions."""
        if (number := self._number_of(function)) is None:
            return None
        entry = self._entry_at(tid, start)
        if not entry or entry.function != number:
            # A signal's handler has run first, and may have called the function too.
            last = self._stretch_at(tid, end - 1)
            resumed = [
                other
                for index in range(max(self._stretch_at(tid, start), 0), last + 1)
                for before, other in self._entries(tid, index).items()
                if start < before < end and other.function == number and other.may_be_resumed
            ]
            entry = resumed[0] if len(resumed) == 1 else None
        return self._values(tid, entry)

    def at(self, tid: int, instructions: int) -> Values | None:
        """Those as a function's first instruction ran, after so many of its thread's."""
        return self._values(tid, self._entry_at(tid, instructions)) if self.watched else None

    def words_at(self, tid: int, instructions: int) -> list[int | None]:
        """The words that held what `at` has given: each argument, and then rax."""
        entry = self._entry_at(tid, instructions)
        assert entry and entry.record
        return self._thread(tid)[0].words(entry.function, entry.record)

    def position_of(self, tid: int, record: Place, key: int) -> int | None:
        """How many instructions its thread ran before the call that has this record."""

        def first_key(stretch: _Stretch) -> int:
            return stretch.piece.extent.file_offset(0) if stretch.piece else -1

        index = bisect_left(self._thread(tid)[1], key, key=first_key) - 1
        entries = self._entries(tid, index) if index >= 0 else {}
        return next((count for count, entry in entries.items() if entry.record == record), None)

    def _number_of(self, function: Function) -> int | None:
        place = _name(function.image.filename), function.offset
        return self._numbers.get(place) if function.kind == "native" else None

    def _values(self, tid: int, entry: _Entry | None) -> Values | None:
        if not entry or entry.record is None:
            return None
        return self._thread(tid)[0].values(entry.function, entry.record)

    def _entry_at(self, tid: int, instructions: int) -> _Entry | None:
        index = self._stretch_at(tid, instructions)
        return self._entries(tid, index).get(instructions) if index >= 0 else None

    def _stretch_at(self, tid: int, instructions: int) -> int:
        stretches = self._thread(tid)[1]
        return bisect_right(stretches, instructions, key=lambda stretch: stretch.instructions) - 1

    @cached_property
    def _context(self) -> SessionContext:
        return SessionContext(self._session)

    def _stretches(self, tid: int) -> list[_Stretch]:
        if self._session.is_hardware:
            return [_Stretch(0, None)]
        found: list[_Stretch] = []
        ran = 0
        wanted = all_pieces(self._session, tid=tid, size=PIECE_SIZE)
        for part, follower in lazily(self._context, native.MODE_PTWRITES, wanted):
            if not found or found[-1].piece is not part.piece:
                found.append(_Stretch(ran, part.piece, follower.first_returns))
            ran += part.instructions
        return found

    def _match(self, tid: int, number: int) -> dict[int, _Entry]:
        """The entries of a stretch, by the instructions before them."""
        recorded, stretches = self._thread(tid)
        ran, piece, returns = stretches[number]
        slices: Iterable[Slice]
        if piece:
            slices = Follower(self._context, piece, native.MODE_BLOCKS, returns)
            span = piece.extent.file_offset(0), piece.extent.file_offset(piece.size)
        else:
            wanted = all_pieces(self._session, tid=tid, size=PIECE_SIZE)
            slices = (part for part, _ in lazily(self._context, native.MODE_BLOCKS, wanted))
            span = -1, LAST_KEY
        entered: list[list[tuple[int, bool]]] = [[] for _ in self.watched]
        is_whole = bool(piece) or self._session.complete  # or losses of both could cancel out
        for part in (part for part in slices if part.tid == tid):
            for function, before, may_be_resumed in self._entries_in(part):
                entered[function].append((ran + before, may_be_resumed))
            is_whole &= bool(piece) or not any(records.gaps_in(part.log))
            ran += part.instructions
        matched: dict[int, _Entry] = {}
        for function, counts in enumerate(entered):
            places = recorded.calls(function, *span)
            is_known = is_whole and len(places) == len(counts)
            for n, (count, may_be_resumed) in enumerate(counts):
                matched[count] = _Entry(function, places[n] if is_known else None, may_be_resumed)
        return matched

    def _entries_in(self, part: Slice) -> Iterator[tuple[int, int, bool]]:
        """Each function that starts a block, with the slice's instructions before that."""
        starts, functions, times = self._starts, {}, records.times_of(part.log)
        shows_kernel = self._session.times == "inflated"  # by a new time
        for index in [n for n, at in enumerate(records.addresses_of(part.log)) if at in starts]:
            block = records.block_at(part.log, index)
            if not isinstance(block, records.BlockRecord):
                continue
            if (place := (block.graph, block.address)) not in functions:
                time = self._context.time(block.tsc)
                mapping = self._session.mapping_at(part.pid, block.address, time)
                is_patched = not mapping or is_generated(mapping.filename)
                known = starts if is_patched or not mapping else self._starts_in(mapping)
                functions[place] = known.get(block.address)
            if (function := functions[place]) is not None:
                goes_on = shows_kernel and index > 0 and times[index - 1] == block.tsc
                yield function, block.instructions, not goes_on

    @cached_property
    def _starts(self) -> dict[int, int]:
        """The addresses at which any process had one of the functions."""
        found = map(self._starts_in, self._session.mappings)
        return {address: function for starts in found for address, function in starts.items()}

    def _starts_in(self, mapping: Mapping) -> dict[int, int]:
        return {
            mapping.addr + watched.offset - mapping.pgoff: function
            for function, watched in enumerate(self.watched)
            if 0 <= watched.offset - mapping.pgoff < mapping.len
            and _name(watched.file) == _name(mapping.filename)
        }


def _name(path: str) -> str:
    """A container's files are seen under other paths."""
    return os.path.basename(path).removesuffix(" (deleted)")
