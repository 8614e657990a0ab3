"""The recording's files: the side-band records, and the trace on its way to the encoder."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Iterable

from ptcap.capture.backend import Job
from ptcap.capture.host._native import read_tsc
from ptcap.capture.software.output.clock import Clock
from ptcap.capture.software.output.generated_code import GeneratedCode, Version
from ptcap.capture.software.output.log import Entries, Log
from ptcap.capture.software.output.perf_maps import PerfMaps
from ptcap.capture.software.output.side_files import SideFiles
from ptcap.capture.software.output.streams import Streams
from ptcap.capture.software.output.trace_stores import InPerfData, InStreams, TraceStore
from ptcap.capture.software.output.worker import Worker
from ptcap.capture.target import procfs
from ptcap.capture.target.process_notes import ProcessNotes
from ptcap.reader.build import streams
from ptcap.reader.build.origin import SavedCode
from ptcap.reader.perfdata import writer

_PMU_TYPE = 8  # any will do, if the attr and AUXTRACE_INFO agree
_PT, _TSC, _NORETCOMP, _BRANCH, _PSB_PERIOD_4K = 1, 1 << 10, 1 << 11, 1 << 13, 1 << 24
_CPUID = "ptcap,0,0,0"  # no real CPU, so that no decoder applies errata
_BATCH, _RING_BATCH = 64 << 10, 4 << 10  # a ring keeps the generated code of whole batches
_GATHERED = 64 << 10  # since each write hands the GIL to the tracer and back, and so delays it


class Output:
    """Takes logs and side-band events from the tracer, in order."""

    def __init__(self, job: Job, *, timed: bool, compress_returns: bool, filters: str) -> None:
        self.perf_maps = PerfMaps()
        self.processes = ProcessNotes()
        self.code_replaced = False  # whether an address has held two versions of code
        self.last_birth = 0  # of any code
        self._job = job
        self.clock = Clock()
        self._generated = GeneratedCode(job.directory, self._announce, bool(job.options.last))
        self._has_generated = False
        config = _PT | _BRANCH | _PSB_PERIOD_4K | _TSC * timed | _NORETCOMP * (not compress_returns)
        self._events = [(writer.pt_attr(_PMU_TYPE, config), [1])]
        # A lean stream's trace must not get to the disk before the records of its code.
        gather = 0 if job.options.lean else _GATHERED
        self._file = writer.PerfDataWriter(job.directory / "perf.data", self._events, gather=gather)
        settings = (timed, compress_returns, bool(job.options.filter))
        snapshot = bool(job.options.last)
        self._store: TraceStore = (
            InStreams(job.directory, snapshots=snapshot)
            if job.options.lean
            else InPerfData(self._file, snapshots=snapshot)
        )
        self._beside = SideFiles(job.directory)
        self._streams = Streams(
            self._store,
            self._beside,
            settings,
            job.options.last,
            has_values=bool(job.options.values),
        )
        self._worker = Worker(job.target.cpus or (), self._file.flush)
        self._submit, self.hand_over = self._worker.submit, self._worker.hand_over
        self.meanwhile = self._worker.meanwhile
        conversion = self.clock.conversion
        self._write(writer.time_conv(*conversion))
        self._write(
            writer.auxtrace_info(
                pmu_type=_PMU_TYPE, clock=conversion, snapshot=snapshot, filter=os.fsencode(filters)
            )
        )

    @property
    def error(self) -> Exception | None:
        """Why nothing more is being written."""
        return self._worker.error

    @property
    def size(self) -> int:
        return self._file.size + self._store.size + self._generated.size + self._beside.size

    @property
    def lean_streams(self) -> streams.Streams | None:
        return self._store.streams() if isinstance(self._store, InStreams) else None

    @property
    def saved_code(self) -> list[SavedCode]:
        return self._generated.saved

    @property
    def holds_much_code(self) -> bool:
        """Whether the flight recorder would gain by `forget_code`."""
        return self._generated.crowded

    def new_log(self, pid: int, tid: int, ranges: Callable[[], bytes]) -> Log:
        """The log of a thread. `ranges` gives its process's filter, packed for the encoder."""

        def send(entries: Entries) -> None:
            self._submit(self._streams.add, pid, tid, entries, ranges(), self._has_generated)

        return Log(send, self._worker.always, _RING_BATCH if self._job.options.last else _BATCH)

    def named(self, pid: int, tid: int, name: bytes, *, exec: bool = False) -> None:
        self._write(writer.comm(self._now(pid, tid), name, exec=exec))

    def forked(self, pid: int, tid: int, parent_pid: int, parent_tid: int) -> None:
        self._write(writer.fork(self._now(pid, tid), parent_pid, parent_tid))

    def exited(self, pid: int, tid: int) -> None:
        self._write(writer.exit(self._now(pid, tid), pid))

    def executed(self, pid: int) -> None:
        self.processes.executed(self.clock.nanoseconds(read_tsc()), pid)

    def reaped(self, pid: int, status: int) -> None:
        self.processes.exited(self.clock.nanoseconds(read_tsc()), pid, status)
        self.processes.pack()

    def ended(self, tid: int) -> None:
        """The thread's log is complete, and has been flushed."""
        self._submit(self._streams.end, tid)

    def mapped(self, pids: set[int], area: procfs.Area, build_id: bytes | None) -> int:
        """Announce code, and return the TSC from which decoders know it."""
        born = self.last_birth = read_tsc()
        self._write(_mmap2(pids, self.clock.nanoseconds(born), area, build_id))
        return born

    def generated(self, pids: set[int], address: int, code: bytes) -> int:
        """Save and announce a version of code that no file holds."""
        born = self.last_birth = read_tsc()
        self._has_generated = True
        time, names = self.clock.nanoseconds(born), self.perf_maps.size(min(pids))
        version = Version(born, time, tuple(sorted(pids)), address, code, names)
        self._submit(self._generated.add, version)
        return born

    def straddled(self, born: int, older: int) -> None:
        """An instruction lies in two pages, which have these births."""
        self._submit(self._generated.join, born, older)

    def forget_code(self, births: set[int]) -> None:
        """Drop the generated code that is in no ring, and has none of these births."""
        self._submit(lambda: self._generated.keep_only(births | self._streams.births()))
        self.drain()

    def snapshot(self) -> None:
        self._submit(lambda: self._generated.save_held(self._streams.births()))
        self._submit(self._streams.snapshot)
        self.hand_over()

    def drain(self) -> None:
        """Wait until all that has been sent is written."""
        self._submit(self._store.flush)
        self._submit(self._file.flush)
        self._worker.drain()

    def close(self) -> None:
        features = writer.host_features(_CPUID) | writer.event_names(self._events, "intel_pt//u")
        self._submit(self._store.flush)
        self._submit(self._file.finish, features)
        self._worker.close()
        self._file.close()

    def _now(self, pid: int, tid: int) -> writer.SampleId:
        return writer.SampleId(pid, tid, self.clock.nanoseconds(read_tsc()))

    def _write(self, record: bytes) -> None:
        self._submit(self._file.write, record)

    def _announce(self, version: Version) -> None:
        start, prot = version.address, mmap.PROT_READ | mmap.PROT_EXEC
        area = procfs.Area(start, start + len(version.code), prot, False, start, 0, 0, b"//anon")
        self._file.write(_mmap2(version.pids, version.time, area, None))


def _mmap2(pids: Iterable[int], time: int, area: procfs.Area, build_id: bytes | None) -> bytes:
    records = (
        writer.mmap2(
            writer.SampleId(pid, pid, time),
            addr=area.start,
            size=area.end - area.start,
            pgoff=area.offset,
            filename=area.name,
            prot=area.prot,
            flags=area.flags,
            device=area.device,
            inode=area.inode,
            build_id=build_id,
        )
        for pid in pids
    )
    return b"".join(records)
