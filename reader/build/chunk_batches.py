"""Taking many chunks of trace from a file at once.

An unprivileged perf writes a chunk and an AUX record for every 64 KiB, and a step of Python for
each costs more than copying it. So C joins those that follow on from each other without a loss,
and they are handled as one. Whatever else it meets, it leaves to the walk through the records.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from ptcap.reader import _native
from ptcap.reader.files import NewFile
from ptcap.reader.perfdata.framing import HEADER, Frame

_EXTENT = struct.Struct("<QQ")  # start, size


class Group(NamedTuple):
    """Chunks of one buffer, or AUX records about one, that follow on from each other."""

    frame: Frame  # the first chunk's record, or the last AUX record
    size: int  # of all the extents
    packed: bytes

    def extents(self) -> Iterator[tuple[int, int]]:
        """What the AUX records name; or the chunks in the file, with only the last one padded."""
        return _EXTENT.iter_unpack(self.packed)

    def blocks(self, descriptor: int, buffer: memoryview, output: NewFile) -> Iterator[memoryview]:
        """The chunks' bytes, cut where writes to `output` will be aligned.

        Each block replaces the last in `buffer`, since fresh memory costs a fault for each page.
        """
        done = 0
        while size := _native.read_extents(
            descriptor, self.packed, done, buffer[: len(buffer) - output.size % len(buffer)]
        ):
            done += size
            yield buffer[:size]


class Batch(NamedTuple):
    """The records up to `end`. `kept` has all of them but the chunks."""

    end: int
    kept: bytes
    groups: list[Group]


def read_batch(descriptor: int, start: int, end: int, wanted: bytes, time_at: int) -> Batch:
    """The batch at `start`, which may be empty. An AUX record's time is at its byte `time_at`."""
    stop, kept, found = _native.scan_batch(descriptor, start, end, wanted, time_at)
    groups = []
    for record, offset, size, packed in found:
        kind, misc, _ = HEADER.unpack_from(record)
        groups.append(Group(Frame(kind, misc, record, offset), size, packed))
    return Batch(stop, kept, groups)
