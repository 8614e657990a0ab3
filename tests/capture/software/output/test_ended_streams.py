"""The streams of threads that have ended are put away, and go on if their ids are used again."""

import random
import struct

import pytest

from ptcap.capture.software.output import streams, trace_stores
from ptcap.capture.software.output.log import Kind
from ptcap.capture.software.output.side_files import SideFiles
from ptcap.reader.build.streams import Facts


def life(number):
    """The log of a thread that returns from nowhere, so that it has stack pointers too."""
    entries = [(Kind.FAR, 0x1000), (Kind.RESUME, number), (Kind.RETURN, number), (Kind.KERNEL, 0)]
    return b"".join(struct.pack("<IQI", kind << 4, value, 64) for kind, value in entries)


def recorded(folder, last):
    folder.mkdir()
    store = trace_stores.InStreams(folder, snapshots=bool(last))
    output = streams.Streams(store, SideFiles(folder), (True, True, False), last)
    choose = random.Random(5)
    for number in range(1, 600):
        tid = choose.randrange(1, 100)
        output.add(tid, tid, life(number), b"", False)
        output.end(tid)
        if last:
            output.snapshot()
    writers, problems = store.streams().finish(Facts(True, False, False, False))
    assert problems == []
    files = {path.name: path.read_bytes() for path in (folder / "trace").iterdir()}
    return files, [(w.name, w.file.checksum, len(w.segments)) for w in writers]


@pytest.mark.parametrize("last", [None, 1 << 16])
def test_putting_streams_away_changes_nothing(tmp_path, monkeypatch, last):
    monkeypatch.setattr(streams, "_ENDED_RINGS", 10**6)
    kept = recorded(tmp_path / "kept", last)
    monkeypatch.setattr(streams, "_ENDED_RINGS", 2)
    monkeypatch.setattr(trace_stores, "_PACKED_TOGETHER", 4)
    assert recorded(tmp_path / "put-away", last) == kept
    assert len(kept[0]) == 2 * len(kept[1]) > 150
