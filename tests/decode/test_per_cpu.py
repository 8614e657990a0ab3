"""A program's threads, replayed onto two CPUs with switches and migrations at random places."""

import json
import random
from collections import deque
from functools import cache

import pytest
from iced_x86 import Decoder, FlowControl

from ptcap import decode
from ptcap.reader import writer
from tests.decode.programs import program, record
from tests.decode.scenes import Scene
from tests.decode.sessions import MTC, MTC_PERIOD, PID, TSC, Recording
from tests.decode.tracer import Habits, Tracer
from tests.decode.views import assert_views_agree, calls_by_name, tree_of
from tests.judges import assert_same_flow, libipt, perf
from tests.support import ptcap_command

IDLE = (0, 0)
TICKS_PER_INSTRUCTION = 10


@cache
def original():
    session = record(program("counted.c", "-O2", "-static"), env={})
    return session, libipt.instructions(session)


@cache
def instruction_at(address):
    session, _ = original()
    mapping = session.mapping_at(session.target.pid, address)
    with mapping.image.open("rb") as image:
        image.seek(mapping.image_offset + address - mapping.addr)
        return Decoder(64, image.read(15), ip=address).decode()


def run_one(tracer, address, following):
    """Trace one instruction. False if it entered the kernel."""
    instruction = instruction_at(address)
    flow = instruction.flow_control
    if instruction.is_call_near or instruction.is_call_near_indirect:
        tracer.call(instruction.next_ip)
    elif flow == FlowControl.CALL:
        tracer.disable()
    if flow == FlowControl.CONDITIONAL_BRANCH:
        tracer.branch(following != instruction.next_ip)
    elif flow in (FlowControl.INDIRECT_BRANCH, FlowControl.INDIRECT_CALL):
        tracer.jump(following)
    elif flow == FlowControl.RETURN:
        tracer.ret(following)
    return tracer.is_on


def replay(directory, seed, cpu_wide):
    session, flows = original()
    pid, chance = session.target.pid, random.Random(seed)
    config = TSC | MTC | MTC_PERIOD << 14
    recording = Recording(directory, config=config, per_cpu=True, switch_mode=2 + cpu_wide)
    recording.add(writer.comm(writer.SampleId(pid, pid, 0, 0, 1), b"counted"))
    for mapping in session.mappings:
        if mapping.filename.startswith("/"):
            recording.mapping(mapping)
    for tid in flows.keys() - {pid}:
        recording.thread(tid, pid=pid, parent=pid)
    cpus = [Tracer(Habits(mtc=True), seed), Tracer(Habits(mtc=True), seed)]
    waiting = {tid: deque(flow) for tid, flow in flows.items()}
    now = cpus[0].now
    while waiting:
        tid, cpu = chance.choice(list(waiting)), chance.randrange(2)
        tracer, flow = cpus[cpu], waiting[tid]
        tracer.now = now = now + 2000
        if cpu_wide:
            recording.switch(cpu, now - 100, 0, pid=0, out=True, other=(pid, tid))
        if tracer.data:  # the kernel restarts the trace, and only then writes the record
            tracer.stamp()
        recording.switch(cpu, now + 50, tid, pid=pid, out=False, other=IDLE if cpu_wide else None)
        tracer.wait(1500)
        for _ in range(chance.randint(1, 600)):
            if flow:
                tracer.psb_if_due(flow[0]) if tracer.is_on else tracer.enable(flow[0])
                run_one(tracer, flow.popleft(), flow[0] if flow else 0)
                tracer.wait(TICKS_PER_INSTRUCTION)
        if tracer.is_on:
            tracer.disable(before=flow[0])
        now = tracer.now + 1000
        if not flow:
            del waiting[tid]
            recording.add(writer.exit(writer.SampleId(pid, tid, now, cpu, 1), pid))
        if flow or cpu_wide:
            recording.switch(cpu, now, tid, pid=pid, out=True, other=IDLE if cpu_wide else None)
    for cpu, tracer in enumerate(cpus):
        recording.trace(tracer.data, cpu=cpu, tid=pid, reference=now)
    return recording.session()


@pytest.mark.parametrize(("seed", "cpu_wide"), [(1, False), (2, True)])
def test_streams_split_into_their_threads(tmp_path, cut_every, seed, cpu_wide):
    source, flows = original()
    session = replay(tmp_path / "s", seed, cpu_wide)
    assert [stream.cpu for stream in session.streams] == [0, 1]
    assert sum(map(len, session.switches.values())) > 200
    assert_same_flow(perf.instructions(session.path / "perf.data"), flows)
    for size in (1 << 20, 300):
        cut_every(size)
        assert_same_flow(decode.addresses(session), flows)
        profile = assert_views_agree(session)
        counters, calls = json.loads(source.stdout), calls_by_name(profile)
        assert {name: calls[name] for name in counters} == counters
        assert tree_of(profile) == tree_of(decode.profile(source))
        assert decode.coverage(session) == decode.coverage(source)

    reports = [
        ptcap_command("report", session.path, "--json", "--tree", f"-j{n}").stdout for n in (1, 2)
    ]
    assert reports[0] == reports[1]
    ends = [
        [(t.tid, t.stack, [s[:3] for s in t.steps]) for t in decode.history(s)]
        for s in (session, source)
    ]
    assert ends[0] == ends[1]


def test_user_code_is_never_credited_to_the_idle_thread(tmp_path):
    """Without MTC packets, the last time seen can be from before the switch."""
    scene = Scene("a: syscall")
    recording = scene.recording(tmp_path / "s", config=TSC, per_cpu=True, switch_mode=3)
    recording.switch(0, 10, 7, pid=7, out=True, other=IDLE).switch(
        0, 11, 0, pid=0, out=False, other=(7, 7)
    )
    recording.switch(0, 30, 0, pid=0, out=True, other=(PID, PID))
    session = recording.trace(scene.packets("psb tsc:20 tip_pge:a tip_pgd"), cpu=0).session()
    assert scene.story(session) == "a"


def test_time_is_from_entry_to_exit_with_the_waits(tmp_path):
    session = replay(tmp_path / "s", 3, False)
    opened, expected = {}, 0
    for event in decode.calls(session):
        if event.function.name == "work":
            expected += event.time - opened.setdefault(event.tid, event.time)
    profile = decode.profile(session)
    (work,) = (entry for entry in profile.functions if entry.function.name == "work")
    assert work.inclusive_time == expected > TICKS_PER_INSTRUCTION * work.inclusive_instructions
    assert sum(e.time for e in profile.functions) == sum(
        root.inclusive_time for root in profile.roots
    )
    assert "INCL. TIME" in ptcap_command("report", session.path, "--sort", "inclusive-time").stdout
