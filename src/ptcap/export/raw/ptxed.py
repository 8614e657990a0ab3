"""Trace and side-band files for libipt's ptxed and ptdump, and their options."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator

from ptcap.export._exporter import Request
from ptcap.export.raw import sideband, trace_and_code, way_back
from ptcap.reader.build.sideband import switch_record
from ptcap.reader.model import Mapping
from ptcap.reader.perfdata import writer
from ptcap.reader.session import layout
from ptcap.reader.session.directory import Session, Stream
from ptcap.reader.session.tasks import TaskEvent

SHARED = "tasks.pevent"


def write(request: Request) -> str:
    session = request.session
    traces = trace_and_code.write_pieces(request)
    tree = sideband.Tree(request.path)
    timed = trace_and_code.is_timed(session)
    pids = trace_and_code.traced_pids(session)
    shared = _options(request, timed)
    execs: dict[int, list[TaskEvent]] = {}
    if timed and any(stream.cpu is not None for stream in traces):
        _write_records(request, SHARED, _shared(session, pids, tree, execs))

    for stream in traces:
        if timed and stream.cpu is not None:
            primary = f"{trace_and_code.stem(stream)}.pevent"
            _write_records(request, primary, _of_cpu(session, stream.cpu, pids, execs))
            others = {SHARED, *(f"cpu{cpu}.pevent" for cpu in execs)} - {primary}
        else:
            pid = _pid_of(request, stream, pids)
            primary, others = f"pid{pid}.pevent", set()
            _write_records(request, primary, _of_process(request, pid, tree, timed))
        lines = [*shared, f"--pevent:primary {primary}"]
        lines += [f"--pevent:secondary {name}" for name in sorted(others)]
        (request.path / f"{trace_and_code.stem(stream)}.options").write_text(
            "\n".join(lines) + "\n"
        )
    for cpu in execs:  # on CPUs that have no trace
        _write_records(request, f"cpu{cpu}.pevent", _of_cpu(session, cpu, pids, execs))

    kernel = {kcore: "kcore"} if (kcore := session.file(layout.KCORE)) else {}
    places = {stream: [(name, 0) for name in names] for stream, names in traces.items()}
    way_back.write(request, places, tree.copies | kernel)
    trace_and_code.note_missing_code(request)
    stream = max(traces, key=lambda stream: stream.size)
    options, trace = f"$(cat {trace_and_code.stem(stream)}.options)", traces[stream][0]
    request.notes.append(f"for the packets: ptdump {options} {trace}")
    return f"cd {request.quoted()} && ptxed {options} --event:tick --pt {trace}"


def _options(request: Request, timed: bool) -> list[str]:
    """In the order that ptxed needs: each side-band file is read with the options before it."""
    session = request.session
    cpu, clock, config = session.cpu, session.clock, session.config
    options = []
    if cpu and cpu.vendor == "GenuineIntel":
        options.append(f"--cpu {cpu.family}/{cpu.model}/{cpu.stepping}")
    if timed and clock:
        options += [
            f"--pevent:time-shift {clock.shift}",
            f"--pevent:time-mult {clock.mult}",
            f"--pevent:time-zero {clock.zero}",
        ]
    if config.tsc_ctc_numerator and config.tsc_ctc_denominator:
        options.append(f"--cpuid-0x15.ebx {config.tsc_ctc_numerator}")
        options.append(f"--cpuid-0x15.eax {config.tsc_ctc_denominator}")
    if config.nominal_ratio:
        options.append(f"--nom-freq {config.nominal_ratio}")
    if config.mtc:
        options.append(f"--mtc-freq {config.mtc_period}")
    options += [
        f"--pevent:sample-type {writer.SAMPLE_TYPE:#x}",
        f"--pevent:sysroot {sideband.ROOT}",
    ]
    if config.kernel:
        options.append("--pevent:kernel-start 0xffff800000000000")
    if kcore := session.file(layout.KCORE):
        trace_and_code.copy_file(kcore, request.path / "kcore")
        options.append("--pevent:kcore kcore")
    return options


def _write_records(request: Request, name: str, records: Iterable[bytes]) -> None:
    if not (request.path / name).exists():
        with (request.path / name).open("wb") as file:
            file.writelines(records)


def _pid_of(request: Request, stream: Stream, pids: set[int]) -> int:
    """The one process whose memory a stream is decoded against."""
    if stream.pid:
        return stream.pid
    if len(pids) > 1:
        request.notes.append(
            f"{stream.file} has no times to tell its processes apart, and is decoded as the first; "
            "record with --pt tsc=1"
        )
    started = request.session.switches.get(-1 if stream.cpu is None else stream.cpu, [])
    return next((switch.pid for switch in started if switch.pid in pids), min(pids, default=0))


def _of_process(request: Request, pid: int, tree: sideband.Tree, timed: bool) -> Iterator[bytes]:
    """One process's memory, complete in itself."""
    yield writer.itrace_start(writer.SampleId(pid, pid))
    if not timed:
        yield from (
            tree.mmap(m._replace(pid=pid, time=0)) for m in trace_and_code.flattened(request, pid)
        )
        return
    for time, mapping in request.session.mapping_changes(pid)[1:]:
        if mapping is None:
            yield writer.comm(writer.SampleId(pid, pid, time), b"exec", exec=True)
        elif mapping.executable:
            yield tree.mmap(mapping._replace(pid=pid, time=time))


def _shared(
    session: Session, pids: set[int], tree: sideband.Tree, execs: dict[int, list[TaskEvent]]
) -> Iterator[bytes]:
    """Forks and mappings. ptxed follows an exec only on its CPU, so those go to `execs`."""
    arrivals: dict[int, list[tuple[int, int]]] = {}
    for cpu, switches in session.switches.items():
        for switch in switches:
            if switch.kind != "out" and switch.pid in pids:
                arrivals.setdefault(switch.tid, []).append((switch.time, cpu))
    for times in arrivals.values():
        times.sort()
    for entry in sideband.history(session, pids):
        if isinstance(entry, Mapping):
            if entry.executable:
                yield tree.mmap(entry)
        elif entry.kind == "exec" and (times := arrivals.get(entry.tid, [])):
            place = bisect.bisect_right(times, entry.time, key=lambda arrival: arrival[0])
            execs.setdefault(times[max(place - 1, 0)][1], []).append(entry)
        elif entry.kind in ("fork", "exec"):
            yield sideband.task_record(entry)


def _of_cpu(
    session: Session, cpu: int, pids: set[int], execs: dict[int, list[TaskEvent]]
) -> Iterator[bytes]:
    timed = [(s.time, switch_record(s, cpu)) for s in sideband.switches(session, cpu, pids)]
    timed += [(event.time, sideband.task_record(event)) for event in execs.get(cpu, [])]
    for _, record in sorted(timed, key=lambda pair: pair[0]):
        yield record
