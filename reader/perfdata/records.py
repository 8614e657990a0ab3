"""The records of perf.data, under the names of their C structs."""

import os
import struct
from collections.abc import Callable
from typing import NamedTuple

from ptcap.reader.perfdata.attrs import AttrIndex, Sample, SampleId
from ptcap.reader.perfdata.framing import HEADER, U32, U64, Frame, RecordType

MISC_KERNEL, MISC_USER = 1, 2
MISC_MMAP_DATA = MISC_COMM_EXEC = MISC_FORK_EXEC = MISC_SWITCH_OUT = 0x2000
MISC_MMAP_BUILD_ID = 0x4000
MISC_BUILD_ID_SIZE = 0x8000
AUX_TRUNCATED, AUX_OVERWRITE, AUX_PARTIAL = 1, 2, 4
AUXTRACE_INTEL_PT = 1

TASK_ID = struct.Struct("<ii")
MMAP = struct.Struct("<iiQQQ")
MMAP2 = struct.Struct("<iiQQQ24sII")
INODE = struct.Struct("<IIQQ")  # major, minor, inode, generation
TASK = struct.Struct("<iiiiQ")
LOST = struct.Struct("<QQ")
AUX = struct.Struct("<QQQ")
AUXTRACE = struct.Struct("<QQQIii4x")
ID_ENTRY = struct.Struct("<QQi4xi4x")
TIME_CONV = struct.Struct("<QQQ")
TIME_CONV_SHORT = struct.Struct("<QQx?")
BUILD_ID = struct.Struct("<i20sB3x")
_NOTHING = struct.Struct("")


class Mmap(NamedTuple):
    """PERF_RECORD_MMAP. The kernel and its modules have pid -1."""

    misc: int
    pid: int
    tid: int
    addr: int
    len: int
    pgoff: int
    filename: str
    sample_id: SampleId


class Mmap2(NamedTuple):
    """PERF_RECORD_MMAP2. `inode` is the raw 24 bytes: device and inode, or else a build-id."""

    misc: int
    pid: int
    tid: int
    addr: int
    len: int
    pgoff: int
    inode: bytes
    prot: int
    flags: int
    filename: str
    sample_id: SampleId

    @property
    def build_id(self) -> str | None:
        """In hex, where the record has one."""
        if self.misc & MISC_MMAP_BUILD_ID:
            return self.inode[4 : 4 + self.inode[0]].hex() or None
        return None


class Comm(NamedTuple):
    """PERF_RECORD_COMM: a thread's new name, given by an exec or not."""

    misc: int
    pid: int
    tid: int
    comm: str
    sample_id: SampleId

    @property
    def exec(self) -> bool:
        return bool(self.misc & MISC_COMM_EXEC)


class Fork(NamedTuple):
    """PERF_RECORD_FORK. A new thread has `pid == ppid`."""

    misc: int
    pid: int
    ppid: int
    tid: int
    ptid: int
    time: int
    sample_id: SampleId


class Exit(NamedTuple):
    """PERF_RECORD_EXIT."""

    misc: int
    pid: int
    ppid: int
    tid: int
    ptid: int
    time: int
    sample_id: SampleId


class Lost(NamedTuple):
    """PERF_RECORD_LOST: records that did not fit the ordinary ring."""

    misc: int
    id: int
    lost: int
    sample_id: SampleId


class LostSamples(NamedTuple):
    """PERF_RECORD_LOST_SAMPLES. It may count the same loss as a LOST record."""

    misc: int
    lost: int
    sample_id: SampleId


class Aux(NamedTuple):
    """PERF_RECORD_AUX: the kernel's account of a piece of trace."""

    misc: int
    aux_offset: int
    aux_size: int
    flags: int
    sample_id: SampleId


class ItraceStart(NamedTuple):
    """PERF_RECORD_ITRACE_START: the thread with which a trace begins."""

    misc: int
    pid: int
    tid: int
    sample_id: SampleId


class Switch(NamedTuple):
    """PERF_RECORD_SWITCH, or SWITCH_CPU_WIDE, which alone names the other task."""

    misc: int
    next_prev_pid: int | None
    next_prev_tid: int | None
    sample_id: SampleId

    @property
    def out(self) -> bool:
        """Whether the task in `sample_id` is leaving the CPU."""
        return bool(self.misc & MISC_SWITCH_OUT)


class Auxtrace(NamedTuple):
    """struct perf_record_auxtrace, and the trace that follows it."""

    size: int  # with up to 7 bytes of padding
    offset: int  # in the AUX stream, not in the file
    reference: int  # the TSC when perf copied it
    idx: int
    tid: int  # per CPU, only the first target thread
    cpu: int  # -1 when recording per thread
    data: memoryview


class AuxtraceInfo(NamedTuple):
    """struct perf_record_auxtrace_info. `type` is 1 for Intel PT."""

    type: int
    priv: bytes


class IdEntry(NamedTuple):
    """struct id_index_entry: the buffer that an event id writes to."""

    id: int
    idx: int
    cpu: int
    tid: int


class IdIndex(NamedTuple):
    """struct perf_record_id_index."""

    entries: tuple[IdEntry, ...]


class TimeConv(NamedTuple):
    """struct perf_record_time_conv. `time_mask` is 0 unless the counter is a short one."""

    time_shift: int
    time_mult: int
    time_zero: int
    time_cycles: int = 0
    time_mask: int = 0


class BuildId(NamedTuple):
    """struct perf_record_header_build_id. An older perf pads `build_id` to 20 bytes."""

    pid: int
    build_id: str
    filename: str


class Unparsed(NamedTuple):
    """A record of any other type. `body` lies between its header and its trailer, if any."""

    type: int
    misc: int
    body: bytes
    sample_id: SampleId


Record = (
    Mmap | Mmap2 | Comm | Fork | Exit | Lost | LostSamples | Aux | ItraceStart | Switch | Sample
) | (Auxtrace | AuxtraceInfo | IdIndex | TimeConv | BuildId | Unparsed)

# The kernel's records: their class, their fixed fields, and whether a name follows those.
KERNEL_RECORDS: dict[int, tuple[Callable[..., Record], struct.Struct, bool]] = {
    RecordType.MMAP: (Mmap, MMAP, True),
    RecordType.MMAP2: (Mmap2, MMAP2, True),
    RecordType.COMM: (Comm, TASK_ID, True),
    RecordType.FORK: (Fork, TASK, False),
    RecordType.EXIT: (Exit, TASK, False),
    RecordType.LOST: (Lost, LOST, False),
    RecordType.LOST_SAMPLES: (LostSamples, U64, False),
    RecordType.AUX: (Aux, AUX, False),
    RecordType.ITRACE_START: (ItraceStart, TASK_ID, False),
    RecordType.SWITCH: (lambda misc, who: Switch(misc, None, None, who), _NOTHING, False),
    RecordType.SWITCH_CPU_WIDE: (Switch, TASK_ID, False),
}


def text(data: bytes) -> str:
    """A NUL-padded name."""
    return os.fsdecode(data.partition(b"\0")[0])


def parse(frame: Frame, events: AttrIndex) -> Record:
    """The typed form of a record."""
    if known := KERNEL_RECORDS.get(frame.type):
        make, layout, named = known
        sample_id, end = events.trailer(frame, layout.size)
        fields = layout.unpack_from(frame.data, HEADER.size)
        if named:
            name = text(frame.data[HEADER.size + layout.size : end])
            return make(frame.misc, *fields, name, sample_id)
        return make(frame.misc, *fields, sample_id)
    match frame.type:
        case RecordType.SAMPLE:
            return events.sample(frame)[0]
        case RecordType.AUXTRACE if frame.payload:
            return Auxtrace._make((*frame.unpack(AUXTRACE), frame.payload.read()))
        case RecordType.AUXTRACE_INFO:
            return AuxtraceInfo(frame.unpack(U32)[0], frame.data[HEADER.size + 8 :])
        case RecordType.ID_INDEX:
            return _id_index(frame)
        case RecordType.TIME_CONV:
            return _time_conv(frame)
        case RecordType.BUILD_ID:
            return parse_build_id(frame)
    from_kernel = frame.type < RecordType.ATTR
    sample_id, end = events.trailer(frame, 0) if from_kernel else (SampleId(), len(frame.data))
    return Unparsed(frame.type, frame.misc, frame.data[HEADER.size : end], sample_id)


def _id_index(frame: Frame) -> IdIndex:
    start = HEADER.size + U64.size
    end = start + frame.unpack(U64)[0] * ID_ENTRY.size
    if end > len(frame.data):
        raise frame.too_short(end)
    return IdIndex(tuple(map(IdEntry._make, ID_ENTRY.iter_unpack(frame.data[start:end]))))


def _time_conv(frame: Frame) -> TimeConv:
    conversion = TimeConv(*frame.unpack(TIME_CONV))
    at = HEADER.size + TIME_CONV.size
    if len(frame.data) > at:
        cycles, mask, short = frame.unpack(TIME_CONV_SHORT, at)
        if short:
            return conversion._replace(time_cycles=cycles, time_mask=mask)
    return conversion


def parse_build_id(frame: Frame) -> BuildId:
    """A BUILD_ID record, or an entry of the feature section that has the same layout."""
    pid, build_id, size = frame.unpack(BUILD_ID)
    if frame.misc & MISC_BUILD_ID_SIZE:
        build_id = build_id[:size]
    return BuildId(pid, build_id.hex(), text(frame.data[HEADER.size + BUILD_ID.size :]))
