"""A perf.data and a tree of its files, which `perf script` decodes on any machine.

AUX samples become snapshots, and each break in a stream becomes a truncated AUX record. Other
events' samples, the host's name and perf's command line are left out.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator

from ptcap.export._exporter import Request
from ptcap.export.raw import sideband, trace_and_code
from ptcap.reader.build.sideband import switch_record
from ptcap.reader.build.streams import CONTINUOUS
from ptcap.reader.model import Mapping
from ptcap.reader.perfdata import writer
from ptcap.reader.perfdata.event_attr import Flag
from ptcap.reader.perfdata.features import Feature
from ptcap.reader.perfdata.framing import RecordType
from ptcap.reader.perfdata.records import AUX_TRUNCATED, Unparsed
from ptcap.reader.session import layout
from ptcap.reader.session.directory import Session, Stream

CHUNK = 4 << 20  # a multiple of 8, so that no padding lands inside a packet
NO_SWITCHES, TASK_SWITCHES, CPU_WIDE_SWITCHES = 0, 2, 3

# Not the host's name or perf's command line, which may be private.
_FEATURES = (Feature.OSRELEASE, Feature.ARCH, Feature.NRCPUS, Feature.CPUDESC, Feature.CPUID)

Timed = tuple[int, bytes]


def write(request: Request) -> str:
    session = request.session
    pids = trace_and_code.traced_pids(session)
    per_cpu = any(stream.cpu is not None for stream in session.streams)
    windows = any(s.kind != CONTINUOUS for stream in session.streams for s in stream.segments)
    switch_mode = _switch_mode(session) if per_cpu else NO_SWITCHES
    events = [(_attr(session, switch_mode), [1])]
    file = writer.PerfDataWriter(request.path / layout.PERF_DATA, events)
    try:
        config, clock = session.config, session.clock if trace_and_code.is_timed(session) else None
        if clock:
            file.write(writer.time_conv(*clock[:3]))
        file.write(
            writer.auxtrace_info(
                pmu_type=config.pmu_type,
                clock=clock[:3] if clock else None,
                switch_mode=switch_mode,
                snapshot=windows,
                per_cpu=per_cpu,
                tsc_ctc_ratio=(config.tsc_ctc_numerator, config.tsc_ctc_denominator),
                max_nonturbo_ratio=config.nominal_ratio,
                filter=(config.filter or "").encode(errors="surrogateescape"),
            )
        )
        sources = [_history(request, pids), _kernel_changes(session)]
        sources += [_switches(session, cpu, pids) for cpu in session.switches if per_cpu]
        for _, record in heapq.merge(*sources, key=lambda timed: timed[0]):
            file.write(record)
        for idx, stream in enumerate(session.streams):
            _write_stream(file, session, idx, stream)
        with session.sideband() as data:
            features = {bit: body for bit, body in data.features.raw.items() if bit in _FEATURES}
        file.finish(features | writer.event_names(events, "intel_pt//"))
    finally:
        file.close()

    trace_and_code.note_missing_code(request)
    command = f"perf script -i {request.quoted(layout.PERF_DATA)}"
    command += f" --symfs {request.quoted(sideband.ROOT)}"
    if session.kallsyms:
        (request.path / "kcore_dir").mkdir()
        for source in filter(None, map(session.file, layout.KERNEL_FILES)):
            trace_and_code.copy_file(source, request.path / "kcore_dir" / source.name)
        command += f" --kallsyms {request.quoted('kcore_dir/kallsyms')}"
    return f"{command} --itrace=be"


def _switch_mode(session: Session) -> int:
    switches = [s for on_cpu in session.switches.values() for s in on_cpu if s.kind != "start"]
    if not switches:
        return NO_SWITCHES
    return TASK_SWITCHES if switches[0].other_pid is None else CPU_WIDE_SWITCHES


def _attr(session: Session, switch_mode: int) -> bytes:
    config = session.config
    flags = Flag.CONTEXT_SWITCH if switch_mode else 0
    flags |= (0 if config.user else Flag.EXCLUDE_USER) | (
        0 if config.kernel else Flag.EXCLUDE_KERNEL
    )
    return writer.pt_attr(config.pmu_type, config.config, flags)


def _history(request: Request, pids: Collection[int]) -> Iterator[Timed]:
    session, tree = request.session, sideband.Tree(request.path)
    named = {event.tid for event in session.task_events}
    for stream in session.streams:  # perf finds a stream's process through its thread
        if stream.pid and stream.tid and stream.tid not in named:
            yield 0, writer.comm(writer.SampleId(stream.pid, stream.tid), b":%d" % stream.tid)
    timed = trace_and_code.is_timed(session)
    for pid in () if timed else pids:
        trace_and_code.flattened(
            request, pid
        )  # for its note: perf then sees only the last mappings
    for entry in sideband.history(session, pids):
        if isinstance(entry, Mapping):
            yield entry.time, tree.mmap(entry)
        elif timed or entry.kind != "exit":  # without times, perf would forget the thread too soon
            yield entry.time, sideband.task_record(entry)


def _switches(session: Session, cpu: int, pids: Collection[int]) -> Iterator[Timed]:
    for switch in sideband.switches(session, cpu, pids):
        yield switch.time, switch_record(switch, cpu)


def _kernel_changes(session: Session) -> Iterator[Timed]:
    """The records with which perf follows the kernel's changes to its own code."""
    found = []
    with session.sideband() as data:
        for record in data.records(RecordType.KSYMBOL, RecordType.TEXT_POKE):
            if isinstance(record, Unparsed) and session.config.kernel:
                who = writer.SampleId(0, 0, record.sample_id.time or 0)
                body = record.body + who.pack()
                found.append((who.time, writer.record(record.type, body, record.misc)))
    return iter(sorted(found, key=lambda timed: timed[0]))


def _write_stream(file: writer.PerfDataWriter, session: Session, idx: int, stream: Stream) -> None:
    cpu, tid = (-1 if number is None else number for number in (stream.cpu, stream.tid))
    who = writer.SampleId(stream.pid or -1, tid, 0, cpu)
    losses = {p.position for p in session.problems if p.stream == stream.file and p.is_loss}
    for segment in stream.segments:
        step = CHUNK if segment.kind == CONTINUOUS else max(segment.size, 1)
        for start in range(segment.offset, segment.end, step):
            trace = b"".join(
                trace_and_code.read_part(stream.path, range(start, segment.end)[:step])
            )
            file.auxtrace(
                trace, offset=start, reference=segment.reference, idx=idx, tid=tid, cpu=cpu
            )
        broken = segment.kind == CONTINUOUS and (segment.end < stream.size or segment.end in losses)
        file.write(writer.aux(who, segment.offset, segment.size, AUX_TRUNCATED if broken else 0))
