"""A file's chunks are joined in C, and a buffer's one by one. Both must give the same session."""

import random
import re

import pytest

import ptcap
from tests.reader.builder import (
    CPU,
    IDENTIFIER,
    PARTIAL,
    TID,
    TRUNCATED,
    USUAL,
    Builder,
    noise,
    pair,
    record,
    traces,
    words,
)


def eventful(seed):
    """Long runs of chunks that often end in zeros, with now and then anything else."""
    draw = random.Random(seed)
    layout = draw.choice([USUAL, TID | CPU | IDENTIFIER])
    builder = Builder(per_cpu=draw.random() < 0.5, sample_type=layout)
    offsets = dict.fromkeys(range(1, draw.randint(2, 4)), 0)
    rarely = draw.choice([0, 0.02, 0.2])
    for time in range(draw.randint(2, 300)):
        queue = draw.choice(list(offsets))
        data = draw.randbytes(draw.choice([1, 5, 60, 3000, 9000]) + draw.randrange(8))
        data += bytes(draw.choice([0, 0, 1, 7, 15]))
        mishap = draw.randrange(7) if draw.random() < rarely else None
        offsets[queue] += draw.randint(1, 20) if mishap == 0 else 0
        if mishap != 1:
            flags = {2: TRUNCATED, 3: PARTIAL}.get(mishap, 0)
            builder.aux(offsets[queue], len(data), flags, queue=queue)
        if mishap != 4:
            builder.auxtrace(data, offsets[queue], queue=queue, reference=time)
        offsets[queue] += len(data)
        if mishap == 5:
            builder.mmap2(4096 * time, 4096, "//anon", time=time)
        if mishap == 6:
            builder.add(record(200, bytes(draw.choice([900, 2000]))) * 40)
        builder.switch(queue, time).add(record(68))
    whole = draw.choice([builder.file(), builder.file(finished=False), builder.pipe()])
    return whole[: -draw.randint(1, 2000)] if len(whole) > 50_000 and seed % 3 == 0 else whole


def damaged(seed):
    """The same, with a few bytes changed in AUX and AUXTRACE records."""
    draw, data = random.Random(seed), bytearray(eventful(seed))
    starts = [match.start() for match in re.finditer(rb"[\x47\x0b]\0{5}[\x30-\x48]\0", data)]
    for start in draw.choices(starts, k=draw.randint(1, 3)):
        at = min(start + draw.randrange(56), len(data) - 1)
        data[at] = draw.choice([0, 1, 255, data[at] ^ 1, data[at] ^ 8])
    return bytes(data)


def outcome(source):
    """session.json, which holds the checksum of every other file; or where the damage is."""
    try:
        with ptcap.extract(source) as session:
            return (session.path / "session.json").read_text()
    except ptcap.PtcapError as error:
        return type(error), getattr(error, "offset", None)


@pytest.mark.parametrize("make", [eventful, damaged])
@pytest.mark.parametrize("seed", range(60))
def test_a_file_gives_the_session_that_its_bytes_give(tmp_path, make, seed):
    path = tmp_path / "perf.data"
    path.write_bytes(make(seed))
    assert outcome(path) == outcome(path.read_bytes())


def test_a_cpus_chunks_stay_in_order_whichever_thread_they_name(tmp_path):
    builder, pieces = Builder(), [noise(4096, seed) for seed in range(9)]
    for n, piece in enumerate(pieces):
        fields = words(len(piece), n * len(piece), 0) + pair(0, 100 + n % 2) + pair(0, 0)
        builder.add(record(71, fields) + piece)
    (tmp_path / "perf.data").write_bytes(builder.file())
    with ptcap.extract(tmp_path / "perf.data") as session:
        assert traces(session) == {0: b"".join(pieces)}


@pytest.mark.parametrize("per_cpu", [True, False])
def test_small_chunks_are_taken_many_at_a_time(tmp_path, per_cpu):
    builder, pieces = Builder(per_cpu=per_cpu), [noise(4093, seed) for seed in range(1000)]
    for n, piece in enumerate(pieces):
        queue, offset = 1 + n % 2, n // 2 * len(piece)
        aux = (offset, len(piece), 0)
        builder.kernel(11, words(*aux), time=n, **{"cpu" if per_cpu else "tid": queue})
        builder.auxtrace(piece, offset, queue=queue)
    (tmp_path / "perf.data").write_bytes(builder.file())
    steps = []
    with ptcap.extract(tmp_path / "perf.data", progress=lambda done, _: steps.append(done)) as out:
        assert traces(out) == {1: b"".join(pieces[::2]), 2: b"".join(pieces[1::2])}
        assert out.complete
    assert steps == sorted(steps)
    assert len(steps) < 50


def test_zeros_at_the_edge_of_a_block_are_kept(tmp_path):
    builder, pieces = Builder(), [noise(3) + bytes(100_000 + n) for n in range(12)]
    for piece in pieces:
        builder.trace(piece)
    (tmp_path / "perf.data").write_bytes(builder.file())
    with ptcap.extract(tmp_path / "perf.data") as session:
        assert traces(session) == {0: b"".join(pieces)}
