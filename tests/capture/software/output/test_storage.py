"""How much a recording stores: --lean, shared blocks, and the flight recorder's generated code."""

import json
import os
import subprocess
import sys

import pytest

import ptcap
from ptcap import decode
from ptcap.export import export
from tests.capture.software.helpers import behaviour, flows, passes, patch_supervisor, record
from tests.judges import assert_same_flow, libipt, perf, single_step
from tests.support import build, ptcap_command, tool

CPU = min(os.sched_getaffinity(0))


@pytest.mark.parametrize("last", [None, "16K"])
def test_a_lean_session_is_the_same_but_for_perf_data(tmp_path, last):
    argv = [behaviour("flow.c"), "recursion"]
    with single_step.fixed_addresses():
        lean, full = (passes(argv, cpu=CPU, env={}, last=last, lean=lean) for lean in (True, False))
    assert not (lean.path / "perf.data").exists()
    assert flows(lean) == flows(full)
    assert "whole" in ptcap_command("verify", lean.path).stdout
    exported = export("perf", lean, tmp_path / "out").path
    by_perf = perf.instructions(exported / "perf.data", f"--symfs={exported / 'root'}")
    assert_same_flow(by_perf, libipt.instructions(lean))


def test_a_lean_session_of_more_threads_than_are_kept_open():
    session = passes([behaviour("tasks.c"), "hundreds_of_threads"], lean=True)
    assert len(session.streams) == 301


@pytest.mark.parametrize("lean", [False, True])
def test_trace_that_was_written_before_the_disk_filled_has_its_mappings(monkeypatch, lean):
    patch_supervisor(
        monkeypatch,
        "import itertools, os; from ptcap.capture.software.output.streams import Streams; "
        "count, add = itertools.count(), Streams.add; "
        "full = lambda: os.write(os.open('/dev/full', os.O_WRONLY), b'.'); "
        "Streams.add = lambda *arguments: add(*arguments) if next(count) < 21 else full()",
    )
    session = record(["sh", "-c", "/bin/true; " * 40], lean=lean)
    assert "unfinished" in [problem.kind for problem in session.problems]
    assert len(flows(session)) > 2


def long_program(folder):
    """It makes 12 MB of trace, and its 3 million calls are easy to count."""
    source = folder / "long.S"
    source.write_text(
        ".globl _start, callee; .type callee, @function; _start: mov $3000000, %ebx; "
        "lea callee(%rip), %rbp; 1: call *%rbp; dec %ebx; jnz 1b; "
        "xor %edi, %edi; mov $231, %eax; syscall; callee: ret\n"
    )
    return build(source)


def calls_of_callee(session):
    profile = decode.profile(session)
    assert not profile.gaps
    return next(entry.calls for entry in profile.functions if entry.function.name == "callee")


def test_large_chunks_read_alike_by_perf_and_ptcap(tmp_path):
    session = record([long_program(tmp_path)])
    assert (calls_of_callee(session), session.problems) == (3_000_000, [])
    assert perf.errors(session.path / "perf.data") == []


ON_XFS = """
import json, os, subprocess, sys, ptcap
def used():
    subprocess.run(["sync", "-f", sys.argv[1]], check=True)
    disk = os.statvfs(sys.argv[1])
    return (disk.f_blocks - disk.f_bfree) * disk.f_frsize
before = used()
session = ptcap.run([sys.argv[2]], backend="software", output=sys.argv[1] + "/s")
print(json.dumps([used() - before, session.streams[0].size]))
session.save(sys.argv[3])
"""


@pytest.mark.skipif(os.getuid() != 0, reason="only root can mount a file system")
def test_the_two_copies_share_their_blocks_where_they_can(tmp_path):
    image, disk = tmp_path / "xfs", tmp_path / "disk"
    disk.mkdir()
    image.touch()
    os.truncate(image, 320 << 20)
    subprocess.run([tool("mkfs.xfs"), "-q", "-m", "reflink=1", image], check=True)
    mounted = ["unshare", "-m", "sh", "-c", 'mount -o loop "$0" "$1" && shift && "$@"', image, disk]
    if subprocess.run([*mounted, "true"], check=False).returncode:
        pytest.skip("XFS cannot be mounted here")
    script = [sys.executable, "-c", ON_XFS, disk, long_program(tmp_path), tmp_path / "copy"]
    used, trace = json.loads(subprocess.check_output([*mounted, *script]))
    assert trace < used < 1.4 * trace
    assert "whole" in ptcap_command("verify", tmp_path / "copy").stdout
    assert calls_of_callee(ptcap.load(tmp_path / "copy")) == 3_000_000


def test_the_flight_recorder_keeps_only_the_code_that_its_trace_reaches():
    session = record([behaviour("shared_code.c"), "many_rewrites", "5000"], last="8K")
    versions = (session.path / "images" / "generated.bin").stat().st_size // 4096
    page = next(mapping.addr for mapping in session.mappings if mapping.filename == "//anon")
    calls = flows(session)[0].count(page)
    assert (session.stdout, session.problems) == (b"ok\n", [])
    assert 50 < calls <= versions < 600  # 8 KiB reach about 300, and are cut at a PSB
    assert [gap.kind for gap in decode.profile(session).gaps] == ["window"]
