"""Recordings by the real perf: those kept as fixtures, and fresh ones on the virtual PMU."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import ptcap
from ptcap.reader import extract_pt_auxtraces
from ptcap.reader.session.verify import find_damage
from tests import fixtures
from tests.fixtures import FIXTURES, MODES
from tests.reader.builder import kinds
from tests.support import build, missing, tool

SESSION = FIXTURES / "session-1"


@pytest.fixture
def trace():
    return bytes(ptcap.load(SESSION).streams[0].data)


@pytest.fixture
def target(tmp_path):
    return Path(shutil.copy(build(FIXTURES / "target.S", "-Wl,--build-id"), tmp_path))


def test_a_session_of_format_1_still_opens():
    session = ptcap.load(SESSION)
    assert (session.backend, session.returncode, session.complete) == ("software", 0, True)
    assert not find_damage(session)
    (stream,), (thread,) = session.streams, session.threads
    assert (stream.tid, thread.name) == (session.target.pid, "target")
    assert stream.data[:16] == b"\x02\x82" * 8
    assert stream.segments[0].size == stream.size
    code = session.mapping_at(stream.pid, 0x401000)
    assert code.image.read_bytes()[code.image_offset :].startswith(b"\xbb\xdc\x05\0\0")
    assert session.switches == {}


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "cpu-wide"])
def test_a_fixture(mode, trace):
    fixtures.check(mode, ptcap.extract(FIXTURES / f"{mode}.data"), trace)


def test_what_samples_repeat_is_marked():
    segments = ptcap.extract(FIXTURES / "samples.data").streams[0].segments
    assert any(s.continues and s.offset < s.new_offset < s.end for s in segments)


@pytest.mark.parametrize("mode", MODES)
def test_a_fresh_recording(mode, trace, target, tmp_path):
    paranoid = int(Path("/proc/sys/kernel/perf_event_paranoid").read_text())
    if mode == "cpu-wide" and os.geteuid() and paranoid > 0:
        missing("recording a whole CPU needs root")
    session = ptcap.extract(fixtures.record(mode, trace, target, tmp_path))
    fixtures.check(mode, session, trace)
    saved = {m.image.read_bytes() for m in session.mappings if m.filename == str(target)}
    assert saved == {target.read_bytes()}


def test_perf_agrees_on_each_chunk_and_reads_our_side_band():
    def dump(path):
        command = [tool("perf"), "report", "-f", "-D", "-i", path]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    path = FIXTURES / "per-cpu.data"
    original, session = dump(path), ptcap.extract(path)
    chunks = extract_pt_auxtraces(path)
    assert len(chunks) == original.count("PERF_RECORD_AUXTRACE size") > 1
    for c in chunks:
        place = (
            f"size: {c.size:#x}  offset: {hex(c.offset) if c.offset else 0}  ref: {c.reference:#x}"
        )
        assert f"{place}  idx: {c.idx}  tid: {c.tid}  cpu: {c.cpu}" in original
    side_band = dump(session.path / "sideband.data")
    for kind in ("MMAP2", "COMM", "AUX ", "EXIT"):
        assert side_band.count(f"PERF_RECORD_{kind}") == original.count(f"PERF_RECORD_{kind}") > 0


def test_perfs_own_cache_and_archive_supply_a_deleted_program(trace, target, tmp_path, monkeypatch):
    data, code = fixtures.record("per-thread", trace, target, tmp_path), target.read_bytes()
    cache = tmp_path / "cache"
    subprocess.run(
        [tool("perf"), "--buildid-dir", cache, "buildid-cache", "-a", target], check=True
    )
    target.unlink()

    def saved(**options):
        session = ptcap.extract(data, **options)
        return [
            m.image and m.image.read_bytes() for m in session.mappings if m.filename == str(target)
        ]

    assert saved() == [None]
    archive = shutil.make_archive(tmp_path / "archive", "bztar", cache)
    assert saved(archive=archive) == [code]
    monkeypatch.setenv("PERF_BUILDID_DIR", str(cache))
    assert saved() == [code]


def test_a_killed_perfs_file_is_salvaged(trace):
    data = bytearray((FIXTURES / "per-cpu.data").read_bytes())
    start, size = memoryview(data)[40:56].cast("Q")
    data[48:56] = bytes(8)
    session = ptcap.extract(data[: start + size - 3])
    assert session.streams[0].data == trace
    assert "unfinished" in kinds(session)
