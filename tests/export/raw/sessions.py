"""Sessions for the tests of the raw exports, each moved after its program was deleted."""

import shutil
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import ptcap
from ptcap.reader import PerfData, RecordType
from ptcap.reader.build.from_capture import Origin, SavedCode, build_session
from ptcap.reader.perfdata import writer
from tests.judges import libipt
from tests.support import build

STRANGER = 0x5EC4E7  # a process that only the switch records name


@cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="ptcap-test-exports-")


@cache
def recorded(*arguments, preset=None):
    """A session of programs/export/tour.c, and what libipt says each thread ran."""
    home = Path(tempfile.mkdtemp(dir=_scratch().name))
    program = shutil.copy(build("export/tour.c"), home / "to ur\udcff")
    session = ptcap.run(
        [program, *arguments], output=home / "made", backend="software", preset=preset
    )
    assert (session.returncode, session.problems) == (0, [])
    program.unlink()
    session = ptcap.load(session.path.rename(home / "moved"))
    flows = libipt.instructions(session)
    for name in ("[vdso]", "//anon"):
        code = next(m for m in session.mappings if m.filename == name)
        assert any(code.addr <= address < code.end for address in flows[session.target.pid])
    return session, flows


@cache
def per_cpu(cpu_wide):
    """The `family` run as hardware would give it: the main thread on CPU 0, the rest on CPU 1."""
    source, flows = recorded("family")
    directory = Path(tempfile.mkdtemp(dir=_scratch().name))
    (directory / "images").mkdir()
    shutil.copy(source.path / "images/generated.bin", directory / "images")
    file = writer.PerfDataWriter(
        directory / "perf.data", [(writer.pt_attr(8, source.config.config), [1])]
    )
    file.write(writer.auxtrace_info(pmu_type=8, clock=source.clock[:3], per_cpu=True))
    with PerfData(source.path / "perf.data") as data:
        kinds = RecordType.MMAP2, RecordType.COMM, RecordType.FORK, RecordType.EXIT
        file.write(*(frame.data for frame in data._frames(kinds) if frame.type in kinds))
    stranger, offsets = writer.SampleId(STRANGER, STRANGER), [0, 0]
    file.write(writer.comm(stranger, b"stranger"))
    lives = {thread.tid: thread for thread in source.threads}
    for stream in sorted(source.streams, key=lambda stream: lives[stream.tid].start or 0):
        cpu, life = int(stream.tid != source.target.pid), lives[stream.tid]
        start = life.start or life.names[0][0] - 10
        for time, out in ((start + 1, False), (life.end - 1, True)):
            who = writer.SampleId(stream.pid, stream.tid, time, cpu)
            file.write(*_switch(who, stranger._replace(time=time, cpu=cpu), out, cpu_wide))
        if not offsets[cpu]:
            file.write(writer.itrace_start(who._replace(time=start + 2)))
        place = {"offset": offsets[cpu], "idx": cpu, "tid": source.target.pid, "cpu": cpu}
        file.auxtrace(stream.data, reference=stream.segments[0].reference, **place)
        offsets[cpu] += stream.size
    file.finish(writer.host_features("ptcap,0,0,0"))
    saved = [
        SavedCode(m.pid, m.addr, m.len, m.time, "images/generated.bin", m.image_offset)
        for m in source.mappings
        if m.filename == "//anon"
    ]
    with source.mappings[0].image.open("rb") as program:
        held = {source.mappings[0].filename: [program.fileno()]}
        origin = Origin("perf", pid=source.target.pid, saved_code=saved, open_files=held)
        build_session(directory, origin)
    return ptcap.load(directory), flows


def _switch(ours, stranger, out, cpu_wide):
    if not cpu_wide:
        return [writer.record(14, ours.pack(), 0x2000 * out)]
    leaving, coming = (ours, stranger) if out else (stranger, ours)
    return [
        writer.record(15, struct.pack("<ii", *coming[:2]) + leaving.pack(), 0x2000),
        writer.record(15, struct.pack("<ii", *leaving[:2]) + coming.pack()),
    ]


def libipt_on(trace, sections):
    """What libipt makes of a trace file, given (tsc, address, size, offset, path) of the code."""
    session = recorded(preset="coverage")[0]  # any will do: only its CPU is used
    command, _ = libipt.command("instructions", session, session.streams[0], trace)
    changes = b"".join(b"%d %d %d %d %b\n" % (*place, bytes(path)) for *place, path in sections)
    done = subprocess.run(command, input=changes, capture_output=True, check=True)
    assert not done.stderr
    return list(memoryview(done.stdout).cast("Q"))


def shell(command):
    """Run a command as ptcap printed it."""
    done = subprocess.run(command, shell=True, capture_output=True, stdin=subprocess.DEVNULL)
    assert not done.returncode, done.stdout[-500:] + done.stderr
    return done.stdout.decode(errors="replace")


def names_the_stranger(exported):
    needles = struct.pack("<ii", STRANGER, STRANGER), b"stranger", b"%d" % STRANGER
    own = (file for file in exported.files if file.parent == exported.path)
    return any(needle in file.read_bytes() for file in own for needle in needles)
