"""Events on a set of threads and CPUs, and the rings that the kernel fills for them.

    control page | data ring: records | AUX ring: trace

The kernel moves each ring's head, and we move its tail. Both only grow, except that the head of
an AUX ring that overwrites is a position in it.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import select
import struct
from collections.abc import Callable, Iterator, Sequence

from ptcap.capture.hardware.ring_sizes import Sizes
from ptcap.capture.host._native import load_acquire, store_release
from ptcap.capture.host.perf_event import IOC_SET_OUTPUT, Area, open_event
from ptcap.reader.perfdata.event_attr import EventAttr

# struct perf_event_mmap_page
_LOCK, _CAPABILITIES, _CLOCK = 8, 40, struct.Struct("<50xHI8xQ")
_DATA_HEAD, _DATA_TAIL, _AUX_HEAD, _AUX_TAIL, _AUX_OFFSET, _AUX_SIZE = (
    1024 + 8 * word for word in (0, 1, 4, 5, 6, 7)
)
_CAP_USER_TIME_ZERO = 1 << 4

Pieces = tuple[memoryview, ...]
Slot = tuple[int, int]  # a thread and a CPU


class MapError(OSError):
    """The kernel would not map a ring, where a smaller one might do."""


class Ring:
    """The buffer of one CPU, or with `cpu` -1 of one thread."""

    def __init__(self, index: int, event: int, slot: Slot, sizes: Sizes, overwrite: bool) -> None:
        self.index = index
        self.tid, self.cpu = slot
        self.events = [event]  # all that write here. The first one owns the mapping.
        self._areas: list[Area] = []
        self._data_tail = self._aux_tail = 0
        try:
            self._page = self._map(mmap.PAGESIZE + sizes.data)
            self._data = self._aux = self._page[mmap.PAGESIZE :]
            if sizes.aux:
                store_release(self._page, _AUX_OFFSET, len(self._page))
                store_release(self._page, _AUX_SIZE, sizes.aux)
                self._aux = self._map(sizes.aux, len(self._page), writable=not overwrite)
        except OSError as error:
            self.close()
            raise MapError(*error.args) from None

    def add(self, event: int) -> None:
        fcntl.ioctl(event, IOC_SET_OUTPUT, self.events[0])
        self.events.append(event)

    def clock(self) -> tuple[int, int, int] | None:
        """The shift, mult and zero that turn the TSC into the time in records, if known."""
        while True:
            sequence = load_acquire(self._page, _LOCK) & 0xFFFFFFFF
            shift, mult, zero = _CLOCK.unpack_from(self._page)
            known = load_acquire(self._page, _CAPABILITIES) & _CAP_USER_TIME_ZERO and mult
            if not sequence & 1 and sequence == load_acquire(self._page, _LOCK) & 0xFFFFFFFF:
                return (shift, mult, zero) if known else None

    def take_records(self, consume: Callable[[Pieces], None]) -> bool:
        """Pass on the new records, if there are any, and only then let the kernel reuse them."""
        head = load_acquire(self._page, _DATA_HEAD)
        if head == self._data_tail:
            return False
        consume(_span(self._data, self._data_tail, head))
        self._data_tail = head
        store_release(self._page, _DATA_TAIL, head)
        return True

    def trace_head(self) -> int:
        return load_acquire(self._page, _AUX_HEAD)

    def take_trace(self, head: int, consume: Callable[[Pieces, int], None]) -> bool:
        """Likewise for the trace up to `head`. `consume` is also given its offset."""
        if head == self._aux_tail:
            return False
        consume(_span(self._aux, self._aux_tail, head), self._aux_tail)
        self._aux_tail = head
        store_release(self._page, _AUX_TAIL, head)
        return True

    def newest_trace(self, limit: int) -> tuple[Pieces, int]:
        """Up to `limit` bytes from a ring that overwrites, and their offset. Stop tracing first."""
        size = len(self._aux)
        head = self.trace_head() % size
        # The kernel does not count laps, but it hands out zeroed pages, and PT is never all zero.
        if bytes(self._aux[max(head, size - mmap.PAGESIZE) :]).strip(b"\0"):
            head += size
        start = max(0, head - min(limit, size))
        return _span(self._aux, start, head), start

    def close(self) -> None:
        while self._areas:
            self._areas.pop().close()

    def _map(self, size: int, offset: int = 0, *, writable: bool = True) -> memoryview:
        self._areas.append(Area(self.events[0], size, offset, writable=writable))
        return self._areas[-1].view


def _span(ring: memoryview, start: int, end: int) -> Pieces:
    """The bytes from `start` to `end`: in two pieces, where they wrap."""
    first = start % len(ring)
    last = first + end - start
    return (ring[first:last],) if last <= len(ring) else (ring[first:], ring[: last - len(ring)])


class Rings:
    """A ring for each of `cpus`, shared by all threads; or, with `cpus` [-1], for each thread."""

    def __init__(
        self, cpus: Sequence[int], sizes: Callable[[int], Sizes], *, overwrite: bool = False
    ) -> None:
        self.cpus = cpus
        self._sizes = sizes
        self._overwrite = overwrite
        self._rings: dict[int, Ring] = {}
        self._opened: list[int] = []
        self._watched: dict[int, Iterator[int]] = {}  # a ring's live event -> its successors
        self._poller = select.poll()

    def __iter__(self) -> Iterator[Ring]:
        return iter(self._rings.values())

    def open(self, attr: EventAttr, slot: Slot, group: int = -1) -> tuple[int, Ring]:
        """A new event and its ring. The first on a ring decides whether it can hold trace."""
        tid, cpu = slot
        event = open_event(attr, tid, cpu, group)
        self._opened.append(event)
        key = tid if cpu < 0 else cpu
        if key in self._rings:
            self._rings[key].add(event)
        else:
            ring = Ring(len(self._rings), event, slot, self._sizes(cpu), self._overwrite)
            self._rings[key] = ring
            self._watch(iter(ring.events))
        return event, self._rings[key]

    @property
    def descriptors(self) -> list[int]:
        """One event of each ring: a ring wakes all its events. Empty once every task has ended."""
        return list(self._watched)

    def forget_ended(self) -> None:
        """An event whose tasks have all ended is always ready, so watch another in its place."""
        while ended := [event for event, flags in self._poller.poll(0) if flags & select.POLLHUP]:
            for event in ended:
                self._poller.unregister(event)
                self._watch(self._watched.pop(event))

    def close(self) -> None:
        for ring in self:
            ring.close()
        self._rings.clear()
        self._watched.clear()
        self._poller = select.poll()
        while self._opened:
            os.close(self._opened.pop())

    def _watch(self, events: Iterator[int]) -> None:
        with contextlib.suppress(StopIteration):
            event = next(events)
            self._watched[event] = events
            self._poller.register(event, select.POLLIN)
