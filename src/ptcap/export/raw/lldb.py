"""A bundle for lldb's `trace load`.

Generated code is wrapped in an ELF file, and code that was patched in place goes into a copy of its
module. A break in a stream is marked with an overflow packet. lldb refuses a CPU that its libipt
does not know, so `cpuInfo` may name another.
"""

from __future__ import annotations

import json
import shlex
import struct
from collections.abc import Iterator
from typing import Any

from ptcap.errors import SessionError
from ptcap.export._exporter import Request
from ptcap.export.raw import sideband, trace_and_code, way_back
from ptcap.export.raw.lldb_modules import Modules
from ptcap.reader.model import Cpu
from ptcap.reader.perfdata.framing import RecordType
from ptcap.reader.perfdata.records import MISC_SWITCH_OUT
from ptcap.reader.session.directory import Session, Stream

DESCRIPTION = "trace.json"
# A bundle has one file for each stream. At a break, padding ends any packet that was cut, and an
# overflow packet tells lldb that trace is missing.
BREAK = bytes(16) + b"\x02\xf3"
# perf_event_header, the other pid and tid, and a trailer of pid, tid and time
SWITCH = struct.Struct("<IHHiiiiQ")

INTEL = "GenuineIntel"
KNOWN_MODELS = bytes.fromhex(
    "3d474e4f55565c5e5f666a6c7a7d7e868c8d8e8f96979a9c9ea5a6a7a8bf"
)  # 2.0.5
FEWEST_ERRATA = Cpu(INTEL, 6, 0x7A, 0)  # Goldmont Plus: one, which concerns only overflows
NEWEST_KNOWN = Cpu(INTEL, 6, 0x97, 0)


def write(request: Request) -> str:
    session = request.session
    pids = trace_and_code.traced_pids(session)
    threads = {thread.tid: thread.pid for thread in session.threads if thread.pid in pids}
    bundle: dict[str, Any] = {"type": "intel-pt", "cpuInfo": _cpu(request)._asdict()}
    clock = session.clock if session.config.tsc else None
    if clock:
        conversion = {"timeMult": clock.mult, "timeShift": clock.shift, "timeZero": str(clock.zero)}
        bundle["tscPerfZeroConversion"] = conversion

    described: dict[int, list[dict[str, object]]] = {}
    places: way_back.Places = {}
    if streams := _by_thread(session, threads):
        for tid, own in streams.items():
            thread = {"tid": tid, "iptTrace": _write_trace(request, own, places)}
            described.setdefault(threads.get(tid, tid), []).append(thread)
    else:
        bundle["cpus"] = _cpus(request, pids, places)
        for tid, pid in threads.items():
            described.setdefault(pid, []).append({"tid": tid})
    modules = Modules(request.path)
    bundle["processes"] = [
        {
            "pid": pid,
            "triple": "x86_64-*-linux",
            "threads": described[pid],
            "modules": modules.describe(pid, trace_and_code.flattened(request, pid)),
        }
        for pid in described
    ]
    (request.path / DESCRIPTION).write_text(json.dumps(bundle, indent=1) + "\n")
    way_back.write(request, places, modules.copies, DESCRIPTION)

    trace_and_code.note_missing_code(request)
    if session.config.kernel:
        request.notes.append(
            "a bundle of processes cannot hold the kernel, so its code is left out"
        )
    if session.times == "inflated" and clock:
        request.notes.append("times in a software trace include the overhead of tracing")
    request.notes.append("it needs an lldb with the intel-pt plug-in, such as Debian's lldb-22")
    load = shlex.quote(f"trace load {DESCRIPTION}")
    return f"cd {request.quoted()} && lldb -o {load} -o 'thread trace dump instructions'"


def _cpu(request: Request) -> Cpu:
    """lldb refuses any CPU whose errata its libipt does not know."""
    cpu = request.session.cpu
    if not cpu or cpu.vendor != INTEL:
        return FEWEST_ERRATA
    if cpu.family == 6 and cpu.model in KNOWN_MODELS:
        return cpu
    request.notes.append(
        f"cpuInfo names Alder Lake, as libipt 2.0 refuses family {cpu.family}, model {cpu.model}"
    )
    return NEWEST_KNOWN


def _by_thread(session: Session, threads: dict[int, int]) -> dict[int, list[Stream]]:
    """Each thread's streams, if no stream mixes threads."""
    if len(session.streams) == len(threads) == 1 and session.streams[0].cpu is not None:
        return dict.fromkeys(threads, session.streams)
    streams: dict[int, list[Stream]] = {}
    for stream in session.streams:
        if stream.tid is not None:
            streams.setdefault(stream.tid, []).append(stream)
    return streams


def _write_trace(request: Request, streams: list[Stream], places: way_back.Places) -> str:
    name = f"{trace_and_code.stem(streams[0])}.pt"
    with (request.path / name).open("xb") as file:
        for stream in streams:
            for piece in trace_and_code.pieces(stream):
                file.write(BREAK if file.tell() else b"")
                places.setdefault(stream, []).append((name, file.tell()))
                trace_and_code.write_piece(stream, piece, file)
    return name


def _cpus(request: Request, pids: set[int], places: way_back.Places) -> list[dict[str, object]]:
    session = request.session
    switched = any(s.kind != "start" for on_cpu in session.switches.values() for s in on_cpu)
    if not (trace_and_code.is_timed(session) and switched):
        raise SessionError(
            f"lldb needs times and thread switches to share out a CPU's trace, and {session.path} "
            "lacks them",
            remedy="record with --pt tsc=1, or with --per-thread",
        )
    cpus: list[dict[str, object]] = []
    for stream in session.streams:
        name = f"{trace_and_code.stem(stream)}.switches"
        with (request.path / name).open("xb") as file:
            file.writelines(_switches(session, stream.cpu or 0, pids))
        trace = _write_trace(request, [stream], places)
        cpus.append({"id": stream.cpu, "iptTrace": trace, "contextSwitchTrace": name})
    return cpus


def _switches(session: Session, cpu: int, pids: set[int]) -> Iterator[bytes]:
    """lldb reads only the CPU-wide kind of record, and their times must strictly rise."""
    time, running = 0, None
    for switch in sideband.switches(session, cpu, pids):
        out = switch.kind == "out"
        if not switch.pid or (switch.tid == running and not out):
            continue
        time, running = max(time + 1, switch.time), None if out else switch.tid
        header = RecordType.SWITCH_CPU_WIDE, MISC_SWITCH_OUT if out else 0, SWITCH.size
        yield SWITCH.pack(*header, 0, 0, switch.pid, switch.tid, time)
