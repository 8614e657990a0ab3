"""The direct backend: perf_event_open, with the rings drained by ptcap itself."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
from collections.abc import Callable, Iterable, Iterator

from ptcap.capture.backend import Job
from ptcap.capture.hardware import address_filters, shortfalls
from ptcap.capture.hardware.backend import HardwareBackend
from ptcap.capture.hardware.direct import preamble
from ptcap.capture.hardware.direct.perf_events import Event, PerfEvents, demand_of
from ptcap.capture.hardware.plan import Plan
from ptcap.capture.hardware.rings import Pieces, Ring
from ptcap.capture.hardware.sampling import EVENTS
from ptcap.capture.host._native import read_tsc
from ptcap.capture.host.perf_event import IOC_DISABLE, IOC_ENABLE, IOC_SET_FILTER
from ptcap.capture.options import Mode
from ptcap.errors import OutputError, UsageError
from ptcap.reader.perfdata import writer
from ptcap.reader.perfdata.framing import RecordType
from ptcap.reader.problems import Problem
from ptcap.reader.session import layout
from ptcap.units import format_size

_ATTACH_ATTEMPTS = 5
_MORE_ROOM = "free some space, or choose another place with --output"


class DirectBackend(HardwareBackend):
    def __init__(self) -> None:
        super().__init__()
        self._largest: int | None = None  # of the runs so far

    def _check(self, plan: Plan, mode: Mode) -> None:
        if plan.options.perf:
            raise UsageError(
                "the direct backend runs no perf", remedy="leave out --perf or --backend"
            )
        if plan.sampling and not plan.sampling.code:
            raise UsageError(
                f"the direct backend does not know the event {plan.sampling.name}",
                remedy=f"pass --backend perf, or choose a raw event or one of {', '.join(EVENTS)}",
            )

    def _describe(self, job: Job, plan: Plan) -> str:
        demand = demand_of(job, plan, self._largest)
        sizes, each = demand.choices()[0], "thread" if plan.options.per_thread else "CPU"
        event = plan.config.event(kernel=plan.options.kernel)
        words = [f"perf_event_open {event} (type {plan.pmu.type}, config {plan.config.bits:#x})"]
        words.append(f"a {format_size(sizes.aux)} buffer per {'pinned ' * bool(demand.idle)}{each}")
        words += (f"filter {p.offset:#x}/{p.size:#x}@{p.path}" for p in plan.filters)
        if plan.sampling:
            words.append(f"samples of {plan.sampling.event(kernel=plan.options.kernel)}")
        return ", ".join(words)

    def _open(self, job: Job, plan: Plan) -> DirectWriter:
        return DirectWriter(job, plan, self._largest, self._note_size)

    def _note_size(self, size: int) -> None:
        self._largest = max(self._largest or 0, size)


class DirectWriter:
    def __init__(
        self, job: Job, plan: Plan, expected: int | None, finished: Callable[[int], None]
    ) -> None:
        """`expected` is how much trace to be ready for, and `finished` is told how much came."""
        self._finished = finished
        self.failure: Problem | None = None
        self.size = 0
        self._plan = plan
        self._filters = plan.filters
        self._tracing = False
        self._unsettled: set[Ring] = set()  # drained last time round
        self._snapshots: dict[Ring, int] = {}  # a hash of the last
        events, missed = _open_on_every_thread(job, plan, expected)
        self._events = events
        self.problems = [shortfalls.missed_threads(missed)] if missed else []
        with contextlib.ExitStack() as undo:
            undo.callback(events.rings.close)
            try:
                self._file = preamble.create(job.directory / layout.PERF_DATA, plan, events)
                undo.callback(self._file.close)
                if not events.wait_for_exec:
                    # In this order, so that nothing is mapped unseen, nor runs before it is known.
                    _control(events.side_band.events, IOC_ENABLE)
                    self._file.write(preamble.process(job.target.pid, events.threads))
                    _control(events.trace.events, IOC_ENABLE)
            except OSError as error:
                raise OutputError(
                    f"cannot write the recording: {error.strerror}", remedy=_MORE_ROOM
                ) from None
            self._tracing = True
            undo.pop_all()

    @property
    def descriptors(self) -> list[int]:
        return [] if self.failure else self._events.rings.descriptors

    def service(self) -> None:
        self._events.rings.forget_ended()
        with self._writing():
            self._drain()

    def snapshot(self) -> None:
        was_tracing = self._tracing
        self.pause()
        with self._writing():
            self._drain()
            self._write_snapshots()
        if was_tracing:
            self.resume()

    def pause(self) -> None:
        """Disabling also makes the CPU flush its trace, and the kernel publish the heads."""
        if self._tracing:
            self._tracing = False
            _control(self._events.trace.events, IOC_DISABLE)

    def resume(self) -> None:
        if not self.failure:
            self._tracing = True
            _control(self._events.trace.events, IOC_ENABLE)

    def set_filter_again(self, pid: int) -> bool:
        try:
            if not (places := address_filters.refit(self._filters, pid)):
                return False
            with address_filters.for_kernel(places, pid) as ranges:
                for event in self._events.trace.events:
                    fcntl.ioctl(event.descriptor, IOC_SET_FILTER, bytearray(ranges + b"\0"))
        except (OSError, UsageError):  # the process or the file is gone
            return False
        self._filters = places
        return True

    def reaped(self, pid: int, status: int) -> None:
        """We have no children."""

    def finish(self) -> None:
        events = self._events
        with contextlib.closing(events.rings), contextlib.closing(self._file), self._writing():
            self.pause()
            _control(events.side_band.events, IOC_DISABLE)
            self._drain()
            self._write_snapshots()
            if not self.failure:
                self._file.write(b"".join(self._lost_records()))
                self._file.finish(preamble.features(events))
        self._finished(self.size)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"the recording could not be written to the end ({error.strerror})"
            self.failure = self.failure or Problem("unfinished", message, remedy=_MORE_ROOM)
            self.pause()

    def _drain(self) -> None:
        if self.failure:
            return
        before, drained = self._file.size, set()
        for ring in self._events.rings:
            # The kernel writes the AUX record before it moves this head, so reading the head first
            # puts each chunk after the records that account for it.
            head = 0 if self._plan.overwrites else ring.trace_head()
            ring.take_records(self._write_records)
            if ring.take_trace(head, functools.partial(self._write_trace, ring)):
                drained.add(ring)
        # The kernel disables an event whose ring is full. It may do so just after we have emptied
        # the ring and enabled the event, and then it wakes us again: so enable twice.
        if self._tracing and (restart := drained | self._unsettled):
            _control((e for e in self._events.trace.events if e.ring in restart), IOC_ENABLE)
        self._unsettled = drained
        if self._file.size > before:
            self._file.write(writer.finished_round())

    def _write_records(self, pieces: Pieces) -> None:
        self._file.write(*pieces)
        if self._plan.overwrites:  # these are then what grows
            self.size += sum(map(len, pieces))

    def _write_trace(self, ring: Ring, pieces: Pieces, offset: int) -> None:
        self._file.auxtrace(
            *pieces, offset=offset, reference=read_tsc(), idx=ring.index, tid=ring.tid, cpu=ring.cpu
        )
        self.size += sum(map(len, pieces))

    def _write_snapshots(self) -> None:
        limit = self._plan.options.last
        for ring in self._events.rings if limit and not self.failure else ():
            pieces, offset = ring.newest_trace(limit or 0)
            trace = b"".join(pieces)
            if trace and self._snapshots.get(ring) != (fingerprint := hash((offset, trace))):
                self._snapshots[ring] = fingerprint
                self._write_trace(ring, pieces, offset)

    def _lost_records(self) -> Iterator[bytes]:
        """The kernel reports a loss only when a later record fits, so ask it about the end."""
        for _, attr, events in self._events.kinds:
            for event in events if attr.read_format else ():
                counts = os.read(event.descriptor, 16)
                if any(lost := counts[8:]):
                    who = writer.SampleId(0, 0, cpu=max(event.ring.cpu, 0), id=event.id)
                    yield writer.record(RecordType.LOST_SAMPLES, lost + who.pack())


def _open_on_every_thread(
    job: Job, plan: Plan, expected: int | None
) -> tuple[PerfEvents, set[int]]:
    """A thread that starts meanwhile may inherit all, some or none of them: so start again.

    Also returns the threads that started during the last attempt.
    """
    for attempts_left in reversed(range(_ATTACH_ATTEMPTS)):
        events = PerfEvents.open(job, plan, expected)
        born: set[int] = set()
        with contextlib.suppress(OSError):
            born = set(job.target.threads()) - set(events.threads)
        if not born:
            break
        if attempts_left:
            events.rings.close()
    return events, born


def _control(events: Iterable[Event], request: int) -> None:
    """An ioctl on an event also reaches the copies that children have inherited."""
    for event in events:
        fcntl.ioctl(event.descriptor, request, 0)
