"""Writes file-mode perf.data that perf reads as its own.

Layouts are those of `linux/perf_event.h` and perf's `tools/lib/perf/include/perf/event.h`.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

# PERF_SAMPLE_IP | TID | TIME | CPU | IDENTIFIER: the layout that `SampleId` writes.
SAMPLE_TYPE = 0x10087
ATTR_SIZE = 120  # PERF_ATTR_SIZE_VER6, the largest that every perf since 5.5 reads

_FILE_HEADER = struct.Struct("<8sQQ6Q32s")
_SECTION = struct.Struct("<QQ")
_AUXTRACE = struct.Struct("<IHHQQQIii4x")
_MISC_USER, _MISC_EXEC, _MISC_BUILD_ID = 2, 0x2000, 0x4000
_FEATURE_AUXTRACE = 18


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

    def __init__(self, path: Path, events: Sequence[tuple[bytes, Sequence[int]]]) -> None:
        """`events` are the attrs, all of one size, each with its sample ids."""
        ids, attrs = b"", b""
        for attr, event_ids in events:
            attrs += attr + _SECTION.pack(_FILE_HEADER.size + len(ids), 8 * len(event_ids))
            ids += struct.pack(f"<{len(event_ids)}Q", *event_ids)
        self._attrs = (len(attrs) // len(events), _FILE_HEADER.size + len(ids), len(attrs))
        self._data_offset = _FILE_HEADER.size + len(ids) + len(attrs)
        self._index = bytearray()
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC, 0o644)
        self.size = 0
        try:
            self.write(self._header(0, 0), ids, attrs)
        except OSError:
            self.close()
            raise

    def write(self, *pieces: bytes | memoryview) -> None:
        """Append whole records. If the disk fills, none of them counts as written."""
        end = self.size + os.pwritev(self._fd, pieces, self.size)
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
        self.write(_AUXTRACE.pack(71, 0, _AUXTRACE.size, *fields), *pieces, padding)
        self._index += _SECTION.pack(position, _AUXTRACE.size)

    def finish(self, features: Mapping[int, bytes]) -> None:
        """Write the feature sections, the AUXTRACE index and the header, and close the file."""
        index = struct.pack("<Q", len(self._index) // _SECTION.size) + self._index
        sections = sorted({**features, _FEATURE_AUXTRACE: index}.items())
        data_size = self.size - self._data_offset
        table, position = b"", self.size + _SECTION.size * len(sections)
        for _, body in sections:
            table += _SECTION.pack(position, len(body))
            position += len(body)
        try:
            self.write(table, *(body for _, body in sections))
            os.pwrite(self._fd, self._header(data_size, sum(1 << bit for bit, _ in sections)), 0)
        finally:
            self.close()

    def close(self) -> None:
        """Close the file as it is, less any piece of a record that did not fit on the disk."""
        if self._fd >= 0:
            os.ftruncate(self._fd, self.size)
            os.close(self._fd)
            self._fd = -1

    def _header(self, data_size: int, features: int) -> bytes:
        sections = (*self._attrs, self._data_offset, data_size, 0, 0)
        bitmap = features.to_bytes(32, "little")
        return _FILE_HEADER.pack(b"PERFILE2", _FILE_HEADER.size, *sections, bitmap)


def pt_attr(pmu_type: int, config: int) -> bytes:
    """struct perf_event_attr of a user-mode PT event whose records end in `SampleId`."""
    exclude_kernel, exclude_hv, sample_id_all = 1 << 5, 1 << 6, 1 << 18
    flags = exclude_kernel | exclude_hv | sample_id_all
    attr = struct.pack("<IIQQQQQ", pmu_type, ATTR_SIZE, config, 1, SAMPLE_TYPE, 0, flags)
    return attr.ljust(ATTR_SIZE, b"\0")


def record(kind: int, body: bytes, misc: int = 0) -> bytes:
    """Any record: struct perf_event_header, then `body`."""
    return struct.pack("<IHH", kind, misc, 8 + len(body)) + body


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
        misc, identity = _MISC_BUILD_ID, struct.pack("<B3x20s", len(build_id), build_id)
    else:
        misc, identity = 0, struct.pack("<IIQQ", os.major(device), os.minor(device), inode, 0)
    body = struct.pack("<iiQQQ24sII", who.pid, who.tid, addr, size, pgoff, identity, prot, flags)
    return record(10, body + _padded(filename) + who.pack(), misc | _MISC_USER)


def comm(who: SampleId, name: bytes, *, exec: bool = False) -> bytes:
    """struct perf_record_comm: a thread's name, or with `exec` a new address space."""
    body = struct.pack("<ii", who.pid, who.tid) + _padded(name) + who.pack()
    return record(3, body, _MISC_EXEC if exec else 0)


def fork(child: SampleId, parent_pid: int, parent_tid: int) -> bytes:
    """struct perf_record_fork: a new thread or process."""
    return record(7, _task(child, parent_pid, parent_tid))


def exit(who: SampleId, parent_pid: int) -> bytes:
    """struct perf_record_fork, as PERF_RECORD_EXIT."""
    return record(4, _task(who, parent_pid, parent_pid))


def aux(who: SampleId, offset: int, size: int, flags: int = 0) -> bytes:
    """struct perf_record_aux: trace has landed in the AUX area."""
    return record(11, struct.pack("<QQQ", offset, size, flags) + who.pack())


def itrace_start(who: SampleId) -> bytes:
    """struct perf_record_itrace_start: the thread that a stream begins with."""
    return record(12, struct.pack("<ii", who.pid, who.tid) + who.pack())


def id_index(entries: Iterable[tuple[int, int, int, int]]) -> bytes:
    """struct perf_record_id_index of (id, idx, cpu, tid), in as many records as that takes."""
    packed = [struct.pack("<QQqq", *entry) for entry in entries]
    batches = (packed[start : start + 2000] for start in range(0, len(packed), 2000))
    return b"".join(record(69, struct.pack("<Q", len(b)) + b"".join(b)) for b in batches)


def time_conv(shift: int, mult: int, zero: int) -> bytes:
    """struct perf_record_time_conv: ns = zero + (tsc * mult >> shift)."""
    return record(79, struct.pack("<5Q??6x", shift, mult, zero, 0, 0, True, False))


def finished_round() -> bytes:
    """The end of one pass over all the rings."""
    return record(68, b"")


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
    tsc, noretcomp, mtc, mtc_period, cyc = 1 << 10, 1 << 11, 1 << 9, 15 << 14, 1 << 1
    words = (
        *(pmu_type, *(clock or (0, 0, 0)), clock is not None, tsc, noretcomp, switch_mode),
        *(snapshot, per_cpu, mtc, mtc_period, *tsc_ctc_ratio, cyc, max_nonturbo_ratio, len(filter)),
    )
    tail = (_padded(filter) if filter else b"") + struct.pack("<Q", event_trace)
    return record(70, struct.pack("<I4x17Q", 1, *words) + tail)


def host_features(cpuid: str) -> dict[int, bytes]:
    """The feature sections that describe this machine. `cpuid` is like `GenuineIntel,6,78,3`."""
    host = os.uname()
    cpus = struct.pack("<II", os.sysconf("SC_NPROCESSORS_CONF"), os.sysconf("SC_NPROCESSORS_ONLN"))
    return {4: _string(host.release), 6: _string(host.machine), 7: cpus, 9: _string(cpuid)}


def event_names(events: Sequence[tuple[bytes, Sequence[int]]], *names: str) -> dict[int, bytes]:
    """The feature section that names `events`."""
    body = struct.pack("<II", len(events), len(events[0][0]))
    for (attr, ids), name in zip(events, names, strict=True):
        body += attr + struct.pack("<I", len(ids)) + _string(name)
        body += struct.pack(f"<{len(ids)}Q", *ids)
    return {12: body}


def _task(who: SampleId, parent_pid: int, parent_tid: int) -> bytes:
    return struct.pack("<iiiiQ", who.pid, parent_pid, who.tid, parent_tid, who.time) + who.pack()


def _padded(text: bytes) -> bytes:
    return text + bytes(8 - len(text) % 8)


def _string(text: str) -> bytes:
    padded = _padded(text.encode())
    return struct.pack("<I", len(padded)) + padded
