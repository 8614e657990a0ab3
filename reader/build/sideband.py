"""A session's sideband.data: the recording without its trace, as a file-mode perf.data."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

from ptcap.reader.files import Bytes, NewFile
from ptcap.reader.perfdata import writer
from ptcap.reader.perfdata.attrs import ATTR_SIZE_VER0, Attr
from ptcap.reader.perfdata.features import Feature
from ptcap.reader.perfdata.file import FILE_HEADER, MAGIC, SECTION
from ptcap.reader.perfdata.framing import RecordType
from ptcap.reader.perfdata.records import MISC_SWITCH_OUT, TASK_ID
from ptcap.reader.session.tasks import ContextSwitch

BUFFER = 64 << 10
# These describe the container that the records came in.
_NOT_CARRIED = (Feature.AUXTRACE, Feature.DIR_FORMAT, Feature.COMPRESSED)


class SidebandWriter:
    """The attrs go last, since a pipe stream need not give them first."""

    def __init__(self, path: Path) -> None:
        self.file = NewFile(path)
        self._pending = bytearray(FILE_HEADER.size)

    @property
    def _size(self) -> int:
        return self.file.size + len(self._pending)

    def write(self, records: Bytes) -> None:
        if self._pending or len(records) < BUFFER:
            self._pending += records
            records = memoryview(self._pending) if len(self._pending) >= BUFFER else b""
        if records:
            self._flush(records)

    def _flush(self, data: Bytes) -> None:
        """What a full disk refuses stays pending, so that no record is ever cut."""
        before = self.file.size
        try:
            self.file.write(data)
        finally:
            self._pending = bytearray(data[self.file.size - before :])

    def finish(self, attrs: Sequence[Attr], features: Mapping[int, bytes]) -> None:
        data = FILE_HEADER.size, self._size - FILE_HEADER.size
        kept = sorted(bit for bit in features if bit < 256 and bit not in _NOT_CARRIED)
        at = self._size + SECTION.size * len(kept)
        for bit in kept:
            self.write(SECTION.pack(at, len(features[bit])))
            at += len(features[bit])
        for bit in kept:
            self.write(features[bit])

        attr_size = max((len(attr.raw) for attr in attrs), default=ATTR_SIZE_VER0)
        id_lists = []
        for attr in attrs:
            id_lists.append(SECTION.pack(self._size, 8 * len(attr.ids)))
            self.write(struct.pack(f"<{len(attr.ids)}Q", *attr.ids))
        attrs_at = self._size
        for attr, id_list in zip(attrs, id_lists, strict=True):
            self.write(attr.raw.ljust(attr_size, b"\0") + id_list)
        self._flush(memoryview(self._pending))

        table = attr_size + SECTION.size, attrs_at, self._size - attrs_at
        bits = sum(1 << bit for bit in kept).to_bytes(32, "little")
        self.file.fill_in(FILE_HEADER.pack(MAGIC, FILE_HEADER.size, *table, *data, bits))
        self.file.close()


def switch_record(switch: ContextSwitch, cpu: int) -> bytes:
    who = writer.SampleId(switch.pid, switch.tid, switch.time, cpu)
    if switch.kind == "start":
        return writer.itrace_start(who)
    misc = MISC_SWITCH_OUT if switch.kind == "out" else 0
    if switch.other_pid is None or switch.other_tid is None:
        return writer.record(RecordType.SWITCH, who.pack(), misc)
    other = TASK_ID.pack(switch.other_pid, switch.other_tid)
    return writer.record(RecordType.SWITCH_CPU_WIDE, other + who.pack(), misc)
