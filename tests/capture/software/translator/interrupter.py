"""Loaded into a supervisor, stops threads at random instructions of the translator's own code."""

import os
import random
import types

from ptcap.capture.software.translator import engine, recovery
from ptcap.capture.target import ptrace

SCHED_YIELD = 24
choose = random.Random(1)


def resume_briefly(tid):
    memory = os.open(f"/proc/{tid}/mem", os.O_RDONLY)
    for _ in range(choose.randrange(choose.choice([8, 30, 30, 80, 400]))):
        registers = ptrace.get_registers(tid)
        if os.pread(memory, 2, registers.rip) == b"\x0f\x05" and registers.rax != SCHED_YIELD:
            break  # a trap or the exit is next, and needs no help to stop the thread
        ptrace.step(tid)
        os.waitpid(tid, ptrace.WALL)
    else:
        ptrace.interrupt(tid)
    os.close(memory)
    ptrace.resume(tid)


def install(report):
    """`report` gets a line for each stop, which names its mark and the code just there."""
    locate = recovery._locate

    def reporting_locate(cache, address):
        point, base = locate(cache, address)
        with open(report, "a") as file:
            print(*point[:3], cache._space.read(address, 3).hex(), sep="+", file=file)
        return point, base

    recovery._locate = reporting_locate
    engine.ptrace = types.SimpleNamespace(**vars(ptrace) | {"resume": resume_briefly})
