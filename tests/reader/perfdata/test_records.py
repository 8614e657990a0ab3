"""The public record layer, and the two functions that give the records of the trace."""

import bz2
import gzip
import io
import lzma
import mmap
import os
import re
import struct
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ptcap
from ptcap import reader
from ptcap.reader import PerfData, RecordType
from ptcap.reader.perfdata.byte_source import zstd
from tests.reader.builder import (
    AUX,
    CPU,
    ID,
    IDENTIFIER,
    PID,
    STREAM_ID,
    TID,
    TIME,
    Builder,
    attr,
    kinds,
    noise,
    padded,
    pair,
    record,
    string,
    traces,
    words,
)
from tests.support import ROOT

PACKERS = [gzip.compress, lzma.compress, bz2.compress, zstd().compress]


def simple():
    return Builder().mmap2(0x1000, 0x2000, b"//caf\xe9\n", pgoff=8, time=7).trace(b"abc", queue=3)


def test_every_public_name_exists():
    assert all(getattr(reader, name) for name in reader.__all__)


@pytest.mark.parametrize("form", [bytes, bytearray, memoryview, io.BytesIO, "path", "mmap"])
def test_records_are_as_the_file_has_them(form, tmp_path):
    path = tmp_path / "perf.data"
    path.write_bytes(simple().file())
    if form == "mmap":
        with path.open("rb") as file:
            source = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    else:
        source = path if form == "path" else form(path.read_bytes())
    (chunk,), (mapping,) = reader.extract_pt_auxtraces_and_mmap_data(source)
    path.unlink()
    assert (chunk.size, chunk.offset, chunk.idx, chunk.tid, chunk.cpu) == (8, 0, 3, PID, 3)
    assert chunk.data == b"abc" + bytes(5)
    assert (mapping.pid, mapping.addr, mapping.len, mapping.pgoff) == (PID, 0x1000, 0x2000, 8)
    assert (mapping.inode, mapping.prot, mapping.sample_id.time) == (bytes(24), 5, 7)
    assert os.fsencode(mapping.filename) == b"//caf\xe9\n"


@pytest.mark.parametrize("form", [bytes, io.BytesIO])
def test_a_cut_file_gives_its_whole_records_and_a_warning(form):
    data = simple().trace(bytes(64)).pipe()[:-24]
    with pytest.warns(UserWarning, match="needs 64 bytes, 40 remain"):
        assert [chunk.cpu for chunk in reader.extract_pt_auxtraces(form(data))] == [3]


def test_other_aux_data_is_not_pt():
    assert reader.extract_pt_auxtraces(Builder(aux_kind=4).trace(b"abc").file()) == []


def test_a_trace_in_samples_is_pointed_out():
    with pytest.warns(UserWarning, match="in samples"):
        assert reader.extract_pt_auxtraces(Builder().sampled().sample(bytes(8), 1).file()) == []


@pytest.mark.parametrize("size", [64, 112, 136, 400])
@pytest.mark.parametrize("form", ["file", "pipe"])
def test_any_attr_size_and_unknown_records_and_features(size, form):
    builder = Builder(size=size).add(record(84, b"odd")).kernel(22, b"12345678", time=5)
    builder.add(record(0x8001)).trace(b"abc").features[200] = b"new"
    source = getattr(builder, form)()
    with PerfData(source) as data:
        assert [(len(a.raw), a.ids) for a in data.attrs] == [(size, (1,))]
        assert (data.features.raw[200], data.features.cpuid) == (b"new", "GenuineIntel,6,78,3")
        unknown = [(r.type, r.body, r.sample_id.time) for r in data.records(84, 22, 0x8001)]
        assert unknown == [(84, b"odd", None), (22, b"12345678", 5), (0x8001, b"", None)]
    assert traces(ptcap.extract(source)) == {0: b"abc"}


def test_tracing_data_has_a_payload_that_its_size_does_not_count():
    builder = Builder().add(record(66, pair(5000, 0)) + noise(5000)).trace(b"abc")
    assert traces(ptcap.extract(io.BytesIO(builder.pipe()))) == {0: b"abc"}


@given(st.sets(st.sampled_from([TID, TIME, ID, STREAM_ID, CPU, IDENTIFIER])))
def test_any_trailer(fields):
    builder = Builder(sample_type=sum(fields))
    builder.kernel(3, pair(5, 6) + padded(b"name"), pid=5, tid=6, time=7, cpu=8)
    (comm,) = PerfData(builder.file()).records(RecordType.COMM)
    values = [(TID, 5), (TID, 6), (TIME, 7), (ID | IDENTIFIER, 1), (CPU, 8)]
    assert comm.sample_id == tuple(value if bit & sum(fields) else None for bit, value in values)
    assert comm.comm == "name"


def test_each_event_has_its_own_trailer():
    builder = Builder()
    builder.events.append((attr(1, 9, TIME | IDENTIFIER), [2]))
    builder.comm(b"first", time=3).add(record(3, pair(1, 1) + padded(b"second") + words(4, 2)))
    comms = PerfData(builder.file()).records(RecordType.COMM)
    assert [(c.comm, c.sample_id.time, c.sample_id.cpu) for c in comms] == [
        ("first", 3, 0),
        ("second", 4, None),
    ]


def sample_fields(read_format, branch_type, count):
    """Each sample_type bit with its bytes, in the order of perf_output_sample."""
    times, per_value = (read_format & 3).bit_count(), 1 + (read_format & 20).bit_count()
    counts = words(*[9] * (times + per_value))
    if read_format & 8:
        counts = words(count, *[9] * (times + count * per_value))
    branches = words(
        count, *[9] * (branch_type >> 17 & 1), *[9] * count * (3 + (branch_type >> 19))
    )
    registers = words(2, 9, 9, 9) if count else words(0)
    return [
        *((bit, words(bit)) for bit in (16, 0, 1, 2, 3, 6, 9, 7, 8)),
        (4, counts),
        (5, words(count, *[5] * count)),
        (10, struct.pack("<I", 12) + b"a raw record"),
        (11, branches),
        (12, registers),
        (13, words(8 * count, *[9] * count, 8) if count else words(0)),
        *((bit, words(9)) for bit in (24 if count % 2 else 14, 15, 17)),
        (18, registers),
        *((bit, words(9)) for bit in (19, 21, 22, 23)),
    ]


@given(st.data(), st.integers(0, 31), st.sampled_from([0, 1 << 17, 5 << 17]), st.integers(0, 3))
def test_the_trace_is_found_behind_any_sample_fields(draw, read_format, branch_type, count):
    fields = [f for f in sample_fields(read_format, branch_type, count) if draw.draw(st.booleans())]
    sample_type = AUX + sum(1 << bit for bit, _ in fields)
    builder = Builder(
        sample_type=sample_type, at32=read_format, at72=branch_type, at80=7, at96=0x15
    )
    builder.add(record(9, b"".join(data for _, data in fields) + words(8) + b"thetrace"))
    (sample,) = PerfData(builder.file()).records(RecordType.SAMPLE)
    assert sample.aux == b"thetrace"
    assert sample.period == (8 if sample_type >> 8 & 1 else None)
    assert sample.callchain == (5,) * count * (sample_type >> 5 & 1)
    assert sample.raw == b"a raw record" * (sample_type >> 10 & 1)


def test_an_unknown_sample_field_is_refused():
    builder = Builder(sample_type=AUX | 1 << 40).add(record(9, words(0, 8, 1)))
    with pytest.raises(ptcap.FormatError, match="does not know"):
        ptcap.extract(builder.file())


def test_features():
    builder = Builder()
    builder.features |= {
        2: record(0, struct.pack("<i20sB3x", -1, b"\xab" * 20, 16) + padded(b"/lib/x"), 0x8002),
        3: string(b"host"),
        11: struct.pack("<I", 2) + string(b"perf") + string(b"record"),
        12: pair(1, 8) + bytes(8) + struct.pack("<I", 1) + string(b"intel_pt//") + words(1),
        16: pair(1, 8) + string(b"intel_pt"),
    }
    features = PerfData(builder.file()).features
    assert features.build_ids == [(-1, "ab" * 16, "/lib/x")]
    assert (features.hostname, features.arch) == ("host", None)
    assert (features.command_line, features.event_names) == (["perf", "record"], ["intel_pt//"])
    assert features.pmu_names == {8: "intel_pt"}


def test_a_short_counter_is_extended():
    builder = Builder().add(record(79, words(1, 4, 2**64 - 6, 0x100, 0xFF, 0x101))).trace(b"x")
    clock = ptcap.extract(builder.file()).clock
    assert clock.to_time(0x7705) == 0x105 * 2 - 6


def test_a_stream_is_read_once_and_a_file_again():
    file, stream = PerfData(simple().file()), PerfData(io.BytesIO(simple().file()))
    assert list(file.records()) == list(file.records()) == list(stream.records())
    with pytest.raises(ptcap.UsageError, match="stream"):
        list(stream.records())


@pytest.mark.parametrize("pack", PACKERS)
def test_a_file_compressed_for_transport(pack, tmp_path):
    trace = noise(300_000)
    (tmp_path / "packed").write_bytes(pack(Builder().trace(b"abc").trace(trace).file()))
    session = ptcap.extract(tmp_path / "packed")
    assert (traces(session), session.complete, session.cpu.model) == ({0: b"abc" + trace}, True, 78)


@pytest.mark.parametrize("pack", PACKERS)
def test_a_compressed_file_that_was_cut_or_damaged(pack):
    packed = pack(Builder().trace(b"abc").trace(noise(1_000_000)).file())
    session = ptcap.extract(packed[:-5000])
    assert (traces(session), kinds(session)) == ({0: b"abc"}, ["unfinished"])
    with pytest.raises(ptcap.FormatError, match="data is damaged"):
        ptcap.extract(
            packed[:-6] + b"\xff" * 6 if pack is not PACKERS[3] else packed[:4] + b"\xff" * 99
        )


@pytest.mark.parametrize("name", ["", "data"])
def test_a_directory_has_records_in_several_files(name, tmp_path):
    builder = Builder().trace(b"abc")
    builder.features[24] = words(1)
    (tmp_path / "data").write_bytes(builder.file())
    (tmp_path / "data.0").touch()
    for number in (1, 2):
        part = Builder(aux_kind=None).mmap2(number << 12, 4096, "//anon", time=9 - number)
        (tmp_path / f"data.{number}").write_bytes(b"".join(part.compress().records))
    assert [m.addr for m in ptcap.extract(tmp_path / name).mappings] == [0x2000, 0x1000]


def test_the_examples_in_the_manual_run(tmp_path):
    page = (ROOT / "docs/reading-perf-data.md").read_text()
    examples = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", page, re.DOTALL)
    assert len(examples) == page.count("```python") > 0
    (tmp_path / "perf.data").symlink_to(ROOT / "tests/fixtures/per-cpu.data")
    for code, output in examples:
        done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
        assert (done.stdout.decode(), done.stderr) == (output, b"")


def test_records_are_not_read_after_closing(tmp_path):
    (tmp_path / "perf.data").write_bytes(Builder().trace(noise(9000)).trace(noise(9000)).file())
    with PerfData(tmp_path / "perf.data") as data:
        begun, fresh = data.records(), data.records()
        next(begun)
    for records in (begun, fresh):
        with pytest.raises(ptcap.UsageError, match="is closed"):
            next(records)
