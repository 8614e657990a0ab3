"""The page dump holds all the code that the trace needs."""

import pytest

import ptcap
from ptcap.export import export
from ptcap.reader.build.from_capture import Origin, SavedCode, build_session
from tests.export.raw import sessions
from tests.reader.builder import PID, Builder, psb_block


def pages_of(stem):
    addresses = list(memoryview(stem.with_suffix(".addr").read_bytes()).cast("Q"))
    assert stem.with_suffix(".dump").stat().st_size == 4096 * len(addresses)
    assert addresses == sorted({address & ~4095 for address in addresses})
    return addresses


def test_libipt_decodes_the_trace_from_the_pages_alone(tmp_path):
    session, flows = sessions.recorded(preset="coverage")
    path = export("libxdc", session, tmp_path / "out").path
    start, end, pages, trace = (path / "traces.txt").read_text().split()
    dump = path / f"{pages}.dump"
    code = [(0, at, 4096, 4096 * n, dump) for n, at in enumerate(pages_of(path / pages))]
    (flow,) = flows.values()
    assert sessions.libipt_on(path / trace, code) == list(flow)
    assert int(start, 16) <= min(flow) < max(flow) < int(end, 16)


def test_mappings_that_share_a_page_or_outrun_their_file(tmp_path):
    (tmp_path / "a").write_bytes(b"a" * 5000)
    (tmp_path / "b").write_bytes(b"b" * 10)
    builder = Builder(config=1 << 11).mmap2(0x1010, 1 << 40, "/a").mmap2(0x1020, 4, "/b")
    session = ptcap.extract(builder.trace(psb_block(1)).file(), sysroot=tmp_path)
    stem = export("libxdc", session, tmp_path / "out").path / f"pid{PID}"
    assert pages_of(stem) == [0x1000, 0x2000]
    expected = bytes(16) + b"a" * 16 + b"bbbb" + b"a" * 4980
    assert stem.with_suffix(".dump").read_bytes() == expected.ljust(8192, b"\0")


def test_a_recording_that_it_cannot_read_names_the_option(tmp_path):
    with pytest.raises(ptcap.SessionError, match=r"compressed returns.*preset=.coverage"):
        export("libxdc", sessions.recorded("rewrite")[0], tmp_path / "out")


def test_memory_that_a_compiler_only_reserved_is_left_out(tmp_path):
    (tmp_path / "images").mkdir()
    with (tmp_path / "images/code").open("wb") as file:
        file.seek(1 << 30)
        file.write(b"\xc3")
        file.truncate(1 << 36)
    builder = Builder(config=1 << 11).mmap2(1 << 40, 1 << 36, "//anon").trace(psb_block(1))
    (tmp_path / "perf.data").write_bytes(builder.file())
    build_session(
        tmp_path, Origin("perf", saved_code=[SavedCode(PID, 1 << 40, 1 << 36, None, "code")])
    )
    pages = pages_of(export("libxdc", tmp_path, tmp_path / "out").path / f"pid{PID}")
    assert (1 << 40) + (1 << 30) in pages
    assert len(pages) <= 512
