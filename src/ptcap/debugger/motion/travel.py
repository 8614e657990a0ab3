"""Moves the threads of a program through the trace, as gdb asks.

Each thread has a position of its own. A step moves only that thread. When all are resumed, the
first to come to a breakpoint stops, and the others are brought to the same time. Times are rare in
a trace, so threads are in their true order only as far as those tell.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from ptcap.debugger import marks
from ptcap.decode.memory import NEVER

if TYPE_CHECKING:
    from ptcap.debugger.motion.track import Track

Moment = tuple[int, int]  # a TSC, and a thread to settle ties
BEGINNING, END = (-1, 0), (NEVER, 0)


class Stop(NamedTuple):
    """Its `kind` is `step`, `breakpoint`, `end`, `gap`, or `left` for a call that is over."""

    track: Track
    position: int
    kind: str

    @property
    def moment(self) -> Moment:
        return self.track.tsc(self.position), self.track.tid


class _Place(NamedTuple):
    """Without a `position`, the thread stands before the first thing that it did after `moment`."""

    moment: Moment
    position: int | None = None
    may_cross: bool | None = None  # the direction in which it was stopped at a gap


class Travel:
    def __init__(self, tids: list[int], track_of: Callable[[int], Track]) -> None:
        self.inserted: set[int] = set()
        self.users: dict[int, list[int]] = {}  # the user's breakpoints: their threads, or 0 for any
        self._track_of = track_of
        self._places = dict.fromkeys(tids, _Place(END))
        self._commanded = tids[0]
        self._goals: dict[tuple[int, bool], Stop | None] = {}

    @property
    def has_goals(self) -> bool:
        """Whether the command is waiting for a call to begin or to end."""
        return bool(self._goals)

    def position(self, track: Track) -> int:
        place = self._places[track.tid]
        position = _after(track, place.moment) if place.position is None else place.position
        return max(min(position, track.last), track.first)

    def is_at_end(self, tid: int) -> bool:
        """Not if it was brought to an earlier time, even though it ran no more after that."""
        moment, position, _ = self._places.get(tid, _Place(END))
        return moment == END if position is None else position == self._track_of(tid).last

    def begin_command(self, track: Track, depth: int, goals: Iterable[int], forward: bool) -> None:
        """`goals` are the breakpoints that gdb has set for the frame at `depth`."""
        self._commanded, self._goals = track.tid, {}
        if self._places[track.tid].position is None:
            self.put(Stop(track, self.position(track), "step"), forward)
        for address in goals:
            self._aim(track, depth, address, forward)

    def step(self, track: Track, forward: bool, within: range = range(0)) -> Stop:
        """One instruction, or as many as are `within` a range of addresses."""
        position = self.position(track)
        edge, next_one = track.reach(position, forward), position + (1 if forward else -1)
        if position == edge:
            is_end = not track.first <= next_one <= track.last
            return Stop(track, position, "end") if is_end else Stop(track, next_one, "gap")
        if within:
            end = track.search.outside(within, next_one, edge)
            inserted = frozenset(address for address in self.inserted if address in within)
            next_one = track.search.hit(inserted, next_one, end, True) or end
        reached = (goal for goal in self._goals.values() if goal and goal[:2] == (track, next_one))
        return next(reached, Stop(track, next_one, "step"))

    def run(self, forward: bool, only: int | None) -> Stop:
        """Where all the threads, or `only` one, would stop."""
        track = self._track_of(only or self._commanded)
        stop = self._run_own(track, forward)
        for tid in self._places if self.users and not only else ():
            if tid != track.tid and (addresses := self._users_in(tid)):
                other = self._track_of(tid)
                limit = _after(other, stop.moment) - forward if stop else None
                stop = self._next_stop(other, addresses, forward, limit) or stop
        return stop or Stop(track, track.last if forward else track.first, "end")

    def put(self, stop: Stop, forward: bool) -> None:
        """Move its thread there."""
        track, position, kind = stop
        is_at_edge = kind == "gap" and track.reach(position, forward) == position
        self._places[track.tid] = _Place(stop.moment, position, forward if is_at_edge else None)
        self._goals = {key: goal for key, goal in self._goals.items() if goal != stop}

    def put_before(self, stop: Stop, forward: bool) -> None:
        """So that it is found again, if it is still wanted."""
        position = stop.position - (1 if forward else -1)
        if (position - self.position(stop.track)) * (1 if forward else -1) > 0:
            self._places[stop.track.tid] = _Place(stop.moment, position, forward)

    def bring(self, moment: Moment, forward: bool | None, only: int | None = None) -> None:
        """Move the threads that lag behind `moment` up to it, or with no direction, all."""
        for tid, place in self._places.items():
            lags = place.moment < moment if forward else place.moment > moment
            if (lags or forward is None) and only in (None, tid):
                self._places[tid] = _Place(moment)

    def _users_in(self, tid: int) -> frozenset[int]:
        wanted = (at for at, threads in self.users.items() if 0 in threads or tid in threads)
        return frozenset(self.inserted.intersection(wanted))

    def _run_own(self, track: Track, forward: bool) -> Stop | None:
        """gdb's own breakpoints serve its command, and count in that thread alone."""
        addresses, goals = set(self._users_in(track.tid)), []
        position = self.position(track)
        for address in self.inserted if track.tid == self._commanded else ():
            if (address, forward) not in self._goals:
                self._aim(track, len(track.calls(position)) - 1, address, forward)
            if (address, forward) not in self._goals:
                addresses |= set() if address in self.users else {address}
            elif goal := self._goals[address, forward]:
                goals.append(goal)
        goal = (min if forward else max)(goals, key=lambda goal: goal.position, default=None)
        stop = self._next_stop(track, frozenset(addresses), forward, goal and goal.position)
        return goal if goal and (not stop or stop.position == goal.position) else stop

    def _aim(self, track: Track, depth: int, address: int, forward: bool) -> None:
        """A breakpoint where a frame began, or where it returns to, means that very call.

        So deeper calls of the same function make no stop, and an exception cannot fly past it.
        """
        position = self.position(track)
        calls, edge = track.calls(position), track.reach(position, forward)
        if not 0 <= depth < len(calls):
            return
        called = calls.call_of(depth)
        if forward:
            exits = {calls[index].return_address for index in range(called, depth + 1)}
            if address in (*exits, marks.SIGNAL_RETURN):
                found = track.search.exit(position, called, edge)
                kind = "breakpoint" if found and track.address(found) == address else "left"
                self._goals[address, forward] = Stop(track, found, kind) if found else None
        elif address == track.entry_of(position, depth):
            start = calls[depth].began - 1
            found = track.search.hit(frozenset([address]), max(start, edge), position - 1, True)
            is_own = found is not None and len(track.calls(found)) == depth + 1
            self._goals[address, forward] = (
                Stop(track, found or 0, "breakpoint") if is_own else None
            )

    def _next_stop(
        self, track: Track, addresses: frozenset[int], forward: bool, limit: int | None
    ) -> Stop | None:
        """At a breakpoint, or on this side of a gap, but no further than `limit`."""
        place = self._places[track.tid]
        if track.is_empty:
            return None
        if place.position is None:
            start = origin = _after(track, place.moment) - (not forward)
        else:
            start = place.position + (1 if forward else -1)
            origin = start if place.may_cross == forward else place.position
        if not track.first <= start <= track.last:
            return None
        edge = track.reach(origin, forward)
        end = edge if limit is None else (min if forward else max)(edge, limit)
        if (found := track.search.hit(addresses, start, end, forward)) is not None:
            return Stop(track, found, "breakpoint")
        is_gap = end == edge and edge != (track.last if forward else track.first)
        return Stop(track, edge, "gap") if is_gap else None


def _after(track: Track, moment: Moment) -> int:
    tsc, tid = moment
    return track.after(tsc - (track.tid > tid))
