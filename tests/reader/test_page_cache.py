"""A large stream leaves the page cache as it is written, unless the disk cannot keep up."""

import errno
import os
import types
import zlib

import pytest

from ptcap.reader import page_cache
from ptcap.reader.files import NewFile

MIB = 1 << 20


def write(monkeypatch, seconds_for_advice, mebibytes):
    """Returns the ranges advised, and the seconds taken at a millisecond for each MiB."""
    advised, now = [], [0.0]

    def advise(_, start, size, advice):
        assert advice == os.POSIX_FADV_DONTNEED
        advised.append(range(start // MIB, (start + size) // MIB))
        now[0] += seconds_for_advice

    monkeypatch.setattr(os, "posix_fadvise", advise)
    clocks = types.SimpleNamespace(monotonic=lambda: now[0], thread_time=lambda: 0)
    monkeypatch.setattr(page_cache, "time", clocks)
    behind = page_cache.DropBehind()
    for size in range(1, mebibytes + 1):
        now[0] += 0.001
        behind.written(-1, size * MIB)
    return advised, now[0]


def test_a_small_file_stays_cached(monkeypatch):
    assert write(monkeypatch, 0, 8)[0] == []


def test_each_later_page_is_advised_again_once_it_is_on_the_disk(monkeypatch):
    advised, _ = write(monkeypatch, 0, 200)
    assert all(sum(part in span for span in advised) > 4 for part in range(8, 160))


@pytest.mark.parametrize("wait", [0.003, 0.2])
def test_a_slow_disk_does_not_set_the_pace(monkeypatch, wait):
    advised, seconds = write(monkeypatch, wait, 20_000)
    assert advised
    assert seconds < 20 * 1.12


def test_a_file_is_whole_with_or_without_the_advice(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "not on this file system")

    data = os.urandom(MIB)
    for name in ("advised", "refused"):
        with NewFile(tmp_path / name, stays_cached=False) as file:
            for _ in range(20):
                file.write(data)
        assert (tmp_path / name).read_bytes() == data * 20
        assert file.checksum.crc32 == zlib.crc32(data * 20)
        monkeypatch.setattr(os, "posix_fadvise", refuse)
