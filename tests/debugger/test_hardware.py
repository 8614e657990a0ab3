"""Sessions as hardware makes them: shared by threads, in snapshots, and with gaps."""

import random
import re
from bisect import bisect_left

import pytest

from ptcap import decode
from ptcap.debugger.programs import choose
from ptcap.decode.following import SessionContext
from ptcap.decode.stacks.trails import Trails
from tests.debugger.driving import check, drive, frames, gdb
from tests.decode.machine import Machine
from tests.decode.per_cpu import original, replay, run_one
from tests.decode.pt_model import Habits, Tracer
from tests.decode.sessions import TSC, Recording
from tests.support import ptcap_command


def with_gaps(path):
    habits = Habits(returns_across_psb=True, psb_period=64)
    return Machine(1, habits, ("overflows", "interrupts")).run(6000).session(path)


def test_32_bit_code_is_refused(tmp_path):
    start = "0282" * 8 + "9902" + "7d" + "001000000000" + "0223"  # PSB+, in 32-bit mode at 0x1000
    stop = "01"  # TIP.PGD, at the jump
    recording = Recording(tmp_path / "s", config=0).code(0x1000, bytes.fromhex("4090ffe0"))
    session = recording.trace(bytes.fromhex(start + stop)).session()
    done = ptcap_command("gdb", session.path, "--gdb", gdb(), "--", "-nx", "-batch", status=1)
    assert "only 64-bit programs" in done.stderr and "Traceback" not in done.stderr


def test_threads_that_share_cpus(tmp_path):
    session = replay(tmp_path / "s", 1, False)
    tables = decode.call_tables(session)
    table = tables[-1]
    row = max(range(len(table)), key=lambda row: table.depth[row])
    cursor = decode.Cursor(session)
    cursor.seek(decode.Position(table.tid, table.start[row]))
    names = [frame.function.name for frame in cursor.stack()]
    check(
        session,
        ("info threads", rf"\n\*? +{len(tables)} +Thread"),
        "ptcap goto start",
        f"break *{cursor.instruction.address} thread {len(tables)}",
        ("continue", "hit Breakpoint 1"),
        f"ptcap goto {table.start[row]}",
        ("bt", rf"#0 .*{names[0]}.*#{len(names) - 1} .*{names[-1]}"),
        options=["--tid", table.tid],
    )


def test_snapshots(tmp_path):
    """Two windows of one run, of which each begins deep in some calls."""
    software, flows = original()
    pid = software.target.pid
    table = decode.call_tables(software)[0]
    names = [table.functions[function].name for function in table.function]
    main = names.index("main")
    calls = [row for row in range(len(table)) if table.parent[row] == main]
    inner = [row for row in range(len(table)) if table.parent[row] in calls]
    first, second = inner[0], inner[-1]
    recording = Recording(tmp_path / "s", config=TSC, snapshot=True)
    recording.origin.pid = pid
    recording.mapping(next(m for m in software.mappings if m.filename.startswith("/")))
    flow, spans = (
        flows[pid],
        [(table.start[r] + 1, table.end[table.parent[r]] + 3) for r in (first, second)],
    )
    for number, (start, end) in enumerate(spans, 1):
        tracer = Tracer(Habits(), now=number * 10**7)
        for at in range(start, end):
            tracer.psb_if_due(flow[at]) if tracer.is_on else tracer.enable(flow[at])
            run_one(tracer, flow[at], flow[at + 1])
        tracer.disable(before=flow[end])
        recording.snapshot(tracer.data, tid=pid, reference=tracer.now)
    session = recording.session()
    names = names[second], names[table.parent[second]]
    size = spans[0][1] - spans[0][0]
    check(
        session,
        ("reverse-continue", "Stopped at a gap in the trace, just before here: a snapshot"),
        ("ptcap position", f"is at {size},"),
        ("bt", rf"#0 .*{names[0]} .* in {names[1]} .* in main "),
        ("finish", names[1]),
        ("reverse-finish", "Stopped at a gap"),
        ("reverse-stepi", "Crossed a gap"),
        ("print/x $pc", f"= {flow[spans[0][1] - 1]:#x}\n"),
        ("bt -past-main", frames("main", "[callers not recorded]")),
        ("reverse-continue", "begins here: a snapshot"),
        ("continue", "Stopped at a gap in the trace, just after here"),
        ("continue", "history"),
    )


def test_it_stops_at_every_gap_of_a_trace_that_has_no_program(tmp_path):
    session = with_gaps(tmp_path / "s")
    (flow,) = decode.addresses(session).values()
    events = decode.blocks(session)
    gaps = sorted({e.instructions for e in events if isinstance(e, decode.Gap)} - {0, len(flow)})
    rounds = ["continue", "ptcap position", "x/i $pc"] * len(gaps)
    outputs = drive(session, "ptcap goto start", *rounds)[2:]
    assert len(gaps) > 10
    for gap, stop, position, code in zip(gaps, *(outputs[n::3] for n in range(3)), strict=True):
        assert "Stopped at a gap in the trace, just after here: the processor's trace" in stop
        assert f"is at {gap - 1}," in position
        assert re.match(rf"=> {flow[gap - 1]:#x}\b.*:\t\w", code)


@pytest.mark.parametrize("make", [with_gaps, lambda path: replay(path, 2, True)])
def test_a_search_finds_the_nearest_time_at_an_address(tmp_path, make):
    session, chance = make(tmp_path / "s"), random.Random(15)
    trails = Trails(SessionContext(session), 100)
    for tid, flow in decode.addresses(session).items():
        search, choices = choose(trails, tid=tid)[2].search, sorted(set(flow))
        for _ in range(12):
            addresses = frozenset(chance.sample(choices, 2))
            hits = [at for at, address in enumerate(flow) if address in addresses]
            index = bisect_left(hits, start := chance.randrange(1, len(flow)))
            later, earlier = [*hits[index:], None][0], [None, *hits[:index]][-1]
            assert search.hit(addresses, start, len(flow) - 1, True) == later
            assert search.hit(addresses, start - 1, 0, False) == earlier
