"""Chunks are joined into exactly the bytes that the CPU wrote, and each loss is placed."""

import gzip
import io
import resource

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptcap
from ptcap.reader.build.from_capture import Origin, build_session
from ptcap.reader.session.verify import find_damage
from tests.reader.builder import (
    PARTIAL,
    PSB,
    TRUNCATED,
    Builder,
    kinds,
    noise,
    psb_block,
    traces,
    words,
)

# Trace often ends in zeros, which look like padding.
chunk = st.builds(
    lambda data, zeros: data + bytes(zeros), st.binary(max_size=30), st.integers(0, 16)
)
chunks = st.lists(st.tuples(st.integers(1, 3), chunk.filter(len)), min_size=1, max_size=10)
FORMS = {
    "file": lambda builder: builder.file(),
    "pipe": lambda builder: builder.pipe(),
    "streamed file": lambda builder: io.BytesIO(builder.file()),
    "streamed pipe": lambda builder: io.BytesIO(builder.pipe()),
    "compressed": lambda builder: builder.compress(7).file(),
    "compressed2": lambda builder: builder.compress(7, kind=83).pipe(),
    "gzip": lambda builder: gzip.compress(builder.file()),
}


def spans(stream):
    return [(segment.offset, segment.size) for segment in stream.segments]


def joined(pieces):
    return {q: b"".join(data for queue, data in pieces if queue == q) for q, _ in pieces}


@settings(max_examples=150)
@given(chunks, st.booleans(), st.sampled_from(list(FORMS)))
def test_any_chunks_come_back_exactly(pieces, per_cpu, form):
    builder = Builder(per_cpu=per_cpu)
    for queue, data in pieces:
        builder.trace(data, queue=queue)
    with ptcap.extract(FORMS[form](builder)) as session:
        assert traces(session) == joined(pieces)
        assert session.complete
        assert all(spans(stream) == [(0, stream.size)] for stream in session.streams)
        assert all((stream.tid is None) == per_cpu for stream in session.streams)
        assert session.cpu.model == 78


@settings(max_examples=200)
@given(chunks, st.sampled_from(["file", "unfinished", "pipe"]), st.booleans(), st.data())
def test_a_cut_anywhere_keeps_every_whole_record(pieces, form, streamed, draw):
    builder = Builder()
    for queue, data in pieces:
        builder.trace(data, queue=queue)
    whole = builder.pipe() if form == "pipe" else builder.file(finished=form == "file")
    at = len(whole) - sum(map(len, builder.records)) if form == "pipe" else builder.data_offset
    ends = [at := at + len(data) for data in builder.records]
    cut = draw.draw(st.integers(0, len(whole) - 1))
    kept = [piece for piece, end in zip(pieces, ends[2::2], strict=True) if end <= cut]
    source = io.BytesIO(whole[:cut]) if streamed else whole[:cut]
    if not kept:
        with pytest.raises((ptcap.FormatError, ptcap.NoTraceError)):
            ptcap.extract(source)
        return
    with ptcap.extract(source) as session:
        assert traces(session) == joined(kept)
        assert not find_damage(session)
        # Nothing shows that a pipe stream was cut between two chunks.
        assert session.complete == (form == "pipe" and cut in ends[2::2])


@pytest.mark.parametrize("size", [2047, 262144 - 3, 262144 + 2000, 5_000_003])
@pytest.mark.parametrize("ending", [b"\1", bytes(5), bytes(300_000)], ids=len)
def test_chunks_larger_than_a_read(size, ending, tmp_path):
    data = noise(size) + ending
    (tmp_path / "perf.data").write_bytes(Builder().trace(data).trace(data).file())
    session = ptcap.extract(tmp_path / "perf.data")
    assert traces(session) == {0: data + data}
    assert not find_damage(session)


def test_padding_that_nothing_accounts_for_is_kept():
    session = ptcap.extract(Builder().auxtrace(b"abc", 0).auxtrace(b"de", 3).file())
    assert traces(session) == {0: b"abcde" + bytes(6)}


def test_an_aux_record_may_follow_its_chunk():
    session = ptcap.extract(Builder().auxtrace(b"ab\0", 0).aux(0, 3).file())
    assert traces(session) == {0: b"ab\0"}


def test_truncation_ends_a_segment_even_inside_a_chunk():
    builder = Builder().aux(0, 10).aux(10, 0, TRUNCATED).aux(10, 20, TRUNCATED)
    session = ptcap.extract(builder.auxtrace(noise(30), 0).trace(b"other", queue=1).file())
    assert spans(session.streams[0]) == [(0, 10), (10, 20)]
    assert spans(session.streams[1]) == [(0, 5)]
    assert [(p.kind, p.stream, p.position) for p in session.problems] == [
        ("truncated", "trace/cpu0.pt", 10),
        ("truncated", "trace/cpu0.pt", 30),
    ]
    assert "--buffer-size" in session.problems[0].remedy
    assert not session.complete


def test_partial_data_is_a_segment_of_its_own():
    builder = Builder(per_cpu=False)
    for flags in (0, PARTIAL, 0xFF00):
        builder.trace(b"12345", queue=7, flags=flags)
    session = ptcap.extract(builder.file())
    assert spans(session.streams[0]) == [(0, 5), (5, 5), (10, 5)]
    assert [(p.kind, p.stream, p.position) for p in session.problems] == [
        ("partial", "trace/tid7.pt", 5)
    ]


@pytest.mark.parametrize(("offset", "words"), [(100, "skips 95 bytes"), (1, "goes back by 4")])
def test_a_jump_in_the_offsets_is_a_gap(offset, words):
    builder = Builder().trace(b"12345").aux(offset, 4).auxtrace(b"6789", offset)
    session = ptcap.extract(builder.file())
    assert traces(session) == {0: b"123456789"}
    assert spans(session.streams[0]) == [(0, 5), (5, 4)]
    assert (kinds(session), session.problems[0].position) == (["gap"], 5)
    assert words in session.problems[0].message


def test_trace_that_the_kernel_wrote_and_the_file_lacks_is_a_gap():
    builder = Builder().aux(0, 8).aux(8, 8).aux(16, 8).auxtrace(b"12345678", 8).aux(0, 9, queue=1)
    problems = ptcap.extract(builder.file()).problems
    assert [(p.kind, p.position) for p in problems] == [("gap", 0), ("gap", 8), ("gap", None)]
    assert "CPU 1" in problems[2].message


def test_a_file_may_begin_in_the_middle_of_a_trace():
    assert ptcap.extract(Builder().aux(64, 8).auxtrace(b"12345678", 64).file()).complete


@pytest.mark.parametrize(("lost", "samples", "counts"), [(5, 5, [5]), (0, 3, [3]), (5, 7, [5, 2])])
def test_lost_records_are_counted_once(lost, samples, counts):
    builder = Builder().trace(b"x").kernel(2, words(1, lost)).kernel(13, words(samples))
    session = ptcap.extract(builder.file())
    assert kinds(session) == ["lost-records"] * len(counts)
    assert [int(problem.message.split()[3]) for problem in session.problems] == counts
    assert not session.complete


def test_a_flood_of_losses_is_counted_and_still_splits_the_trace():
    builder = Builder()
    for _ in range(150):
        builder.trace(b"12345678", flags=TRUNCATED)
    session = ptcap.extract(builder.file())
    assert len(session.streams[0].segments) == 150
    assert len(session.problems) == 101
    assert "50 more" in session.problems[-1].message


def test_more_streams_than_descriptors():
    builder = Builder(per_cpu=False)
    for turn in (b"first", b"second"):
        for tid in range(1, 301):
            builder.trace(turn, queue=tid)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        views = [stream.data for stream in ptcap.extract(builder.file()).streams]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert views == [b"firstsecond"] * 300


def snapshots(*windows, config):
    builder = Builder(snapshot=True, config=config)
    for window in windows:
        builder.auxtrace(window, 0)
    return ptcap.extract(builder.file()).streams[0]


@pytest.mark.parametrize("config", [1 << 10, 0], ids=["by time", "by content"])
class TestOverlap:
    TRACE = b"".join(psb_block(1000 + tsc) for tsc in range(30))

    @settings(max_examples=40)
    @given(st.lists(st.integers(1, 500), min_size=1, max_size=9))
    def test_the_new_bytes_add_up_to_the_trace(self, config, steps):
        ends = [end := 1003] + [end := end + step for step in steps]
        ends = [end + 40 * (end % 200 < 30) for end in ends]  # tracing stops between packets
        ends.sort()
        stream = snapshots(*(self.TRACE[end - 1003 : end] for end in ends), config=config)
        assert [s.size for s in stream.segments] == [1008] * len(ends)
        assert all(segment.continues for segment in stream.segments[1:])
        new = b"".join(stream.data[s.new_offset : s.end - 5] for s in stream.segments)
        assert new == self.TRACE[ends[0] - 1003 : ends[-1]]

    def test_a_window_after_a_hole_starts_at_its_first_psb(self, config):
        stream = snapshots(self.TRACE[:800], self.TRACE[2050:2850], config=config)
        second = stream.segments[1]
        assert (second.kind, second.new_offset, second.continues) == ("snapshot", 950, False)
        assert stream.data[950:966] == PSB

    def test_our_own_window_that_adjoins_the_last_is_all_new(self, config, tmp_path):
        builder = Builder(snapshot=True, config=config).auxtrace(self.TRACE[:830], 0)
        builder.auxtrace(self.TRACE[830:950], 830).auxtrace(self.TRACE[950:1400], 950)
        (tmp_path / "perf.data").write_bytes(builder.file())
        build_session(tmp_path, Origin(backend="perf", ring_offsets=True))
        segments = ptcap.load(tmp_path).streams[0].segments
        assert [(s.new_offset - s.offset, s.continues) for s in segments[1:]] == [(0, True)] * 2

    def test_a_repeat_and_a_window_without_a_psb_have_nothing_new(self, config):
        first = self.TRACE[:800]
        stream = snapshots(first, first, self.TRACE[830:950], self.TRACE[400:1200], config=config)
        assert [s.end - s.new_offset for s in stream.segments] == [800, 0, 0, 400]


def test_windows_that_nearly_match_everywhere_take_no_quadratic_time():
    half = PSB * 100_000
    second = snapshots(half + bytes(16) + half, half + half + half, config=0).segments[1]
    assert second.offset <= second.new_offset <= second.offset + len(half)


def test_samples_and_snapshots_are_put_in_time_order():
    early, middle, late = (psb_block(tsc) for tsc in (10, 20, 30))
    builder = Builder().sampled().auxtrace(middle, 0, reference=25)
    builder.sample(early, 15).sample(b"", 16).sample(late, 35).sample(late, 5, cpu=1)
    session = ptcap.extract(builder.file())
    assert traces(session) == {0: early + middle + late, 1: late}
    assert [s.kind for s in session.streams[0].segments] == ["sample", "snapshot", "sample"]
    assert not find_damage(session)
    with session.sideband() as data:
        assert [(s.sample_id.time, s.aux) for s in data.records(9)][:2] == [(15, b""), (16, b"")]


def test_a_sample_belongs_to_the_buffer_of_its_id():
    builder = Builder(per_cpu=False).sampled()
    builder.add(b"\x45\0\0\0\0\0\x30\0" + words(1, 2, 4, -1, 777)).sample(psb_block(1), 5)
    assert list(traces(ptcap.extract(builder.file()))) == [777]
