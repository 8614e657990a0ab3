"""The one pass over a perf.data, which parts its trace from everything else."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ptcap.errors import FormatError, NoTraceError
from ptcap.reader.build.chunk_batches import Group, read_batch
from ptcap.reader.build.sideband import SidebandWriter
from ptcap.reader.build.streams import (
    CONTINUOUS,
    SAMPLE,
    SNAPSHOT,
    Facts,
    Owner,
    Streams,
    StreamWriter,
    owner_of,
)
from ptcap.reader.files import BLOCK, blocks_of, open_regular
from ptcap.reader.model import KERNEL_PID, SOFTWARE_CPU, Clock, Cpu, Mapping
from ptcap.reader.perfdata import settings
from ptcap.reader.perfdata.attrs import Field, SampleId
from ptcap.reader.perfdata.file import PerfData
from ptcap.reader.perfdata.framing import HEADER, Frame, Payload, RecordType
from ptcap.reader.perfdata.records import (
    AUX,
    AUXTRACE,
    AUXTRACE_INTEL_PT,
    KERNEL_RECORDS,
    MISC_FORK_EXEC,
    MISC_MMAP_BUILD_ID,
    MISC_MMAP_DATA,
    TASK_ID,
    Aux,
    AuxtraceInfo,
    BuildId,
    Comm,
    Exit,
    Fork,
    IdEntry,
    IdIndex,
    ItraceStart,
    Lost,
    LostSamples,
    Mmap,
    Mmap2,
    Record,
    TimeConv,
    parse,
)
from ptcap.reader.problems import Problem
from ptcap.reader.session import layout
from ptcap.reader.session.tasks import TaskEvent
from ptcap.text import plural

if TYPE_CHECKING:
    from ptcap.reader.build.origin import Origin

Progress = Callable[[int, int | None], None]

MAX_HISTORY = 4_000_000  # mappings and task events together
PROT_READ, PROT_READ_EXEC = 1, 5
_AUX_KINDS = {
    2: "Intel BTS",
    3: "Arm CoreSight",
    4: "Arm SPE",
    5: "s390 CPU-MF",
    6: "HiSilicon PTT",
}
_PMUS = ("hardware", "software", "tracepoint", "cache", "raw", "breakpoint")
_RECORD_PT = "record with `ptcap run`, or with `perf record -e intel_pt//u`"
_PARSED = [
    *(KERNEL_RECORDS.keys() - {RecordType.SWITCH, RecordType.SWITCH_CPU_WIDE}),
    *(RecordType.BUILD_ID, RecordType.ID_INDEX, RecordType.AUXTRACE_INFO, RecordType.TIME_CONV),
]


class Mapped(NamedTuple):
    """A mapping, with the device and inode by which its record names the file."""

    time: int
    mapping: Mapping
    inode: bytes | None


class SplitRecording:
    """Writes a session's trace/ and sideband.data, and keeps what the other files are made from.

    `origin` is given where ptcap made the recording. Then the part of a chunk that precedes the
    end of a cut file is known to be trace, and is kept.
    """

    def __init__(self, data: PerfData, directory: Path, origin: Origin | None = None) -> None:
        self.data = data
        self.streams: list[StreamWriter] = []
        self.problems: list[Problem] = []
        self.mapped: list[Mapped] = []
        self.task_events: list[TaskEvent] = []
        self.pids: dict[int, int] = {}  # by tid
        self.build_ids: dict[str, str] = {}  # by filename
        self.last_time = 0
        self.clock: Clock | None = None
        self.config = settings.pt_config(b"", [])
        self.cpu: Cpu | None = None
        self._origin = origin
        self._streams = (origin and origin.streams) or Streams(directory)
        self.sideband = SidebandWriter(directory / layout.SIDEBAND)
        self._history: list[Mapped | TaskEvent] = []
        self._aux_info: AuxtraceInfo | None = None
        self._info = settings.parse_info(b"")
        self._conversion: TimeConv | None = None
        self._queues: dict[int | None, IdEntry] = {}
        self._lost: dict[int | None, int] = {}  # by CPU
        self._lost_samples = 0
        self._sampled = False
        self._buffer = memoryview(bytearray(BLOCK))

    def close(self) -> None:
        self._streams.close()
        self.sideband.file.close()

    def read(self, progress: Progress | None = None) -> None:
        """Go through the records."""
        data = self.data
        self._sampled = any(attr.sample_type & Field.AUX for attr in data.attrs)
        wanted = [*_PARSED, RecordType.SAMPLE] if self._sampled else _PARSED
        shortcut = functools.partial(self._add_batch, progress)
        for frame in data._frames(wanted, self.sideband.write, shortcut):
            if frame.payload:
                if frame.type == RecordType.AUXTRACE:
                    self._add_chunk(frame, frame.payload)
            elif frame.type == RecordType.SAMPLE:
                self._add_sample(frame)
            else:
                self.sideband.write(frame.data)
                self._note(frame, parse(frame, data._attr_index))
            if progress:
                progress(*data._progress())

    def stream(self, owner: Owner, index: int) -> StreamWriter:
        """For trace that the file does not hold."""
        return self._streams.writer(owner, index)

    def adopt_lean_streams(self, folder: Path) -> None:
        """A lean recording that was cut off has its trace in that folder, and not in perf.data."""
        for path in () if self._streams.ledgers else sorted(folder.glob("trace/tid*.pt")):
            with contextlib.suppress(ValueError), open_regular(path) as file:
                writer = self._streams.writer(Owner(None, int(path.stem.removeprefix("tid"))))
                writer.add(CONTINUOUS, 0, 0, blocks_of(file.fileno()))

    def finish(self) -> None:
        """Complete the files, and put what was read in order."""
        data = self.data
        if self._aux_info:
            self.config = settings.pt_config(self._aux_info.priv, data.attrs)
        self.cpu = settings.cpu(data.features.cpuid, data.attrs, self.config)
        # The software backend empties its ring at each snapshot, so equal bytes are no repeat.
        facts = Facts(
            self.config.tsc,
            bool(data.cut),
            overlaps=self.cpu != SOFTWARE_CPU,
            true_offsets=bool(self._origin and self._origin.ring_offsets) and not self._sampled,
        )
        self.streams, self.problems = self._streams.finish(facts)
        if not self.streams:
            raise self._no_trace()
        self.sideband.finish(data.attrs, data.features.raw)
        self.build_ids |= {entry.filename: entry.build_id for entry in data.features.build_ids}
        self._report_lost_records()
        if data.cut:
            message = f"the recording is unfinished: {data.cut}"
            remedy = "let perf end by itself or with SIGINT, on a disk with room; copy all of it"
            if self._origin or self.cpu == SOFTWARE_CPU:
                remedy = "record again, on a disk with room, and let ptcap end by itself"
            self.problems.append(Problem("unfinished", message, remedy=remedy))
        self._history.sort(key=lambda entry: entry.time)  # perf drains its rings CPU by CPU
        for entry in self._history:
            if isinstance(entry, Mapped):
                self.mapped.append(entry)
            else:
                self.task_events.append(entry._replace(mappings=len(self.mapped)))
            self.last_time = max(self.last_time, entry.time)
        self._history.clear()

    def _note(self, frame: Frame, record: Record) -> None:
        match record:
            case Aux(sample_id=who):
                self._streams.ledgers[self._owner(who)].add(record)
                self.last_time = max(self.last_time, who.time or 0)
            case Mmap() | Mmap2():
                self._remember(frame, record.pid, record.tid, _mapped(record))
            case Comm() | Fork() | Exit():
                self._remember(frame, record.pid, record.tid, _task_event(record))
            case ItraceStart():
                self.pids.setdefault(record.tid, record.pid)
            case Lost(sample_id=who):
                self._lost[who.cpu] = self._lost.get(who.cpu, 0) + record.lost
            case LostSamples():
                self._lost_samples += record.lost
            case BuildId():
                self.build_ids[record.filename] = record.build_id
            case IdIndex():
                self._queues |= {entry.id: entry for entry in record.entries}
            case TimeConv():
                self._conversion = record
                self.clock = settings.clock(self._info, record)
            case AuxtraceInfo():
                self._aux_info = record
                if record.type != AUXTRACE_INTEL_PT:
                    kind = _AUX_KINDS.get(record.type, f"of the unknown kind {record.type}")
                    problem = f"the AUX data in {self.data.name} is {kind}, not Intel PT"
                    raise NoTraceError(problem, remedy="read it with `perf script`")
                self._info = settings.parse_info(record.priv)
                self.clock = settings.clock(self._info, self._conversion)

    def _remember(self, frame: Frame, pid: int, tid: int, entry: Mapped | TaskEvent) -> None:
        if len(self._history) == MAX_HISTORY:
            raise FormatError(
                f"the recording has over {MAX_HISTORY:,} mappings, forks and exits",
                remedy="record fewer processes, or for a shorter time",
                offset=frame.offset,
            )
        self._history.append(entry)
        if pid != KERNEL_PID:
            self.pids.setdefault(tid, pid)

    def _owner(self, who: SampleId) -> Owner:
        """Whose buffer an AUX record or a sample is about."""
        queue = self._queues.get(who.id)
        if self._info.per_cpu_mmaps:
            cpu = queue.cpu if queue and queue.cpu >= 0 else who.cpu
            if cpu is not None and cpu >= 0:
                return Owner(cpu, None)
        if queue and queue.cpu < 0 <= queue.tid:
            return Owner(None, queue.tid)
        return Owner(None, -1 if who.tid is None else who.tid)

    def _require_info(self, frame: Frame) -> None:
        if not self._aux_info:
            raise frame.damaged("holds AUX data, but no AUXTRACE_INFO has said of what kind")

    def _add_chunk(self, frame: Frame, payload: Payload) -> None:
        self._require_info(frame)
        size, offset, reference, idx, tid, cpu = frame.unpack(AUXTRACE)
        if not size:
            return
        kind = SNAPSHOT if self._info.snapshot_mode or self._sampled else CONTINUOUS
        writer = self._streams.writer(owner_of(cpu, tid), 0 if self._sampled else idx)
        if self._origin and kind == CONTINUOUS and (place := payload.place):
            writer.share(offset, *place, size)
        writer.add_whole(kind, offset, reference, payload.blocks(), 1 if self._origin else size)

    def _add_batch(
        self, progress: Progress | None, descriptor: int, start: int, end: int, wanted: bytes
    ) -> int:
        if not self._aux_info or self._info.snapshot_mode or self._sampled:
            return start
        batch = read_batch(descriptor, start, end, wanted, self._aux_time_at)
        self.sideband.write(batch.kept)
        for group in batch.groups:
            if group.frame.type == RecordType.AUX:
                self._add_aux_records(group)
            else:
                _, offset, reference, idx, tid, cpu = group.frame.unpack(AUXTRACE)
                writer = self._streams.writer(owner_of(cpu, tid), idx)
                blocks = group.blocks(descriptor, self._buffer, writer.file)
                writer.add_whole(CONTINUOUS, offset, reference, blocks, group.size)
        if progress:
            progress(*self.data._progress())
        return batch.end

    @functools.cached_property
    def _aux_time_at(self) -> int:
        """Where AUX records have their time: after the task, unless any PT event lacks either."""
        both = Field.TID | Field.TIME
        events = (attr for attr in self.data.attrs if attr.type == self._info.pmu_type)
        timed = all(attr.sample_type & both == both for attr in events)
        return HEADER.size + AUX.size + TASK_ID.size if timed else 0

    def _add_aux_records(self, group: Group) -> None:
        last = parse(group.frame, self.data._attr_index)
        assert isinstance(last, Aux)
        ends = [start + size for start, size in group.extents()]
        self._streams.ledgers[self._owner(last.sample_id)].ends.extend(ends[:-1])
        self._note(
            group.frame, last._replace(aux_offset=ends[-1] - group.size, aux_size=group.size)
        )

    def _add_sample(self, frame: Frame) -> None:
        sample, aux_at = self.data._attr_index.sample(frame)
        if not sample.aux:
            self.sideband.write(frame.data)
            return
        self._require_info(frame)
        emptied = frame.data[HEADER.size : aux_at] + bytes(8)
        self.sideband.write(
            HEADER.pack(frame.type, frame.misc, HEADER.size + len(emptied)) + emptied
        )
        who = sample.sample_id
        reference = self.clock.to_tsc(who.time) if self.clock and who.time else 0
        self._streams.writer(self._owner(who)).add(SAMPLE, 0, reference, [sample.aux])

    def _report_lost_records(self) -> None:
        remedy = "give perf a larger side-band buffer (-m PAGES), or trace fewer processes"
        if self._origin:
            remedy = "trace fewer processes at once, or on fewer CPUs"
        files = {stream.owner.cpu: stream.name for stream in self.streams}
        # One loss can be counted both ways, and only LOST_SAMPLES counts that at the very end.
        unplaced = self._lost_samples - sum(self._lost.values())
        for cpu, count in [*self._lost.items(), (None, unplaced)]:
            if count > 0:
                where = "" if cpu is None else f" on CPU {cpu}"
                message = (
                    f"the kernel lost {plural(count, 'side-band record')}{where}, "
                    "so mappings and thread switches may be missing"
                )
                stream = None if cpu is None else files.get(cpu)
                self.problems.append(Problem("lost-records", message, stream, remedy=remedy))

    def _no_trace(self) -> NoTraceError:
        data = self.data
        if data.cut and (self._aux_info or not self._history):
            problem = f"{data.name} holds no Intel PT before it stops: {data.cut}"
            return NoTraceError(problem, remedy="copy all of it, or record again")
        if self._aux_info:
            causes = "the target ran on no traced CPU, or no address filter matched its code"
            if self._info.snapshot_mode or self._sampled:
                causes = f"no snapshot or sample was taken, {causes}"
            return NoTraceError(
                f"Intel PT was set up in {data.name}, but the trace is empty",
                remedy=f"see whether {causes}",
            )
        pmus = dict(enumerate(_PMUS)) | data.features.pmu_names
        names = data.features.event_names or [
            f"{pmus.get(attr.type, f'PMU {attr.type}')} event {attr.config:#x}"
            for attr in data.attrs
        ]
        names = list(dict.fromkeys(names))
        events = ", ".join(names[:8]) + (f" and {len(names) - 8:,} more" if names[8:] else "")
        return NoTraceError(
            f"{data.name} holds no Intel PT; it recorded {events or 'no events'}", remedy=_RECORD_PT
        )


def _mapped(record: Mmap | Mmap2) -> Mapped:
    time, filename = record.sample_id.time or 0, sys.intern(record.filename)
    place = record.pid, record.tid, record.addr, record.len, record.pgoff
    if isinstance(record, Mmap):
        prot = PROT_READ if record.misc & MISC_MMAP_DATA else PROT_READ_EXEC
        return Mapped(time, Mapping(*place, prot, 0, filename, None, time), None)
    mapping = Mapping(*place, record.prot, record.flags, filename, record.build_id, time)
    has_inode = not record.misc & MISC_MMAP_BUILD_ID and any(record.inode[8:16])
    return Mapped(time, mapping, record.inode if has_inode else None)


def _task_event(record: Comm | Fork | Exit) -> TaskEvent:
    # Where the trailers have no time, the order of the file is all that relates the records.
    time = record.sample_id.time or 0
    if isinstance(record, Comm):
        kind = "exec" if record.exec else "name"
        return TaskEvent(kind, time, record.pid, record.tid, name=record.comm)
    kind = "exit"
    if isinstance(record, Fork):
        made_up = record.misc & MISC_FORK_EXEC or not (record.time or time)
        kind = "found" if made_up else "fork"
    return TaskEvent(kind, time, record.pid, record.tid, record.ppid, record.ptid)
