"""Finds the stacks that one thread parked and another resumed, as Go's goroutines are.

Every view takes the threads one at a time, so these are found beforehand, when a thread first
goes to another stack. The survey runs a process's threads side by side. A software
trace has times only here and there, so a thread also waits for a stack that is not yet parked.
"""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ptcap.decode import _native as native
from ptcap.decode.records import times_of
from ptcap.decode.schedule import all_pieces, lazily
from ptcap.decode.stacks.thread_stack import ENDLESS, ThreadStack

if TYPE_CHECKING:
    from ptcap.decode.following import SessionContext, Slice

# Each PSB of a software trace moves its time on by a tick, which says nothing of the real time.
UNMEASURED_TICKS = 1000
# A thread may park a stack before it sleeps, and show that only after. So the others get this many
# turns beyond a deadline, before a stack is given up as unknown.
GRACE = 32


class _Thread:
    """It stands before a record that came between the times `tsc` and `deadline`."""

    def __init__(self, stack: ThreadStack, first: Slice, rest: Iterator[Slice]) -> None:
        self.stack, self.tid = stack, first.tid
        self.tsc, self.deadline = first.tsc, ENDLESS
        self.is_waiting = self.has_ended = False
        self.grace = GRACE
        self._part, self._index, self._rest = first, 0, rest
        stack.begin(first)

    def __lt__(self, other: _Thread) -> bool:
        return (self.tsc, self.tid) < (other.tsc, other.tid)

    def run(self, until: int, patience: int = native.WAIT_FOR_ITS_ADDRESS) -> bool:
        """Go on up to the time `until`, or until it has to wait. Says whether it moved."""
        engine, before = self.stack.engine, (self._part, self._index)
        while True:
            part, times = self._part, times_of(self._part.log)
            self._index = engine.follow(
                part.log, part.bulk, self._index, tsc=until, patience=patience
            )
            if self._index < len(times):
                break
            engine.move_on(part.instructions, 0)
            if not (following := next(self._rest, None)):
                engine.clear()
                self.has_ended = True
                return True
            self.stack.begin(following)
            self._part, self._index, patience = following, 0, native.WAIT_FOR_ITS_ADDRESS
        self.tsc = times[self._index]
        self.is_waiting = self.tsc <= until
        later = bisect_right(times, self.tsc + UNMEASURED_TICKS, self._index)
        self.deadline = times[later] if later < len(times) else ENDLESS
        return self._part is not before[0] or self._index != before[1]


def survey(context: SessionContext, pid: int) -> dict[int, dict[int, bytes]]:
    """By thread, and by the offset of the branch in its stream: the frames that it resumes."""
    tids = [stream.tid for stream in context.session.streams if stream.pid == pid]
    parking, threads = native.Parking(), []
    for tid in tids if len(tids) > 1 else ():
        wanted = all_pieces(context.session, tid=tid, tail=context.tail)
        parts = (part for part, _ in lazily(context, native.MODE_TOTALS, wanted))
        if first := next(parts, None):
            threads.append(_Thread(ThreadStack(context, first, parking=parking), first, parts))
    _run_in_order(threads)
    return {thread.tid: thread.stack.engine.handovers or {} for thread in threads}


def _run_in_order(threads: list[_Thread]) -> None:
    ready, waiting = sorted(threads), list[_Thread]()

    def put_back(thread: _Thread) -> None:
        if thread.has_ended:
            return
        thread.grace = GRACE
        if thread.is_waiting:
            waiting.append(thread)
        else:
            heapq.heappush(ready, thread)

    while ready or waiting:
        deadline = min((thread.deadline for thread in waiting), default=ENDLESS)
        if thread := next((thread for thread in waiting if thread.run(thread.tsc)), None):
            waiting.remove(thread)
        elif ready and ready[0].tsc <= deadline:
            thread = heapq.heappop(ready)
            thread.run(min(ready[0].tsc, deadline) if ready else deadline)
        else:  # no other thread can have parked it in time
            waiting.sort(key=lambda thread: (thread.deadline, thread))
            moved = (t for t in waiting if t.run(t.tsc, native.WAIT_FOR_ITS_LIKE))
            if thread := next(moved, None):
                waiting.remove(thread)
            elif ready and waiting[0].grace:
                waiting[0].grace -= 1
                thread = heapq.heappop(ready)
                thread.run(thread.tsc)
            else:
                thread = waiting.pop(0)
                thread.run(thread.tsc, native.WAIT_FOR_NOTHING)
        put_back(thread)
