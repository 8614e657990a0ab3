"""Writes file-mode perf.data that perf reads as its own.

Layouts are those of `linux/perf_event.h` and perf's `tools/lib/perf/include/perf/event.h`.
"""

import os
import struct
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ptcap.reader.perfdata import records, settings
from ptcap.reader.perfdata.attrs import Field
from ptcap.reader.perfdata.event_attr import EventAttr, Flag
from ptcap.reader.perfdata.features import Feature
from ptcap.reader.perfdata.file import FILE_HEADER, MAGIC, SECTION
from ptcap.reader.perfdata.framing import HEADER, U32, U64, RecordType

# The layout that `SampleId` writes.
SAMPLE_TYPE = Field.IP | Field.TID | Field.TIME | Field.CPU | Field.IDENTIFIER


class SampleId(NamedTuple):
    """struct sample_id, the trailer of each kernel record, as `SAMPLE_TYPE` selects it."""

    pid: int
    tid: int
    time: int = 0
    cpu: int = -1
    id: int = 0

    def pack(self) -> bytes:
        return struct.pack("<iiQi4xQ", *self)


class PerfDataWriter:
    """A perf.data in the making. Until `finish`, it reads as unfinished, like a killed perf's."""

    def __init__(
        self, path: Path, events: Sequence[tuple[bytes, Sequence[int]]], *, gather: int = 0
    ) -> None:
        """`events` are the attrs, all of one size, each with its sample ids.

        Up to `gather` bytes of records wait for a `flush`.
        """
        ids, attrs = b"", b""
        for attr, event_ids in events:
            attrs += attr + SECTION.pack(FILE_HEADER.size + len(ids), 8 * len(event_ids))
            ids += struct.pack(f"<{len(event_ids)}Q", *event_ids)
        self._attrs = (len(attrs) // len(events), FILE_HEADER.size + len(ids), len(attrs))
        self._data_offset = FILE_HEADER.size + len(ids) + len(attrs)
        self._index = bytearray()
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC, 0o644)
        self._gathered, self._most_gathered = bytearray(), gather
        self.size = 0
        try:
            self.flush(self._header(0, 0), ids, attrs)
        except OSError:
            self.close()
            raise

    def write(self, *pieces: bytes | memoryview) -> None:
        """Append whole records. If the disk fills, none of them counts as written."""
        if len(self._gathered) + (size := sum(map(len, pieces))) > self._most_gathered:
            self.flush(*pieces)
        else:
            self._gathered += b"".join(pieces)
            self.size += size

    def flush(self, *pieces: bytes | memoryview) -> None:
        """Write what has been gathered, and then these."""
        if self._gathered:
            pieces, self._gathered = (bytes(self._gathered), *pieces), bytearray()
            self.size -= len(pieces[0])
        end = self.size + (os.pwritev(self._fd, pieces, self.size) if pieces else 0)
        if end < self.size + sum(map(len, pieces)):
            rest = memoryview(b"".join(pieces))[end - self.size :]
            while rest:  # a short write is followed by the error that explains it
                written = os.pwrite(self._fd, rest, end)
                end, rest = end + written, rest[written:]
        self.size = end

    def auxtrace(
        self, *pieces: bytes | memoryview, offset: int, reference: int, idx: int, tid: int, cpu: int
    ) -> None:
        """Append trace bytes that belong at `offset` of queue `idx`, padded to 8 as perf does."""
        size, position = sum(map(len, pieces)), self.size
        padding = bytes(-size % 8)
        fields = (size + len(padding), offset, reference, idx, tid, cpu)
        head = record(RecordType.AUXTRACE, records.AUXTRACE.pack(*fields))
        self.write(head, *pieces, padding)
        self._index += SECTION.pack(position, len(head))

    def align_next_trace(self, offset: int, modulus: int) -> None:
        """Have the next `auxtrace` put its bytes at `offset`, modulo that, by an empty index."""
        taken = 2 * HEADER.size + U64.size + records.AUXTRACE.size
        self.write(
            record(RecordType.ID_INDEX, bytes(U64.size + (offset - self.size - taken) % modulus))
        )

    def finish(self, features: Mapping[int, bytes]) -> None:
        """Write the feature sections, the AUXTRACE index and the header, and close the file."""
        self.flush()
        index = U64.pack(len(self._index) // SECTION.size) + self._index
        sections = sorted({**features, Feature.AUXTRACE: index}.items())
        data_size = self.size - self._data_offset
        table, position = b"", self.size + SECTION.size * len(sections)
        for _, body in sections:
            table += SECTION.pack(position, len(body))
            position += len(body)
        try:
            self.flush(table, *(body for _, body in sections))
            os.pwrite(self._fd, self._header(data_size, sum(1 << bit for bit, _ in sections)), 0)
        except BaseException:
            self.size = self._data_offset + data_size  # or the sections would be read as records
            raise
        finally:
            self.close()

    def close(self) -> None:
        """Close the file as it is, less any piece of a record that did not fit on the disk."""
        if self._fd >= 0:
            os.ftruncate(self._fd, self.size - len(self._gathered))
            os.close(self._fd)
            self._fd = -1

    def _header(self, data_size: int, features: int) -> bytes:
        sections = (*self._attrs, self._data_offset, data_size)
        bitmap = features.to_bytes(32, "little")
        return FILE_HEADER.pack(MAGIC, FILE_HEADER.size, *sections, bitmap)


def pt_attr(pmu_type: int, config: int, flags: int = Flag.USER_ONLY) -> bytes:
    """struct perf_event_attr of a PT event whose records end in `SampleId`."""
    return EventAttr(pmu_type, config, 1, SAMPLE_TYPE, flags=flags | Flag.SAMPLE_ID_ALL).pack()


def record(kind: int, body: bytes, misc: int = 0) -> bytes:
    """Any record: struct perf_event_header, then `body`."""
    return HEADER.pack(kind, misc, HEADER.size + len(body)) + body


def mmap2(
    who: SampleId,
    *,
    addr: int,
    size: int,
    pgoff: int,
    filename: bytes,
    prot: int = 5,
    flags: int = 2,
    device: int = 0,
    inode: int = 0,
    build_id: bytes | None = None,
) -> bytes:
    """struct perf_record_mmap2. It names the file by `build_id` if there is one, else by inode."""
    if build_id:
        misc, identity = records.MISC_MMAP_BUILD_ID, struct.pack("<B3x20s", len(build_id), build_id)
    else:
        misc, identity = 0, records.INODE.pack(os.major(device), os.minor(device), inode, 0)
    body = records.MMAP2.pack(who.pid, who.tid, addr, size, pgoff, identity, prot, flags)
    return record(RecordType.MMAP2, body + _padded(filename) + who.pack(), misc | records.MISC_USER)


def comm(who: SampleId, name: bytes, *, exec: bool = False) -> bytes:
    """struct perf_record_comm: a thread's name, or with `exec` a new address space."""
    body = records.TASK_ID.pack(who.pid, who.tid) + _padded(name) + who.pack()
    return record(RecordType.COMM, body, records.MISC_COMM_EXEC if exec else 0)


def fork(child: SampleId, parent_pid: int, parent_tid: int, *, found: bool = False) -> bytes:
    """struct perf_record_fork: a new thread or process, or one that was `found` running."""
    misc = records.MISC_FORK_EXEC if found else 0
    return record(RecordType.FORK, _task(child, parent_pid, parent_tid), misc)


def exit(who: SampleId, parent_pid: int) -> bytes:
    """struct perf_record_fork, as PERF_RECORD_EXIT."""
    return record(RecordType.EXIT, _task(who, parent_pid, parent_pid))


def aux(who: SampleId, offset: int, size: int, flags: int = 0) -> bytes:
    """struct perf_record_aux: trace has landed in the AUX area."""
    return record(RecordType.AUX, records.AUX.pack(offset, size, flags) + who.pack())


def itrace_start(who: SampleId) -> bytes:
    """struct perf_record_itrace_start: the thread that a stream begins with."""
    return record(RecordType.ITRACE_START, records.TASK_ID.pack(who.pid, who.tid) + who.pack())


def id_index(entries: Iterable[tuple[int, int, int, int]]) -> bytes:
    """struct perf_record_id_index of (id, idx, cpu, tid), in as many records as that takes."""
    packed = [struct.pack("<QQqq", *entry) for entry in entries]
    batches = (packed[start : start + 2000] for start in range(0, len(packed), 2000))
    return b"".join(record(RecordType.ID_INDEX, U64.pack(len(b)) + b"".join(b)) for b in batches)


def time_conv(shift: int, mult: int, zero: int) -> bytes:
    """struct perf_record_time_conv: ns = zero + (tsc * mult >> shift)."""
    return record(
        RecordType.TIME_CONV, struct.pack("<5Q??6x", shift, mult, zero, 0, 0, True, False)
    )


def finished_round() -> bytes:
    """The end of one pass over all the rings."""
    return record(RecordType.FINISHED_ROUND, b"")


def auxtrace_info(
    *,
    pmu_type: int,
    clock: tuple[int, int, int] | None,
    switch_mode: int = 0,
    snapshot: bool = False,
    per_cpu: bool = False,
    tsc_ctc_ratio: tuple[int, int] = (0, 0),
    max_nonturbo_ratio: int = 0,
    filter: bytes = b"",
    event_trace: bool = False,
) -> bytes:
    """struct perf_record_auxtrace_info for Intel PT. `clock` is as for `time_conv`."""
    info = settings.PT_INFO.pack(
        *(pmu_type, *(clock or (0, 0, 0)), clock is not None, settings.TSC, settings.NORETCOMP),
        *(switch_mode, snapshot, per_cpu, settings.MTC, 0xF << settings.MTC_PERIOD_SHIFT),
        *(*tsc_ctc_ratio, settings.CYC, max_nonturbo_ratio, len(filter)),
    )
    tail = (_padded(filter) if filter else b"") + U64.pack(event_trace)
    return record(RecordType.AUXTRACE_INFO, U64.pack(records.AUXTRACE_INTEL_PT) + info + tail)


def host_features(cpuid: str) -> dict[int, bytes]:
    """The feature sections that describe this machine. `cpuid` is like `GenuineIntel,6,78,3`."""
    host = os.uname()
    cpus = struct.pack("<II", os.sysconf("SC_NPROCESSORS_CONF"), os.sysconf("SC_NPROCESSORS_ONLN"))
    return {
        Feature.OSRELEASE: _string(host.release),
        Feature.ARCH: _string(host.machine),
        Feature.NRCPUS: cpus,
        Feature.CPUID: _string(cpuid),
    }


def event_names(events: Sequence[tuple[bytes, Sequence[int]]], *names: str) -> dict[int, bytes]:
    """The feature section that names `events`."""
    body = struct.pack("<II", len(events), len(events[0][0]))
    for (attr, ids), name in zip(events, names, strict=True):
        body += attr + U32.pack(len(ids)) + _string(name)
        body += struct.pack(f"<{len(ids)}Q", *ids)
    return {Feature.EVENT_DESC: body}


def _task(who: SampleId, parent_pid: int, parent_tid: int) -> bytes:
    return records.TASK.pack(who.pid, parent_pid, who.tid, parent_tid, who.time) + who.pack()


def _padded(text: bytes) -> bytes:
    return text + bytes(8 - len(text) % 8)


def _string(text: str) -> bytes:
    padded = _padded(os.fsencode(text))
    return U32.pack(len(padded)) + padded
