"""Events, and the layouts that they give to samples and to the trailers of other records."""

import enum
import functools
import struct
from typing import NamedTuple

from ptcap.reader.perfdata.event_attr import EventAttr, Flag
from ptcap.reader.perfdata.framing import HEADER, U32, U64, Frame, RecordType

ATTR_SIZE_VER0 = 64


class Field(enum.IntEnum):
    """enum perf_event_sample_format."""

    IP = 1 << 0
    TID = 1 << 1
    TIME = 1 << 2
    ADDR = 1 << 3
    READ = 1 << 4
    CALLCHAIN = 1 << 5
    ID = 1 << 6
    CPU = 1 << 7
    PERIOD = 1 << 8
    STREAM_ID = 1 << 9
    RAW = 1 << 10
    BRANCH_STACK = 1 << 11
    REGS_USER = 1 << 12
    STACK_USER = 1 << 13
    WEIGHT = 1 << 14
    DATA_SRC = 1 << 15
    IDENTIFIER = 1 << 16
    TRANSACTION = 1 << 17
    REGS_INTR = 1 << 18
    PHYS_ADDR = 1 << 19
    AUX = 1 << 20
    CGROUP = 1 << 21
    DATA_PAGE_SIZE = 1 << 22
    CODE_PAGE_SIZE = 1 << 23
    WEIGHT_STRUCT = 1 << 24


KNOWN_FIELDS = sum(Field)
# The 8-byte fields that end other records, and those that start a sample, in their order.
TRAILER = (Field.TID, Field.TIME, Field.ID, Field.STREAM_ID, Field.CPU, Field.IDENTIFIER)
_LEADER = (Field.IDENTIFIER, Field.IP, *TRAILER[:2], Field.ADDR, *TRAILER[2:5], Field.PERIOD)
_READ_TIMES, _READ_PER_VALUE, _READ_GROUP, _KNOWN_READ = 0b00011, 0b10100, 0b01000, 0b11111
_BRANCH_HW_INDEX, _BRANCH_COUNTERS, _BRANCH_ENTRY = 1 << 17, 1 << 19, 24


class Attr(NamedTuple):
    """struct perf_event_attr, with the ids that its records carry. `raw` is the whole struct."""

    type: int
    config: int
    sample_type: int
    read_format: int
    flags: int
    branch_sample_type: int
    sample_regs_user: int
    sample_regs_intr: int
    aux_sample_size: int
    ids: tuple[int, ...]
    raw: bytes


def parse_attr(raw: bytes, ids: bytes) -> Attr:
    attr = EventAttr.unpack(raw)
    fields = (getattr(attr, name) for name in Attr._fields[:-2])
    return Attr._make((*fields, struct.unpack_from(f"<{len(ids) // 8}Q", ids), raw))


class SampleId(NamedTuple):
    """struct sample_id: who, when and where. A field that was not recorded is None."""

    pid: int | None = None
    tid: int | None = None
    time: int | None = None
    id: int | None = None
    cpu: int | None = None


class Sample(NamedTuple):
    """PERF_RECORD_SAMPLE. `aux` is its piece of the AUX area, and `raw` a tracepoint's data."""

    misc: int
    ip: int | None
    addr: int | None
    period: int | None
    callchain: tuple[int, ...]
    raw: bytes
    aux: bytes
    sample_id: SampleId


class _Words:
    """Where each of a run of optional 8-byte fields is."""

    def __init__(self, order: tuple[Field, ...], sample_type: int) -> None:
        present = [field for field in order if sample_type & field]
        self.layout = struct.Struct(f"<{len(present)}Q")
        self.index = {field: index for index, field in enumerate(present)}
        self.id = self.index.get(Field.IDENTIFIER, self.index.get(Field.ID))
        self._places = [self.index.get(field) for field in (Field.TID, Field.TIME, Field.CPU)]

    def sample_id(self, words: tuple[int, ...]) -> SampleId:
        task, time, cpu = self._places
        return SampleId(
            None if task is None else _signed(words[task]),
            None if task is None else _signed(words[task] >> 32),
            None if time is None else words[time],
            None if self.id is None else words[self.id],
            None if cpu is None else _signed(words[cpu]),
        )


def _signed(word: int) -> int:
    return ((word & 0xFFFFFFFF) ^ 0x80000000) - 0x80000000


_words = functools.lru_cache(64)(_Words)


class _Event:
    def __init__(self, attr: Attr) -> None:
        self.attr = attr
        self.leader = _words(_LEADER, attr.sample_type)
        self.trailer = _words(TRAILER, attr.sample_type if attr.flags & Flag.SAMPLE_ID_ALL else 0)


_NO_EVENT = _Event(parse_attr(b"", b""))


class AttrIndex:
    """A recording's attrs. It finds the one that a record belongs to."""

    def __init__(self) -> None:
        self.attrs: list[Attr] = []
        self._first = _NO_EVENT
        self._by_id: dict[int, _Event] = {}

    def add(self, attr: Attr) -> None:
        event = _Event(attr)
        if not self.attrs:
            self._first = event
        self.attrs.append(attr)
        self._by_id.update(dict.fromkeys(attr.ids, event))

    def _event_of(self, frame: Frame) -> _Event:
        # Every event of a recording has its id at the same place.
        first = self._first
        words = first.leader if frame.type == RecordType.SAMPLE else first.trailer
        if words.id is None or len(self.attrs) == 1:
            return first
        start = HEADER.size if words is first.leader else len(frame.data) - words.layout.size
        if start + 8 * words.id < HEADER.size:
            raise frame.too_short(HEADER.size + words.layout.size)
        return self._by_id.get(frame.unpack(U64, start + 8 * words.id)[0], first)

    def trailer(self, frame: Frame, body_size: int) -> tuple[SampleId, int]:
        """The trailer of a kernel record with at least `body_size` bytes before it; its start."""
        words = self._event_of(frame).trailer
        start = len(frame.data) - words.layout.size
        if start < HEADER.size + body_size:
            raise frame.too_short(HEADER.size + body_size + words.layout.size)
        return words.sample_id(words.layout.unpack_from(frame.data, start)), start

    def sample(self, frame: Frame) -> tuple[Sample, int]:
        """A sample, and where its AUX field starts."""
        event = self._event_of(frame)
        attr, leader = event.attr, event.leader
        fields = attr.sample_type
        if fields & Field.AUX and (fields & ~KNOWN_FIELDS or attr.read_format & ~_KNOWN_READ):
            raise frame.damaged(
                f"has fields that this ptcap does not know (sample_type {fields:#x}, read_format "
                f"{attr.read_format:#x}), so its trace cannot be found"
            )
        words = frame.unpack(leader.layout)
        ip, addr, period = (
            words[leader.index[field]] if fields & field else None
            for field in (Field.IP, Field.ADDR, Field.PERIOD)
        )
        cursor = _Cursor(frame, HEADER.size + leader.layout.size)
        if fields & Field.READ:
            cursor.skip_counts(attr.read_format)
        chain = cursor.take(8 * cursor.word()) if fields & Field.CALLCHAIN else b""
        raw = cursor.take(U32.unpack(cursor.take(4))[0]) if fields & Field.RAW else b""
        if fields & Field.AUX:
            cursor.skip_to_aux(attr)
        aux_at = cursor.at
        aux = cursor.take(cursor.word()) if fields & Field.AUX else b""
        callchain = struct.unpack(f"<{len(chain) // 8}Q", chain)
        sample_id = leader.sample_id(words)
        return Sample(frame.misc, ip, addr, period, callchain, raw, aux, sample_id), aux_at


class _Cursor:
    """Steps through a sample in the order of perf_output_sample, which is not that of the bits."""

    def __init__(self, frame: Frame, at: int) -> None:
        self._frame = frame
        self.at = at

    def take(self, size: int) -> bytes:
        self.at += size
        if self.at > len(self._frame.data):
            raise self._frame.too_short(self.at)
        return self._frame.data[self.at - size : self.at]

    def word(self) -> int:
        return int.from_bytes(self.take(8), "little")

    def skip_counts(self, read_format: int) -> None:
        values = self.word() if read_format & _READ_GROUP else 1
        per_value = 1 + (read_format & _READ_PER_VALUE).bit_count()
        self.take(8 * ((read_format & _READ_TIMES).bit_count() + values * per_value))

    def skip_to_aux(self, attr: Attr) -> None:
        fields = attr.sample_type
        if fields & Field.BRANCH_STACK:
            entry = _BRANCH_ENTRY + (8 if attr.branch_sample_type & _BRANCH_COUNTERS else 0)
            self.take(
                self.word() * entry + (8 if attr.branch_sample_type & _BRANCH_HW_INDEX else 0)
            )
        if fields & Field.REGS_USER and self.word():
            self.take(8 * attr.sample_regs_user.bit_count())
        if fields & Field.STACK_USER and (size := self.word()):
            self.take(size + 8)
        if fields & (Field.WEIGHT | Field.WEIGHT_STRUCT):
            self.word()
        self.take(8 * (fields & (Field.DATA_SRC | Field.TRANSACTION)).bit_count())
        if fields & Field.REGS_INTR and self.word():
            self.take(8 * attr.sample_regs_intr.bit_count())
        last = Field.PHYS_ADDR | Field.CGROUP | Field.DATA_PAGE_SIZE | Field.CODE_PAGE_SIZE
        self.take(8 * (fields & last).bit_count())
