"""Any bytes as a perf.data give records and a sound session, or one of ptcap's errors."""

import contextlib
import functools
import gzip
import io
import os
import struct
import tempfile

from ptcap.errors import PtcapError
from ptcap.reader import _native
from ptcap.reader.build.from_perf_data import extract
from ptcap.reader.perfdata.file import PerfData
from ptcap.reader.session import verify
from scripts.fuzzers import PADDING, is_chosen
from tests.reader.builder import Builder, padded, pair, psb_block, record, string, words

PACKAGES = ["ptcap.reader"]
LONGEST = 2048
EXTRACTED = 200  # one input in so many becomes a session, which is far slower
NO_TYPE = bytes(256)


def _with_side_band():
    """A few records each, since the time goes by their number."""
    yield (
        Builder().comm(b"a", exec=True, time=1).mmap2(4096, 8192, "/a", time=2, build_id=b"\1" * 20)
    )
    yield Builder().fork(5, 100, time=3).switch(5, 4, other=6).kernel(12, pair(5, 5))
    yield Builder().add(record(69, words(1, 1, 0, 0, -1))).add(record(79, words(1, 2, 3, 0, 0, 0)))
    yield Builder().kernel(2, words(1, 1)).kernel(13, words(2)).mmap2(8192, 4096, "[vdso]", time=5)
    builder = Builder()
    builder.features |= {
        2: record(0, struct.pack("<i24s", -1, b"\2" * 20) + padded(b"[vdso]")),
        12: pair(1, 8) + bytes(8) + struct.pack("<I", 0) + string(b"event"),
        16: pair(1, 8) + string(b"intel_pt"),
    }
    yield builder


def seeds():
    first, second = psb_block(1, 43), psb_block(2, 40)
    chunked = Builder()
    for number in range(5):
        chunked.trace(first[number:] + bytes(number % 3), queue=number % 2)
    for builder in (
        *(builder.auxtrace(second, 0) for builder in _with_side_band()),
        chunked,
        Builder().trace(first, flags=1).trace(second, flags=4).trace(b"\1\0", queue=1),
        Builder(per_cpu=False, snapshot=True).auxtrace(first, 0).auxtrace(first + second, 0),
        Builder(config=0).sampled().sample(second, 9).sample(second * 2, 5),
        Builder(sample_type=0x1FFFFFF).add(record(9, bytes(84) + b"\4" + bytes(200))),
    ):
        yield from (builder.file(), builder.file(finished=False), builder.pipe())
    yield from (gzip.compress(chunked.pipe(), 0), chunked.compress(kind=83).file())


def run(data):
    _scan(data)
    with contextlib.suppress(PtcapError), PerfData(data) as recording:
        list(recording.records())
        features = recording.features
        _ = features.build_ids, features.event_names, features.pmu_names, features.command_line
    if is_chosen(data, EXTRACTED):
        extract_every_way(data)


@functools.cache
def _scratch():
    return os.memfd_create("input")


def _scan(data):
    """The loops in C, which see only the records."""
    is_pipe = data[8:16] == words(16)
    start = min(16 if is_pipe else int.from_bytes(data[40:48], "little"), len(data))
    os.ftruncate(_scratch(), os.pwrite(_scratch(), data, 0))
    end, *_ = _native.scan_batch(_scratch(), start, len(data), NO_TYPE, 40 * (len(data) & 1))
    assert start <= end <= len(data)
    padded = PADDING + data
    assert _native.skip_records(padded, len(PADDING) + start, NO_TYPE) <= len(padded)


def extract_every_way(data):
    with tempfile.NamedTemporaryFile() as file:  # only a file's chunks are joined in C
        file.write(data)
        file.flush()
        results = [_extract(source) for source in (data, io.BytesIO(data), file.name)]
    found = [streams for streams in results if streams is not None]
    assert all(streams == found[0] for streams in found)


def _extract(data):
    try:
        session = extract(data)
    except PtcapError:
        return None
    with session:  # what ptcap wrote, it must read without any error
        assert not verify.find_damage(session)
        for stream in session.streams:
            assert sum(segment.size for segment in stream.segments) == len(stream.data)
        for thread in session.threads:
            session.mapping_changes(thread.pid)
            for mapping in session.mappings_at(thread.pid):
                assert session.mapping_at(thread.pid, mapping.addr).filename == mapping.filename
        with contextlib.suppress(PtcapError):  # switch records are not parsed before this
            _ = session.switches
        return [bytes(stream.data) for stream in session.streams]
