"""What is no perf.data is named, and damage is located."""

import contextlib
import gzip
import io
import os
import struct
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptcap
from ptcap.reader import PerfData
from ptcap.reader.perfdata import byte_source
from tests.reader.builder import Builder, kinds, psb_block, record, traces, words
from tests.support import ptcap_command

STATUS = b"[ perf record: Woken up 1 times to write data ]\n[ perf record: Captured and wrote - ]\n"


def tarball():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        tar.addfile(tarfile.TarInfo("perf.data"))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"", "is empty"),
        (b"PERF", "only 4 bytes"),
        (b"2ELIFREP" + bytes(100), "big-endian"),
        (b"PERFFILE" + bytes(100), "before Intel PT"),
        (b"\x7fELF" + bytes(100), "an ELF file"),
        (gzip.compress(Builder().file())[:12], "compressed, and cut"),
        (tarball(), "a tar archive"),
        (gzip.compress(b"some text"), "starts with b'some tex'"),
        (Builder(aux_kind=2).trace(b"x").file(), "Intel BTS"),
        (Builder(aux_kind=3).trace(b"x").file(), "Arm CoreSight"),
        (Builder(aux_kind=4).trace(b"x").file(), "Arm SPE"),
        (Builder(aux_kind=None, kind=1, config=9).comm(b"x").file(), "software event 0x9"),
        (Builder(aux_kind=None).trace(b"x").file(), "no AUXTRACE_INFO"),
        (Builder().file(), "the trace is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_input_without_pt_is_named_and_leaves_nothing(content, named, tmp_path):
    with pytest.raises((ptcap.FormatError, ptcap.NoTraceError), match=named) as caught:
        ptcap.extract(content, tmp_path / "new" / "out")
    assert caught.value.remedy
    assert not list(tmp_path.iterdir())


def test_a_path_that_is_no_recording(tmp_path):
    session = ptcap.extract(Builder().trace(b"x").file())
    paths = {tmp_path / "absent": "No such file", tmp_path: "no `data`", session.path: "a session"}
    for path, named in paths.items():
        with pytest.raises(ptcap.FormatError, match=named):
            ptcap.extract(path)


@pytest.mark.parametrize(
    ("bad", "fault"),
    [
        (bytes(8), "has size 0"),
        (struct.pack("<IHH", 10, 0, 4), "has size 4"),
        (struct.pack("<IHH", 10, 0, 60000), "needs 60,000 bytes, 8 remain"),
        (b"\xff" * 8, "type 0xffffffff"),
        (record(10, bytes(16)), "needs 104 bytes, but its size is 24"),
        (record(71, words(3 * 10**18, 0, 0, 0, 0)), "needs 3,000,000,000,000,000,000 bytes"),
        (record(69, words(2**60)), "ID_INDEX"),
        (record(81, b"not zstd"), "does not decompress"),
        (record(83, words(99)), "needs 115 bytes"),
        (record(81, byte_source.zstd().compress(bytes(64))), "holds a record of type 0 and size 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("form", [bytes, io.BytesIO])
def test_damage_is_reported_at_its_record(bad, fault, form):
    builder = Builder().trace(b"abc")
    offset = builder.data_offset + sum(map(len, builder.records))
    with pytest.raises(ptcap.FormatError, match=fault) as caught:
        ptcap.extract(form(builder.add(bad).file()))
    assert caught.value.offset == offset
    assert f"{offset:,}" in caught.value.problem


@pytest.mark.parametrize("at", [8, 16, 24, 32, 240, 248])
@pytest.mark.parametrize("form", [bytes, io.BytesIO])
def test_a_huge_number_in_the_header_allocates_nothing(at, form):
    data = bytearray(Builder().trace(b"abc").file())
    struct.pack_into("<Q", data, at, 17 if at == 8 else 144 << 50)
    with pytest.raises(ptcap.FormatError):
        ptcap.extract(form(data))


@pytest.mark.parametrize("text", [STATUS, b"Killed\n"], ids=len)
def test_a_pipe_stream_that_ends_with_perfs_words(text):
    session = ptcap.extract(io.BytesIO(Builder().trace(b"abc").pipe() + text))
    assert (traces(session), kinds(session)) == ({0: b"abc"}, ["unfinished"])


def test_words_in_the_middle_of_a_stream_are_damage():
    with pytest.raises(ptcap.FormatError, match="keep other output out"):
        ptcap.extract(Builder().trace(b"abc").add(STATUS).trace(b"def").pipe())


def test_expansion_is_bounded(monkeypatch):
    monkeypatch.setattr(byte_source, "FREE_EXPANSION", 1 << 20)
    rounds = record(68) * (4 << 20)
    inside = Builder().add(record(81, byte_source.zstd().compress(rounds))).file()
    for bomb in (inside, byte_source.zstd().compress(Builder().add(rounds).pipe())):
        with pytest.raises(ptcap.FormatError, match="the limit is"):
            ptcap.extract(bomb)


def varied():
    builder = Builder().sampled().comm(b"a", exec=True, time=1).mmap2(4096, 4096, "/a", time=2)
    return builder.fork(5, 100, time=3).switch(5, 4).trace(psb_block(1)).sample(psb_block(2), 9)


@settings(max_examples=300)
@given(
    st.sampled_from([varied().file(), varied().pipe(), varied().compress().file()]),
    st.lists(st.tuples(st.integers(0, 1500), st.integers(0, 255)), min_size=1, max_size=4),
)
def test_any_changed_bytes_give_a_session_or_our_error(original, changes):
    data = bytearray(original)
    for at, value in changes:
        data[at % len(data)] = value
    with contextlib.suppress(ptcap.PtcapError):
        list(PerfData(data).records())
    with contextlib.suppress(ptcap.PtcapError), ptcap.extract(data) as session:
        assert all(len(stream.data) == stream.size for stream in session.streams)
        assert all(
            m.len == 0 or session.mapping_at(m.pid, m.addr) or m.time for m in session.mappings
        )


def test_mapped_names_reach_nothing_but_regular_files(tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    os.mkfifo(root / "fifo")
    (root / "zero").symlink_to("/dev/zero")
    (root / "loop").symlink_to("loop")
    (root / "way-out").symlink_to("../secret")
    (tmp_path / "secret").write_text("not under the sysroot")
    with (root / "huge").open("wb") as huge:
        huge.truncate(17 << 30)
    builder = Builder().trace(b"abc").mmap2(4096, 4096, "/huge")
    for name in (
        "/fifo",
        "/zero",
        "/loop",
        "/way-out",
        "/../secret",
        "/",
        "/x" * 3000,
        "../secret",
    ):
        builder.mmap2(4096, 4096, name)
    for path in (root / "fifo", "/dev/tty"):
        builder.mmap2(4096, 4096, path, build_id=b"\1" * 20)
    (tmp_path / "perf.data").write_bytes(builder.file())
    ptcap_command("extract", "perf.data", "-o", "out", "--sysroot", root, cwd=tmp_path, timeout=60)
    assert not list((tmp_path / "out/images").iterdir())
    assert sorted(os.listdir(tmp_path)) == ["out", "perf.data", "root", "secret"]
