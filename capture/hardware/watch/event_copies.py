"""What the kernel does with each task's copy of the PT event, where that loses or mixes trace.

The addresses of a --filter are kept in each copy. A new task gets those of the event that was
opened, not those of its parent (inherit_event), and a new mapping updates only the thread that
made it (perf_addr_filters_adjust).

At a switch between related tasks, the kernel swaps their copies rather than stop one and start the
other (perf_event_context_sched_out). They then trade filters, and the trace gets no new timestamp.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ptcap.capture.hardware.watch.process_watcher import Ended, Execed, Lost, Mapped, News, Started
from ptcap.capture.host.perf_event import PERF_COUNT_SW_DUMMY, PERF_TYPE_SOFTWARE, open_event
from ptcap.capture.target.procfs import Area
from ptcap.reader.perfdata.attrs import Field
from ptcap.reader.perfdata.event_attr import EventAttr, Flag

if TYPE_CHECKING:
    from ptcap.capture.target.code_places import Place

_IDLE = EventAttr(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_DUMMY, flags=Flag.DISABLED | Flag.USER_ONLY)
_NEVER_SWAPPED = _IDLE._replace(
    flags=_IDLE.flags | Flag.INHERIT, sample_type=Field.READ | Field.TID
)

Addresses = dict[int, int]  # where each filter starts, by its index, if its file is mapped


class SwapGuard:
    """Idle events that keep the kernel from swapping.

    From Linux 6.12, an inherited event that samples its own count does so for every task. Before,
    one that is not inherited does so for the threads that have it, and for their own children.
    """

    def __init__(self, threads: Iterable[int]) -> None:
        """Raises OSError."""
        self.covers_all = True
        self._events: list[int] = []
        try:
            for tid in threads:
                with contextlib.suppress(ProcessLookupError):
                    self._events.append(self._open(tid))
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        while self._events:
            os.close(self._events.pop())

    def _open(self, tid: int) -> int:
        try:
            return open_event(_NEVER_SWAPPED, tid)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        self.covers_all = False
        return open_event(_IDLE, tid)


@dataclass
class _Copy:
    pid: int
    filters: Addresses
    opened: _Copy | None = None  # the event that it is a copy of, unless it is that itself
    family: int | None = None  # copies of one family may be swapped


class EventCopies:
    """Follows the target's news, as the kernel does."""

    def __init__(
        self, places: Sequence[Place], pid: int, threads: Iterable[int], areas: Sequence[Area]
    ) -> None:
        self.unfiltered: set[int] = set()  # threads that have had the code, and no filter on it
        self.stale_pid: int | None = None  # a process where that is so now
        self.may_swap = False  # whether any two tasks have been of one family
        self.may_trade = False  # and have differed in their filters
        self.is_unsure = False  # news was lost
        self._places = places
        self._fixed = {n: p.address for n, p in enumerate(places) if p.address is not None}
        self._true = {pid: self._addresses_in(areas)}
        self._copies = {tid: _Copy(pid, self._true[pid] | self._fixed) for tid in threads}

    def follow(self, news: News) -> None:
        match news:
            case Started(_, pid, tid, parent_pid, parent_tid) if parent_tid in self._copies:
                self._start(pid, tid, parent_pid, self._copies[parent_tid])
            case Mapped(_, pid, tid, area) if pid in self._true:
                if found := self._addresses_in([area]):
                    if copy := self._copies.get(tid):
                        copy.filters |= found | self._fixed
                    self._change(pid, self._true[pid] | found)
            case Execed(_, pid):
                self._exec(pid)
            case Ended(_, pid, tid) if tid != pid:  # a first thread's id lives on in an exec
                self._copies.pop(tid, None)
            case Lost():
                self.is_unsure = True

    def forget(self, pid: int) -> None:
        """The process has ended."""
        self._copies.pop(pid, None)
        self._true.pop(pid, None)

    def refreshed(self) -> None:
        """The filter has been set again, which has each copy look at its own task's mappings."""
        self.stale_pid = None
        for copy in self._copies.values():
            copy.filters = self._true.get(copy.pid, {}) | self._fixed

    def _addresses_in(self, areas: Sequence[Area]) -> Addresses:
        spans = ((n, span) for n, place in enumerate(self._places) for span in place.spans(areas))
        return {n: span.start for n, span in spans}

    def _start(self, pid: int, tid: int, parent_pid: int, parent: _Copy) -> None:
        opened = parent.opened or parent
        self.may_swap |= parent.family is not None
        self._copies[tid] = _Copy(pid, dict(opened.filters), opened, parent.family or tid)
        self._true[pid] = self._true.get(parent_pid, {})
        self._check(tid)

    def _exec(self, pid: int) -> None:
        if copy := self._copies.get(pid):
            copy.filters = dict(self._fixed)
            if self._true.get(pid):
                self._change(pid, {})

    def _change(self, pid: int, addresses: Addresses) -> None:
        self._true[pid] = addresses
        own = {tid: copy for tid, copy in self._copies.items() if copy.pid == pid}
        for tid in own:
            self._check(tid)
        families = {copy.family for copy in own.values()} - {None}
        self.may_trade |= any(
            copy.family in families and self._true.get(copy.pid) != addresses
            for copy in self._copies.values()
        )

    def _check(self, tid: int) -> None:
        copy = self._copies[tid]
        if not self._true[copy.pid].items() <= copy.filters.items():
            self.unfiltered.add(tid)
            self.stale_pid = copy.pid
