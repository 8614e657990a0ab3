"""Making a session from traces and code that came with no perf.data."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ptcap.reader.build.assemble import assemble
from ptcap.reader.build.image_search import Search
from ptcap.reader.build.images import Images
from ptcap.reader.build.sideband import switch_record
from ptcap.reader.build.split_recording import Mapped, Progress, SplitRecording
from ptcap.reader.build.streams import CONTINUOUS, Owner
from ptcap.reader.files import BLOCK
from ptcap.reader.model import Clock, Cpu, Mapping, PtConfig, Segment
from ptcap.reader.perfdata import writer
from ptcap.reader.perfdata.features import Feature
from ptcap.reader.perfdata.file import PerfData
from ptcap.reader.problems import Problem
from ptcap.reader.session import layout
from ptcap.reader.session.tasks import ContextSwitch, TaskEvent


class Piece(NamedTuple):
    """Trace without a break. `kind` and `reference` are as for a segment."""

    data: memoryview
    kind: str
    reference: int


class Trace(NamedTuple):
    owner: Owner
    pid: int | None
    pieces: list[Piece]


@dataclass
class Parts:
    """`source` is the kind of input. The `image` of a mapping is the file to copy."""

    source: str
    traces: list[Trace] = field(default_factory=list)
    mappings: list[Mapping] = field(default_factory=list)
    tasks: list[TaskEvent] = field(default_factory=list)
    switches: dict[int, list[ContextSwitch]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    cpu: Cpu | None = None
    clock: Clock | None = None
    config: PtConfig | None = None

    @property
    def pids(self) -> set[int]:
        return {each.pid for each in self.tasks} | {t.pid for t in self.traces if t.pid is not None}


def build(directory: Path, parts: Parts, progress: Progress | None) -> None:
    assert parts.config
    path = directory / layout.PERF_DATA
    _write_sideband(path, parts, parts.config)
    with PerfData(path) as data, contextlib.closing(SplitRecording(data, directory)) as recording:
        data.name = "the input"
        recording.read()
        segments = _add_traces(recording, parts.traces, progress)
        recording.finish()
    path.unlink()
    for stream in recording.streams:
        stream.segments = segments[stream.name]
    recording.cpu, recording.clock, recording.config = parts.cpu, parts.clock, parts.config
    recording.pids |= {t.owner.tid: t.pid for t in parts.traces if t.owner.tid and t.pid}
    recording.mapped = [Mapped(mapping.time, mapping, None) for mapping in parts.mappings]
    recording.task_events = list(dict.fromkeys(parts.tasks))
    recording.problems += parts.problems
    images = Images(directory, Search(given=True))
    assemble(directory, recording, images, None, source=parts.source)


def _write_sideband(path: Path, parts: Parts, config: PtConfig) -> None:
    events = [(writer.pt_attr(config.pmu_type, config.config), [1])]
    with contextlib.closing(writer.PerfDataWriter(path, events)) as file:
        file.write(writer.auxtrace_info(pmu_type=config.pmu_type, clock=None))
        for cpu, switches in parts.switches.items():
            file.write(b"".join(switch_record(switch, cpu) for switch in switches))
        features = writer.host_features(",".join(map(str, parts.cpu or ())))
        kept = (Feature.ARCH, Feature.CPUID) if parts.cpu else (Feature.ARCH,)
        file.finish({feature: features[feature] for feature in kept})


def _add_traces(
    recording: SplitRecording, traces: list[Trace], progress: Progress | None
) -> dict[str, list[Segment]]:
    """The segments of each stream, by its name."""
    found: dict[str, list[Segment]] = {}
    done, total = 0, sum(len(piece.data) for trace in traces for piece in trace.pieces)
    for index, trace in enumerate(traces):
        stream, end = recording.stream(trace.owner, index), 0
        segments = found[stream.name] = []
        for data, kind, reference in trace.pieces:
            segments += [Segment(end, len(data), kind, reference, end, False)] * bool(len(data))
            for start in range(0, len(data), BLOCK):
                size = stream.add(CONTINUOUS, end, reference, [data[start : start + BLOCK]])
                end, done = end + size, done + size
                if progress:
                    progress(done, total)
    return found
