"""The recording's files. Encoding and writing run on a thread of their own, on another CPU."""

from __future__ import annotations

import mmap
import os
import queue
import threading
from collections.abc import Callable
from functools import partial

from ptcap.capture.backend import Job
from ptcap.capture.host._native import read_tsc
from ptcap.capture.software.output.clock import Clock
from ptcap.capture.software.output.log import Entries, Log, Paths
from ptcap.capture.software.output.streams import Streams
from ptcap.capture.target import procfs
from ptcap.reader.build.origin import SavedCode
from ptcap.reader.perfdata import writer

_PMU_TYPE = 8  # any will do, if the attr and AUXTRACE_INFO agree
_PT, _TSC, _NORETCOMP, _BRANCH, _PSB_PERIOD_4K = 1, 1 << 10, 1 << 11, 1 << 13, 1 << 24
_CPUID = "ptcap,0,0,0"  # no real CPU, so that no decoder applies errata
_GENERATED = "images/generated.bin"
_BACKLOG = 64  # tasks that may wait for the thread before the tracer waits too


class Output:
    """Takes logs and side-band events from the tracer, in order."""

    def __init__(self, job: Job, *, timed: bool, compress_returns: bool, filters: str) -> None:
        self.paths = Paths()
        self.error: Exception | None = None  # why nothing more is being written
        self.code_replaced = False  # whether an address has held two versions of code
        self.saved_code: list[SavedCode] = []
        self._job = job
        self._clock = Clock()
        self._generated_size = 0
        config = _PT | _BRANCH | _PSB_PERIOD_4K | _TSC * timed | _NORETCOMP * (not compress_returns)
        self._events = [(writer.pt_attr(_PMU_TYPE, config), [1])]
        self._file = writer.PerfDataWriter(job.directory / "perf.data", self._events)
        settings = (timed, compress_returns, bool(job.options.filter))
        self._streams = Streams(self._file, settings, job.options.last)
        self._tasks: queue.Queue[Callable[[], None] | None] = queue.Queue(_BACKLOG)
        self._thread = threading.Thread(target=self._work, name="encoder", daemon=True)
        self._thread.start()
        conversion, snapshot = self._clock.conversion, bool(job.options.last)
        self._write(writer.time_conv(*conversion))
        self._write(
            writer.auxtrace_info(
                pmu_type=_PMU_TYPE, clock=conversion, snapshot=snapshot, filter=os.fsencode(filters)
            )
        )

    @property
    def size(self) -> int:
        return self._file.size + self._generated_size

    def new_log(self, pid: int, tid: int, ranges: Callable[[], bytes]) -> Log:
        """The log of a thread. `ranges` gives its process's filter, packed for the encoder."""

        def send(entries: Entries, give_back: Callable[[], None] | None) -> None:
            self._submit(self._streams.paths.extend, self.paths.take_new())
            self._submit(self._streams.add, pid, tid, entries, ranges())
            if give_back:
                self._tasks.put(give_back)

        return Log(self.paths, send)

    def named(self, pid: int, tid: int, name: bytes, *, exec: bool = False) -> None:
        self._write(writer.comm(self._now(pid, tid), name, exec=exec))

    def forked(self, pid: int, tid: int, parent_pid: int, parent_tid: int) -> None:
        self._write(writer.fork(self._now(pid, tid), parent_pid, parent_tid))

    def exited(self, pid: int, tid: int) -> None:
        self._write(writer.exit(self._now(pid, tid), pid))

    def ended(self, tid: int) -> None:
        """The thread's log is complete, and has been flushed."""
        self._submit(self._streams.end, tid)

    def mapped(self, pids: set[int], area: procfs.Area, build_id: bytes | None) -> int:
        """Announce code, and return the TSC from which decoders know it."""
        born = read_tsc()
        for pid in pids:
            record = writer.mmap2(
                writer.SampleId(pid, pid, self._clock.nanoseconds(born)),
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
            self._write(record)
        return born

    def generated(self, pids: set[int], address: int, code: bytes) -> int:
        """Save and announce a version of code that no file holds."""
        prot = mmap.PROT_READ | mmap.PROT_EXEC
        area = procfs.Area(address, address + len(code), prot, False, address, 0, 0, b"//anon")
        born = self.mapped(pids, area, None)
        place = (address, len(code), self._clock.nanoseconds(born))
        saved = [SavedCode(pid, *place, _GENERATED, self._generated_size) for pid in pids]
        self._submit(self._save, code, saved)
        self._generated_size += len(code)
        return born

    def snapshot(self) -> None:
        self._submit(self._streams.snapshot)

    def drain(self) -> None:
        """Wait until all that has been sent is written."""
        written = threading.Event()
        self._tasks.put(written.set)
        written.wait()

    def close(self) -> None:
        features = writer.host_features(_CPUID) | writer.event_names(self._events, "intel_pt//u")
        self._submit(self._file.finish, features)
        self._tasks.put(None)
        self._thread.join()
        self._file.close()

    def _now(self, pid: int, tid: int) -> writer.SampleId:
        return writer.SampleId(pid, tid, self._clock.nanoseconds(read_tsc()))

    def _write(self, record: bytes) -> None:
        self._submit(self._file.write, record)

    def _submit(self, function: Callable[..., None], *arguments: object) -> None:
        self._tasks.put(partial(self._attempt, function, *arguments))

    def _attempt(self, function: Callable[..., None], *arguments: object) -> None:
        if self.error is None:
            try:
                function(*arguments)
            except Exception as error:  # the tracer must not be left waiting for this thread
                self.error = error

    def _work(self) -> None:
        if others := os.sched_getaffinity(0) - set(self._job.target.cpus or ()):
            os.sched_setaffinity(0, others)
        while task := self._tasks.get():
            task()

    def _save(self, code: bytes, saved: list[SavedCode]) -> None:
        path = self._job.directory / _GENERATED
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(code)
        self.saved_code.extend(saved)
