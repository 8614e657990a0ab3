"""The records with which the direct backend's perf.data begins, as perf's own does."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from ptcap.capture.hardware.direct.perf_events import PerfEvents
from ptcap.capture.hardware.plan import Plan
from ptcap.capture.host import machine
from ptcap.capture.target import procfs
from ptcap.reader.perfdata import writer
from ptcap.reader.perfdata.event_attr import Flag
from ptcap.reader.perfdata.framing import RecordType
from ptcap.reader.perfdata.records import MMAP

_OWN_SWITCHES = 2  # AUXTRACE_INFO's code for PERF_RECORD_SWITCH
_MISC_KERNEL = 1


def create(path: Path, plan: Plan, events: PerfEvents) -> writer.PerfDataWriter:
    """A new file, with what perf needs before it can decode."""
    clock = next(iter(events.rings)).clock()
    info = writer.auxtrace_info(
        pmu_type=plan.pmu.type,
        clock=clock,
        switch_mode=_OWN_SWITCHES if plan.needs_switches else 0,
        snapshot=bool(plan.options.last),
        per_cpu=events.per_cpu,
        tsc_ctc_ratio=plan.pmu.tsc_ctc_ratio,
        max_nonturbo_ratio=plan.pmu.max_nonturbo_ratio,
        filter=os.fsencode(plan.filter_text or ""),
        event_trace=bool(plan.pmu.caps.get("event_trace")),
    )
    index = writer.id_index(
        (event.id, event.ring.index, event.ring.cpu, event.tid)
        for kind in events.kinds
        for event in kind.events
    )
    file = writer.PerfDataWriter(path, _attrs(events))
    try:
        file.write(writer.time_conv(*clock) if clock else b"", index, info)
        if plan.options.kernel:
            file.write(b"".join(_kernel_mappings()))
    except OSError:
        file.close()
        raise
    return file


def process(pid: int, threads: list[int]) -> bytes:
    """What the kernel would have said of a process, had we been recording since it began."""
    records = []
    areas: list[procfs.Area] = []
    for tid in sorted({pid, *threads}, key=lambda tid: tid != pid):
        with contextlib.suppress(OSError):
            records.append(writer.comm(writer.SampleId(pid, tid, cpu=0), procfs.comm(tid)))
            areas = areas or procfs.executable_areas(tid)  # a leader that has exited has none
    records += (
        writer.mmap2(
            writer.SampleId(pid, pid, cpu=0),
            addr=area.start,
            size=area.end - area.start,
            pgoff=area.offset,
            filename=area.name or b"//anon",
            prot=area.prot,
            flags=area.flags,
            device=area.device,
            inode=area.inode,
        )
        for area in areas
    )
    return b"".join(records)


def features(events: PerfEvents) -> dict[int, bytes]:
    names = (kind.name for kind in events.kinds)
    return _host_features() | writer.event_names(_attrs(events), *names)


@functools.cache
def _host_features() -> dict[int, bytes]:
    cpu = machine.cpu()
    cpuid = ",".join(cpu.get(key, "0") for key in ("vendor_id", "cpu family", "model", "stepping"))
    return writer.host_features(cpuid)


def _attrs(events: PerfEvents) -> list[tuple[bytes, list[int]]]:
    """Less two bits that change no record's layout, but make an older perf refuse the file."""
    return [
        (
            attr._replace(read_format=0, flags=attr.flags & ~Flag.BUILD_ID).pack(),
            [event.id for event in opened],
        )
        for _, attr, opened in events.kinds
    ]


def _kernel_mappings() -> Iterator[bytes]:
    from ptcap.capture.hardware.watch.kernel_code import Kernel

    for index, (name, start, size) in enumerate(Kernel().texts):
        # The first mapping's offset is the address of the symbol in its name.
        body = MMAP.pack(-1, 0, start, size, 0 if index else start)
        body += name + bytes(8 - len(name) % 8) + writer.SampleId(0, 0, cpu=0).pack()
        yield writer.record(RecordType.MMAP, body, _MISC_KERNEL)
