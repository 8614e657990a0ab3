"""What libipt makes of a session's per-thread streams."""

import os
import subprocess
import tempfile
from array import array
from pathlib import Path

from tests.support import build, missing


def require():
    if not Path("/usr/include/intel-pt.h").exists():
        missing("libipt-dev is not installed")


def instructions(session, *, overflows=False):
    """{tid: the address of each instruction}. An error fails, and by default an overflow."""
    return _words("instructions", session, overflows)


def before_error(session):
    """The address of each instruction of the only stream, up to the error that it must have."""
    (stream,) = session.streams
    arguments, changes = command("instructions", session, stream, stream.path)
    done = subprocess.run(arguments, input=changes, capture_output=True, check=False)
    assert done.returncode == 1, done.stderr.decode()
    return list(array("Q", done.stdout))


def ptwrites(session):
    """{tid: the value, the address and the TSC of each PTWRITE}."""
    found = _words("ptwrites", session, overflows=True)
    return {tid: list(zip(*[iter(words)] * 3, strict=True)) for tid, words in found.items()}


def _words(what, session, overflows):
    flows = {}
    for stream in session.streams:
        for run in _unbroken_runs(stream):
            with tempfile.NamedTemporaryFile() as trace:
                trace.write(run)
                trace.flush()
                arguments, changes = command(what, session, stream, trace.name)
                done = subprocess.run(arguments, input=changes, capture_output=True, check=False)
            assert not done.returncode, f"{stream.file}: {done.stderr.decode()}"
            assert overflows or not done.stderr, f"{stream.file}: {done.stderr.decode()}"
            if done.stdout:
                flows.setdefault(stream.tid, array("Q")).frombytes(done.stdout)
    return flows


def command(decoder, session, stream, trace):
    """The arguments and the input that run libipt_flow.c."""
    require()
    assert stream.tid is not None, "this judge cannot split a per-CPU stream into threads"
    program = build(Path(__file__).with_name("libipt_flow.c"), "-O2", "-lipt")
    cpu = session.cpu[1:] if session.cpu and session.cpu.vendor == "GenuineIntel" else (0, 0, 0)
    config = session.config
    clock = config.mtc_period, config.tsc_ctc_numerator, config.tsc_ctc_denominator
    settings = map(str, (*cpu, *clock, config.nominal_ratio))
    return [program, decoder, trace, *settings], b"".join(_changes(session, stream))


def _changes(session, stream):
    first = stream.data[: 1 << 16].tobytes().partition(b"\x02\x82" * 8)[2].partition(b"\x02\x23")[0]
    timed = session.clock and (session.config.tsc or b"\x19" in first)
    for time, mapping in session.mapping_changes(stream.pid):
        tsc = session.clock.to_tsc(time) % (1 << 56) if timed and time else 0
        if mapping is None:
            yield b"%d 0 0 0 -\n" % tsc
        elif mapping.image and mapping.image_offset < mapping.image.stat().st_size:
            place = (tsc, mapping.addr, mapping.len, mapping.image_offset)
            yield b"%d %d %d %d %b\n" % (*place, os.fsencode(mapping.image))


def _unbroken_runs(stream):
    runs = []
    for segment in stream.segments:
        if not (runs and segment.continues):
            runs.append([])
        runs[-1].append(stream.data[segment.new_offset : segment.end])
    return filter(None, map(b"".join, runs))
