"""The encoder's blocks of values give back the records of its log."""

import io
import struct

from hypothesis import given
from hypothesis import strategies as st

from ptcap.capture.software.output import _native
from ptcap.capture.software.output.log import Kind
from ptcap.reader._native import unpack_values
from ptcap.reader.session.values import KEY, blocks_in, pack_entry

START = struct.pack("<IQIIQI", Kind.FAR << 4, 0x1000, 0, Kind.RESUME << 4, 1, 0)
LOOP = struct.pack("<I", 0x0F)  # seven branches, and back to its start

halves = st.sampled_from([bytes(4), b"\1\0\0\0", b"\0\0\0\x80"]) | st.binary(min_size=4, max_size=4)
bodies = st.tuples(st.lists(halves, max_size=9), st.sampled_from([1, 1, 1, 40]))
calls = st.tuples(st.sampled_from([0, 1, 16]), bodies, st.sampled_from([1, 9, 400]))


@given(st.lists(calls, min_size=1, max_size=20), st.data())
def test_records_come_back(calls, data):
    entries = [
        pack_entry(number, 8 * frame, b"".join(body) * times)
        for frame, (number, (body, times), _) in enumerate(calls)
    ]
    log = START + b"".join(e + LOOP * call[2] for e, call in zip(entries, calls, strict=True))
    encoder, state = _native.new_encoder(True, True, False, 0), bytearray(_native.VALUES_SIZE)
    packed = _native.encode(encoder, log, b"", memoryview(bytearray(1 << 16)), state)[3]
    (block,) = blocks_in(io.BytesIO(packed))
    settings = block.plain_size, block.base, block.least
    records = whole = unpack_values(packed[block.at :], *settings)
    keys = []
    for entry in entries:
        keys += KEY.unpack_from(records)
        assert records[KEY.size :].startswith(entry)
        records = records[KEY.size + len(entry) :]
    assert (records, keys, keys[-1]) == (b"", sorted(set(keys)), block.most)
    cut = data.draw(st.integers(block.at, len(packed) - 1))
    assert whole[:-1].startswith(unpack_values(packed[block.at : cut], *settings))
