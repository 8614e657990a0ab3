"""Traces, and each process's code as a page dump, for libxdc and iptr."""

from __future__ import annotations

from ptcap.errors import SessionError
from ptcap.export._exporter import Request
from ptcap.export.raw import trace_and_code
from ptcap.reader.model import Mapping
from ptcap.reader.perfdata.framing import U64

PAGE = 4096


def write(request: Request) -> str:
    session, config = request.session, request.session.config
    faults = ["timing packets"] * (config.tsc or config.mtc or config.cyc)
    faults += ["compressed returns"] * (not config.noretcomp)
    if faults:
        raise SessionError(
            f"{session.path} has {' and '.join(faults)}, which libxdc cannot read",
            remedy="record with --preset coverage",
        )
    traces = trace_and_code.write_pieces(request)
    spans = {}
    for pid in sorted(trace_and_code.traced_pids(session)):
        if mappings := trace_and_code.flattened(request, pid):
            _write_pages(request, f"pid{pid}", mappings)
            spans[pid] = mappings[0].addr, mappings[-1].end
    if not spans:
        raise SessionError(
            f"{session.path} has none of the code that ran", remedy="see `ptcap info` for the cause"
        )

    # A thread's trace belongs to its process, and a CPU's may belong to any.
    jobs = [
        f"{start:x} {end:x} pid{pid} {name}"
        for stream in sorted(traces, key=lambda stream: -stream.size)
        for pid, (start, end) in spans.items()
        if stream.pid in (None, pid)
        for name in traces[stream]
    ]
    (request.path / "traces.txt").write_text("".join(f"{job}\n" for job in jobs))
    if len(spans) > 1 and any(stream.cpu is not None for stream in traces):
        request.notes.append("a CPU's trace mixes processes, which libxdc cannot tell apart")
    trace_and_code.note_missing_code(request)
    request.notes.append(
        "libxdc reports a page fault at AVX-512 code; keep glibc from it by recording with "
        "GLIBC_TUNABLES=glibc.cpu.hwcaps=-AVX512F,-AVX512VL"
    )
    request.notes.append("tester_static is built from libxdc's source by `make tester_static`")
    return f"cd {request.quoted()} && tester_static $(head -n 1 traces.txt) 0 trace"


def _write_pages(request: Request, name: str, mappings: list[Mapping]) -> None:
    """The mappings are in order, and two may share a page."""
    with (
        (request.path / f"{name}.addr").open("wb") as addresses,
        (request.path / f"{name}.dump").open("wb") as dump,
    ):
        pages, last = 0, -1
        for mapping in mappings:
            at = mapping.addr
            for block in trace_and_code.code_of(mapping):
                for page in range(max(last + 1, at // PAGE), (at + len(block) - 1) // PAGE + 1):
                    addresses.write(U64.pack(page * PAGE))
                    pages, last = pages + 1, page
                dump.seek((pages - 1 - last) * PAGE + at)
                dump.write(block)
                at += len(block)
        dump.truncate(pages * PAGE)
