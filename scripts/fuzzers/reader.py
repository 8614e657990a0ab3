"""Any bytes as a perf.data give records and a sound session, or one of ptcap's errors."""

import contextlib
import gzip
import io
import struct
import tempfile

from ptcap.elf.file import build_id_of, loaded_segments
from ptcap.errors import PtcapError
from ptcap.reader.build.from_perf_data import extract
from ptcap.reader.perfdata.file import PerfData
from ptcap.reader.session import verify
from tests.reader.builder import Builder, padded, pair, psb_block, record, string, words

PACKAGES = ["ptcap.reader"]


def seeds():
    def with_side_band(builder):
        builder.comm(b"a", exec=True, time=1).mmap2(4096, 8192, "/a", time=2, build_id=b"\1" * 20)
        builder.fork(5, 100, time=3).switch(5, 4, other=6).kernel(12, pair(5, 5))
        builder.add(record(69, words(1, 1, 0, 0, -1))).add(record(79, words(1, 2, 3, 0, 0, 0)))
        builder.kernel(2, words(1, 1)).kernel(13, words(2)).mmap2(8192, 4096, "[vdso]", time=5)
        builder.features |= {
            2: record(0, struct.pack("<i24s", -1, b"\2" * 20) + padded(b"[vdso]")),
            12: pair(1, 8) + bytes(8) + struct.pack("<I", 0) + string(b"event"),
            16: pair(1, 8) + string(b"intel_pt"),
        }
        return builder

    first, second = psb_block(1, 43), psb_block(2, 40)
    chunked = Builder()
    for number in range(12):
        chunked.trace(first[number:] + bytes(number % 3), queue=number % 2)
    for builder in (
        chunked,
        Builder().trace(first, flags=1).trace(second, flags=4).trace(b"\1\0", queue=1),
        Builder(per_cpu=False, snapshot=True).auxtrace(first, 0).auxtrace(first + second, 0),
        Builder(config=0).sampled().sample(second, 9).sample(second * 2, 5),
        Builder(sample_type=0x1FFFFFF).add(record(9, bytes(84) + b"\4" + bytes(200))),
    ):
        with_side_band(builder)
        yield from (builder.file(), builder.file(finished=False), builder.pipe())
        yield from (gzip.compress(builder.pipe(), 0), builder.compress(kind=83).file())
    with open("/bin/true", "rb") as elf:
        yield elf.read(1024)


def run(data):
    build_id_of(data)
    loaded_segments(data)
    with contextlib.suppress(PtcapError), PerfData(data) as recording:
        list(recording.records())
        features = recording.features
        _ = features.build_ids, features.event_names, features.pmu_names, features.command_line
    with tempfile.NamedTemporaryFile() as file:  # only a file's chunks are joined in C
        file.write(data)
        file.flush()
        results = [_extract(data) for source in (data, io.BytesIO(data), file.name)]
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
