"""The trace of each run of a fork server, from one event that every child inherits.

The kernel copies every inherited event at each fork, so the server is kept to one CPU and has one
ring. Its children share an address space's layout, and returns are not compressed: so the trace
needs no times, and no record of which thread ran when.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
from collections.abc import Collection, Iterator, Sequence

from ptcap.capture.hardware.pt_config import configure
from ptcap.capture.hardware.ring_sizes import MIB, Demand, Sizes
from ptcap.capture.hardware.rings import MapError, Pieces, Rings
from ptcap.capture.hardware.watch.event_copies import SwapGuard
from ptcap.capture.host import locked_memory, probes
from ptcap.capture.host.backend_choice import with_way_out
from ptcap.capture.host.diagnosis import explain_open_failure
from ptcap.capture.host.perf_event import (
    FORMAT_TIMES,
    IOC_DISABLE,
    IOC_ENABLE,
    IOC_SET_FILTER,
    PERF_COUNT_SW_DUMMY,
    PERF_TYPE_SOFTWARE,
)
from ptcap.capture.host.pmu import Pmu
from ptcap.capture.options import Options
from ptcap.capture.target import procfs
from ptcap.reader.perfdata.event_attr import EventAttr, Flag
from ptcap.reader.perfdata.framing import HEADER, RecordType
from ptcap.reader.perfdata.records import AUX_PARTIAL, AUX_TRUNCATED, MISC_COMM_EXEC

LONGEST_TRACE = 64 * MIB  # of one run: some 400 million branches

_OPTIONS = Options(preset="coverage")
_LARGEST_RECORD = 4200  # an MMAP2 with the longest path
_AUX, _TIMES = struct.Struct("<8xQQQ"), struct.Struct("<8xQQ")
_INODE, _FILENAME = struct.Struct("<48xQ"), 72  # in an MMAP2


class RunTraces:
    """Raises PtcapError. The server must be idle, with no child."""

    def __init__(self, pid: int, wanted: Sequence[range], files: Collection[procfs.Area]) -> None:
        """The trace has at least the addresses that are `wanted`, which lie in these `files`."""
        self._inodes, self._names = {f.inode for f in files}, {f.name for f in files}
        self._trace, self._records = bytearray(), bytearray()
        self._is_cut = False
        self._offset = 0  # of the run's trace, in all that the ring has had
        self._untraced_ns = 0
        self._stops_at_exec = probes.kernel_accepts(flags=Flag.REMOVE_ON_EXEC)
        pmu, demand = Pmu.read(), Demand(1, 0, None, None, 0, 0)
        with contextlib.ExitStack() as stack:
            try:
                cpu = _confine(pid)
                # Or a child would take the event itself with it, when it exits or execs.
                stack.callback(SwapGuard([pid]).close)
                with locked_memory.whole_budget():
                    for sizes in demand.choices():
                        with contextlib.suppress(MapError):
                            stack.callback(self._open(pmu, (pid, cpu), sizes).close)
                            break
                    else:
                        raise with_way_out(demand.refusal())
            except OSError as error:
                raise with_way_out(explain_open_failure(error.errno or 0, pid=pid)) from None
            self.filters = self._filter(cover(wanted, pmu.address_filters))
            """What the CPU traces. Empty if that is everything."""
            self.close = stack.pop_all().close

    def begin(self) -> None:
        """This also reaches the children's copies, and any that a full ring has disabled."""
        fcntl.ioctl(self.descriptor, IOC_ENABLE, 0)

    def drain(self) -> None:
        """Empty the rings. The kernel may not say so if one is full, so that is seen to here."""
        ring, trace, records = self._ring, len(self._trace), len(self._records)
        for _ in range(2):  # the second takes what came before the kernel knew of the room
            ring.take_trace(ring.trace_head(), self._keep_trace)
            ring.take_records(self._keep_records)
        if (
            len(self._trace) - trace >= self._sizes.aux - 1
            or len(self._records) - records > self._sizes.data - _LARGEST_RECORD
        ):
            self._is_cut = True

    def finish(self) -> tuple[bytearray, bool]:
        """The run's trace, and whether it has all that ran of the wanted code.

        A persistent child may still be running: only disabling makes the CPU give up its trace.
        """
        fcntl.ioctl(self.descriptor, IOC_DISABLE, 0)
        self.drain()
        # They differ where a task has moved to another CPU, or another recording has had the PMU.
        enabled, running = _TIMES.unpack(os.read(self.descriptor, _TIMES.size))
        has_strayed, self._untraced_ns = enabled - running > self._untraced_ns, enabled - running
        for kind, misc, record in _split(self._records):
            if kind == RecordType.AUX:
                offset, size, flags = _AUX.unpack_from(record)
                if flags & (AUX_TRUNCATED | AUX_PARTIAL):  # what follows would decode wrongly
                    del self._trace[max(offset + size - self._offset, 0) :]
                    self._is_cut = True
            elif kind == RecordType.MMAP2:
                has_strayed |= self._is_wanted(record)
            elif kind == RecordType.COMM:
                has_strayed |= bool(misc & MISC_COMM_EXEC)
        result = self._trace, not (self._is_cut or has_strayed)
        self._trace, self._records, self._is_cut = bytearray(), bytearray(), False
        return result

    def _open(self, pmu: Pmu, slot: tuple[int, int], sizes: Sizes) -> Rings:
        shared = Flag.INHERIT | Flag.USER_ONLY
        flags = shared | Flag.DISABLED | (Flag.EXCLUDE_GUEST if pmu.shared_with_guests else 0)
        watch = shared | Flag.MMAP | Flag.MMAP2
        if self._stops_at_exec:  # another program may lie at the same addresses
            flags |= Flag.REMOVE_ON_EXEC
        else:
            watch |= Flag.COMM | Flag.COMM_EXEC
        trace = EventAttr(pmu.type, configure(pmu, _OPTIONS).bits, 1, 0, FORMAT_TIMES, flags)
        rings = Rings([slot[1]], lambda _: sizes)
        try:
            self.descriptor, self._ring = rings.open(
                trace._replace(aux_watermark=sizes.aux // 4), slot
            )
            rings.open(EventAttr(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_DUMMY, 1, flags=watch), slot)
        except OSError:
            rings.close()
            raise
        self._sizes = sizes
        return rings

    def _filter(self, spans: list[range]) -> list[range]:
        """By address, since the kernel finds no file on overlayfs. Old kernels refuse that."""
        text = ",".join(f"filter {span.start:#x}/{len(span):#x}" for span in spans)
        with contextlib.suppress(OSError):
            if spans:
                fcntl.ioctl(self.descriptor, IOC_SET_FILTER, bytearray(f"{text}\0".encode()))
            return spans
        return []

    def _keep_trace(self, pieces: Pieces, offset: int) -> None:
        self._offset = self._offset if self._trace else offset
        for piece in pieces:
            self._is_cut |= len(self._trace) + len(piece) > LONGEST_TRACE
            if not self._is_cut:
                self._trace += piece

    def _keep_records(self, pieces: Pieces) -> None:
        for piece in pieces:
            self._records += piece

    def _is_wanted(self, mapping: bytearray) -> bool:
        """Whether this maps one of the files anew, which the filters and the decoder will miss."""
        name = bytes(mapping[_FILENAME:].partition(b"\0")[0])
        return _INODE.unpack_from(mapping)[0] in self._inodes or name in self._names


def cover(spans: Sequence[range], most: int) -> list[range]:
    """At most so many ranges that hold all the spans, and as little else as can be."""
    ranges: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        if ranges and span.start <= ranges[-1].stop:
            span = range(ranges[-1].start, max(ranges.pop().stop, span.stop))
        ranges.append(span)
    while len(ranges) > max(most, 1):
        at = min(range(1, len(ranges)), key=lambda at: ranges[at].start - ranges[at - 1].stop)
        ranges[at - 1 : at + 1] = [range(ranges[at - 1].start, ranges[at].stop)]
    return ranges[:most]


def _confine(pid: int) -> int:
    allowed, cpu = os.sched_getaffinity(pid), procfs.current_cpu(pid)
    cpu = cpu if cpu in allowed else min(allowed)
    os.sched_setaffinity(pid, [cpu])
    return cpu


def _split(records: bytearray) -> Iterator[tuple[int, int, bytearray]]:
    at = 0
    while at < len(records):
        kind, misc, size = HEADER.unpack_from(records, at)
        yield kind, misc, records[at : at + size]
        at += size or len(records)
