"""Any values in a session's JSON give answers and exports, or one of ptcap's errors."""

import contextlib
import json
import os
import shutil
import struct
import tempfile
from pathlib import Path

from ptcap.cli import _show
from ptcap.errors import PtcapError
from ptcap.export import export
from ptcap.export.raw import libxdc, lldb, perf, ptxed
from ptcap.reader.session.directory import load
from ptcap.reader.session.verify import find_damage
from tests.fixtures import FIXTURES

PACKAGES = ["ptcap.reader"]
LONGEST = 24

NAMES = ("session.json", "maps.json", "tasks.json")
VALUES = [None, True, 1.5, [], {}, [None], -1, 0, 1, 9, 4095, 1 << 31, 1 << 32, 1 << 63, 2**64 - 1]
VALUES += ["", "\0", "\ud800", "\udcff", "/", "..", "../x", "/x/../../y", "x" * 5000, "//anon"]
VALUES += ["fork", "exec", "found", "sample", "images/vdso.bin", "maps.json", "trace"]
CHANGE = struct.Struct("<HB")  # which value, and what it becomes


def seeds():
    return [bytes(3), bytes(range(12))]


def _places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from _places(value[key])


def run(data):
    documents = [json.loads((FIXTURES / "session-1" / name).read_text()) for name in NAMES]
    places = [place for document in documents for place in _places(document)]
    for place, value in CHANGE.iter_unpack(data[: min(len(data) // CHANGE.size, 8) * CHANGE.size]):
        container, key = places[place % len(places)]
        container[key] = VALUES[value % len(VALUES)]
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(shutil.copytree(FIXTURES / "session-1", f"{scratch}/a/session"))
        for name, document in zip(NAMES, documents, strict=True):
            (path / name).write_text(json.dumps(document))
        with contextlib.suppress(PtcapError):
            _use(load(path), path.with_name("export"))
        assert os.listdir(scratch) == ["a"]
        assert set(os.listdir(path.parent)) <= {"session", "export"}


def _use(session, output):
    _show.summary_lines(session)
    with contextlib.suppress(PtcapError):
        find_damage(session)
    for thread in session.threads:
        session.mappings_at(thread.pid)
        session.mapping_at(thread.pid, 0x401000, thread.end)
    for exporter in (perf, lldb, ptxed, libxdc):
        with contextlib.suppress(PtcapError):
            export(exporter.__name__.rpartition(".")[2], session, output, force=True)
