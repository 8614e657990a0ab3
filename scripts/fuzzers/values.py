"""Any bytes as a thread's file of values give values, or none."""

import struct
import tempfile
from pathlib import Path

from ptcap.capture.software.output import _native
from ptcap.capture.software.output.log import Kind
from ptcap.reader.session import layout
from ptcap.reader.session.values import RESULT, ThreadValues, Watched, pack_entry, pack_string

PACKAGES = ["ptcap.reader"]
LONGEST = 1024

WATCHED = [Watched("f", "file", 0, ["i32", "str"], "u64"), Watched("g", "file", 9, [], "f64")]
ENTRIES = [
    pack_entry(0, 64, bytes(range(16)) + pack_string(b"some text\0")),
    pack_entry(1, 32, b""),
    pack_entry(RESULT, 32, bytes(range(16))),
    pack_entry(RESULT, 64, bytes(range(16))),
]


def seeds():
    branch = struct.pack("<I", 3)
    start = struct.pack("<IQIIQI", Kind.FAR << 4, 0x1000, 0, Kind.RESUME << 4, 1, 0)
    encoder, state = _native.new_encoder(True, True, False, 0), bytearray(_native.VALUES_SIZE)
    log = start + b"".join(entry + branch for entry in ENTRIES * 2)
    yield _native.encode(encoder, log, b"", memoryview(bytearray(4096)), state)[3] * 2
    yield b"".join(bytes(8) + entry for entry in ENTRIES)


def run(data):
    for suffix in (layout.VALUES, layout.PACKED_VALUES):
        with tempfile.NamedTemporaryFile(suffix=suffix, buffering=0) as file:
            file.write(data)
            recorded = ThreadValues(Path(file.name), WATCHED)
            for function, watched in enumerate(WATCHED):
                for call in recorded.calls(function):
                    values = recorded.values(function, call)
                    assert not values or len(values.arguments) == len(watched.arguments)
