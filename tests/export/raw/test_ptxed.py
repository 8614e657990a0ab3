"""libipt decodes the trace files against the side-band files, and so does ptxed where it is."""

import os
import shutil
import struct

import pytest

import ptcap
from ptcap.export import export
from tests.export.raw import sessions
from tests.reader.builder import Builder, psb_block
from tests.support import corpus

SESSIONS = [(["family"], None), (["rewrite"], None), ([], "coverage")]


def options_in(path):
    return dict(line.split() for line in path.read_text().splitlines())


def sections(directory, options):
    """The code that a side-band file maps, read as its options say."""
    assert options["--pevent:sample-type"] == "0x10087"
    shift, mult, zero = (
        int(options.get(f"--pevent:time-{n}", 1)) for n in ("shift", "mult", "zero")
    )
    data = (directory / options["--pevent:primary"]).read_bytes()
    while data:
        kind, _, size = struct.unpack_from("<IHH", data)
        record, data = data[:size], data[size:]
        (time,) = struct.unpack("<Q", record[-24:-16])
        tsc = time and (((time - zero) % 2**64) << shift) // mult % 2**56
        if kind == 10:
            name = options["--pevent:sysroot"] + os.fsdecode(record[72:].partition(b"\0")[0])
            yield tsc, *struct.unpack_from("<QQQ", record, 16), directory / name
        elif kind == 3:
            yield tsc, 0, 0, 0, b"-"


@pytest.mark.parametrize(("arguments", "preset"), SESSIONS)
def test_libipt_decodes_the_files(arguments, preset, tmp_path):
    session, flows = sessions.recorded(*arguments, preset=preset)
    path = export("ptxed", session, tmp_path / "out").path
    for tid, flow in flows.items():
        code = sections(path, options_in(path / f"tid{tid}.options"))
        assert sessions.libipt_on(path / f"tid{tid}.pt", code) == list(flow)


def run_ptxed(exported, name):
    if not (shutil.which("ptxed") and shutil.which("ptdump")):
        pytest.skip("ptxed and ptdump, which no distribution packages, are not on PATH")
    command = f"cd {exported.path} && %s $(cat {name}.options) %s {name}.pt"
    assert "error" not in sessions.shell(command % ("ptdump", ""))
    assert sessions.shell(exported.command)
    lines = sessions.shell(command % ("ptxed", "--event:tick --pt")).splitlines()
    assert not [line for line in lines if "error" in line]
    return [int(line[:16], 16) for line in lines if not line.startswith("[")]


@pytest.mark.parametrize(("arguments", "preset"), SESSIONS)
def test_ptxed_on_a_software_session(arguments, preset, tmp_path):
    session, flows = sessions.recorded(*arguments, preset=preset)
    exported = export("ptxed", session, tmp_path / "out")
    for tid, flow in flows.items():
        assert run_ptxed(exported, f"tid{tid}") == list(flow)


@pytest.mark.parametrize("cpu_wide", [False, True])
def test_ptxed_on_a_per_cpu_session(cpu_wide, tmp_path):
    session, flows = sessions.per_cpu(cpu_wide)
    exported = export("ptxed", session, tmp_path / "out")
    main, thread, child = (
        list(flows[thread.tid]) for thread in session.threads if thread.tid in flows
    )
    assert (run_ptxed(exported, "cpu0"), run_ptxed(exported, "cpu1")) == (main, thread + child)


def test_strangers_are_left_out(tmp_path):
    assert not sessions.names_the_stranger(
        export("ptxed", sessions.per_cpu(True)[0], tmp_path / "out")
    )


def test_snapshots_are_joined_where_they_overlap_and_parted_where_not(tmp_path):
    a, b, c, d = (psb_block(tsc) for tsc in (1, 2, 3, 9))
    builder = Builder(snapshot=True).auxtrace(a + b, 0).auxtrace(b + c, 0).auxtrace(d, 0)
    path = export("ptxed", ptcap.extract(builder.file()), tmp_path / "out").path
    assert [(path / f"cpu0.{n}.pt").read_bytes() for n in (1, 2)] == [a + b + c, d]


def test_the_options_of_a_real_recording(tmp_path):
    path = export("ptxed", ptcap.extract(corpus() / "pt-file-4.14.data"), tmp_path / "out").path
    expected = {"--cpu": "6/78/3", "--mtc-freq": "3", "--nom-freq": "12", "--cpuid-0x15.ebx": "100"}
    assert options_in(path / "cpu3.options").items() >= expected.items()
