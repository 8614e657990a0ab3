"""Coverage stays native until its blocks or edges are read, and nobody can tell."""

import copy
import dataclasses
import gc
import pickle
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import ptcap
from ptcap import decode
from ptcap.answers import coverage as module
from ptcap.reader.session.identity import identity_of_file
from tests.decode.programs import counted, program, record


@pytest.fixture(scope="module")
def spelled():
    found = decode.coverage(counted())
    return decode.Coverage(found.blocks, found.edges, found.gaps)


@pytest.mark.parametrize("size", [1, 100, 1 << 16, 1 << 20])
@pytest.mark.parametrize("buckets", [False, True])
def test_the_bitmap_needs_no_tuples(spelled, monkeypatch, size, buckets):
    monkeypatch.setattr(module, "_name", None)
    bitmap = decode.coverage(counted()).bitmap(size, buckets=buckets)
    assert bitmap == spelled.bitmap(size, buckets=buckets)


def test_the_hash_is_the_released_one():
    image = decode.Image("app", "ab12", "ab12-4096-7")
    edges = Counter({decode.Edge(image, 0x1000, image, 0x1040, True): 300})
    assert decode.Coverage(edges=edges).bitmap().index(255) == 33593


def test_a_file_has_the_identity_of_its_copy(spelled):
    (image,) = {edge.image for edge in spelled.edges if edge.image.name == "counted"}
    assert image._identity == identity_of_file(program("counted.c", "-O2"))


@pytest.mark.parametrize(
    "again",
    [copy.copy, copy.deepcopy, dataclasses.replace, lambda c: pickle.loads(pickle.dumps(c))],
)
def test_it_is_copied_whole(spelled, again):
    assert again(decode.coverage(counted())) == spelled


def test_changed_edges_change_the_bitmap(spelled):
    emptied, replaced, doubled = (decode.coverage(counted()) for _ in range(3))
    emptied.edges.clear()
    replaced.edges = Counter()
    doubled.update(decode.coverage(counted()))
    assert emptied.bitmap() == replaced.bitmap() == bytes(1 << 16)
    assert (replaced.blocks, replaced.edges) == (spelled.blocks, {})
    assert doubled.bitmap() == bytes(min(2 * count, 255) for count in spelled.bitmap())
    assert not hasattr(doubled, "spans")


@pytest.mark.parametrize("regions", [1, 256])
def test_pieces_add_up(spelled, cut_every, monkeypatch, regions):
    cut_every(300)
    monkeypatch.setattr(module, "MOST_REGIONS", regions)
    found = decode.coverage(counted())
    assert (found.bitmap(), found) == (spelled.bitmap(), spelled)


def test_threads_share_blocks_but_not_counts(spelled):
    with ThreadPoolExecutor(4) as pool:
        bitmaps = set(pool.map(lambda _: decode.coverage(counted()).bitmap(), range(24)))
    assert bitmaps == {spelled.bitmap()}


@pytest.mark.parametrize("which", ["image", "trace"])
def test_a_file_that_changes_between_two_calls_is_noticed(tmp_path, which):
    session = ptcap.load(shutil.copytree(counted().path, tmp_path / "copy"))
    assert not decode.coverage(session).gaps
    assert not decode.coverage(session).gaps
    image = next(m.image for m in session.mappings if m.image and m.filename.endswith("counted"))
    path = image if which == "image" else session.streams[0].path
    data = path.read_bytes()
    path.unlink()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert "altered" in decode.coverage(session).gaps.counts


def test_a_temporary_session_is_not_kept_alive():
    session = record(program("parser.c"), input=b"PT!")
    path = session.path
    gc.collect()
    gc.disable()
    try:
        found = decode.coverage(session)
        del session
        assert not path.exists()
    finally:
        gc.enable()
    assert found.edges.total() > 1000
