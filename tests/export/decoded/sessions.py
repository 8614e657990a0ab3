"""Sessions for the tests of the exports that decode, each moved after its program was deleted."""

import json
import shutil
import subprocess
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

import ptcap
from ptcap.reader.perfdata import writer
from tests import supervisors
from tests.decode.per_cpu import original, replay
from tests.decode.pt_model import Tracer
from tests.decode.sessions import BRANCH, PID, TSC, Recording
from tests.support import build, ptcap_command

CENSUS, SHAPES = "export/census.c", "export/shapes.cpp"
STRANGER = 0x5EC4E7
CODE = 0x40_0000


class Run(NamedTuple):
    """`counters` are the calls that the program counted itself."""

    session: ptcap.Session
    counters: dict


@cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="ptcap-test-profiles-")


def _home():
    return Path(tempfile.mkdtemp(dir=_scratch().name))


@cache
def record(source, flags, *arguments, name=None, **options):
    home, built = _home(), build(source, *flags.split())
    program = shutil.copy(built, home / (name or built.name))
    settings = {"output": home / "made", "backend": "software", "stdout": subprocess.PIPE}
    session = supervisors.run([program, *arguments], **settings, **options)
    program.unlink()
    return Run(ptcap.load(session.path.rename(home / "moved")), json.loads(session.stdout))


@cache
def per_cpu():
    """Threads that migrate between two CPUs, with times as hardware gives them."""
    session = replay(_home() / "session", 1, True)
    return Run(session, json.loads(original()[0].stdout))


def snapshot():
    return record(CENSUS, "-O2 -Wl,--emit-relocs", "long", last="16K").session


RUNS = {
    "pie": lambda: record(CENSUS, "-O2", "family"),
    "static": lambda: record(CENSUS, "-O2 -static", "family"),
    "c++": lambda: record(SHAPES, "-O2 -no-pie"),
    "crash": lambda: record(CENSUS, "-O2", "crash"),
    "per-cpu": per_cpu,
}
every_run = pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)


@cache
def report(session):
    return json.loads(ptcap_command("report", session.path, "--json").stdout)


def reported(session, key):
    """A column of `ptcap report`, by function name, without its zeros."""
    column = Counter()
    for function in report(session)["functions"]:
        column[function["name"]] += function[key]
    return +column


def scripted(directory, name="inner", *, config=TSC | BRANCH, overflow=False, has_code=True):
    """`outer` calls `name`, which waits 5 ms in a system call. Then another process has the CPU."""
    recording = Recording(directory, config=config, per_cpu=True, switch_mode=3)
    recording.add(writer.comm(writer.SampleId(PID, PID, 0, 0, 1), b"a\x1b\xff"))
    recording.add(writer.comm(writer.SampleId(STRANGER, STRANGER, 0, 0, 1), b"stranger"))
    outer, inner = "90 e802000000 0f05", "0f05 c3"  # nop; call; syscall, and syscall; ret
    recording.code(CODE, bytes.fromhex(outer + inner) if has_code else 11)
    recording.names({"outer": (CODE, 8), name: (CODE + 8, 3)})
    tracer = Tracer()
    recording.switch(0, tracer.now - 10, PID, out=False, other=(STRANGER, STRANGER))
    tracer.enable(CODE)
    tracer.disable()
    tracer.wait(5_000_000)
    tracer.enable(CODE + 10)
    tracer.ret(CODE + 6)
    tracer.disable()
    if overflow:
        tracer.overflow()
    recording.switch(0, tracer.now + 10, PID, out=True, other=(STRANGER, STRANGER))
    tracer.wait(1000)
    tracer.enable(CODE)
    tracer.disable()
    return recording.trace(tracer.data, cpu=0, reference=tracer.now).session()
