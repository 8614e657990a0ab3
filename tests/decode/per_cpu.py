"""A real run of threads, replayed as the per-CPU recording that hardware would make."""

import random
from collections import deque
from functools import cache

from iced_x86 import Decoder, FlowControl

from ptcap.reader.perfdata import writer
from tests.decode.programs import program, record
from tests.decode.pt_model import Habits, Tracer
from tests.decode.sessions import MTC, MTC_PERIOD, TSC, Recording
from tests.judges import libipt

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
                if not tracer.is_on:  # a system call ends the turn
                    break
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
