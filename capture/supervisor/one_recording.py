"""One recording in the supervisor, from starting or finding its target to the whole session."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

from ptcap.capture.backend import Backend, Findings, Job, Recording
from ptcap.capture.host import explain_ptrace_denial
from ptcap.capture.supervisor.channel import Channel, Control, Live, Plan, Progress, Record, Saved
from ptcap.capture.supervisor.wakeup import Wakeup
from ptcap.capture.target import procfs
from ptcap.capture.target.open_files import OpenFiles
from ptcap.capture.target.process import Target
from ptcap.errors import NoTraceError, PtcapError, SessionError
from ptcap.reader.build.from_capture import build_session
from ptcap.reader.build.origin import Origin
from ptcap.reader.model import Mapping
from ptcap.reader.problems import Problem
from ptcap.reader.session.staging import Staging
from ptcap.units import format_size

DEFAULT_MAX_SIZE = 8 << 30  # or a third of the free space, as a session holds its trace twice
_TICK = 0.1  # seconds between looks at the size, and reports of progress


class Supervision:
    def __init__(
        self,
        request: Record,
        channel: Channel,
        wakeup: Wakeup,
        backend_name: str,
        backend_reason: str | None,
    ) -> None:
        self._request, self._channel, self._wakeup = request, channel, wakeup
        self._backend_name, self._backend_reason = backend_name, backend_reason
        self._files = OpenFiles()
        self._problems: list[Problem] = []
        self._options = request.options
        self._recording: Recording | None = None
        self._size = 0
        self._stopped = self._paused = self._abandoned = self._timed_out = False
        self._time_left = request.options.duration or math.inf
        self._timeout_at = math.inf

    def run(
        self,
        backend: Backend,
        descriptors: list[int],
        image_store: Callable[[Staging], Path] | None,
    ) -> Plan | Saved:
        """Record, and return the last word for the caller. `descriptors` are closed early."""
        request = self._request
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._files.close)
            if not request.command:
                self._target = Target.find(request.mode, request.tid)
            staging = self._stage()
            cleanup.callback(staging.discard)
            if request.command:
                self._target = Target.launch(request.command, self._options.cpu)
                while descriptors:  # or the target could not close its pipes
                    os.close(descriptors.pop())
            target = self._target
            cleanup.callback(target.kill)
            job = Job(self._options, target, staging.path, self._files)
            if not request.command and not request.dry_run:
                cleanup.callback(target.unpin)
                target.pin(self._options.cpu)
            if request.dry_run:
                return Plan(backend.describe(job))
            if request.verbose:
                self._channel.send(Plan(backend.describe(job)))
            store = image_store(staging) if image_store else None
            mappings = self._note_mappings()
            found = self._record(backend, job)
            path = self._save(staging, self._origin(found, mappings, store))
            if self._abandoned and staging.output is None:
                return Saved(str(path), final=True)  # nobody would delete it
            cleanup.pop_all()
        self._files.close()
        self._outlast(path)
        return Saved(str(path), True, target.returncode, self._timed_out)

    def _stage(self) -> Staging:
        request = self._request
        if request.output or not request.directory:
            return Staging(Path(request.output) if request.output else None, request.force)
        argv = request.command.argv if request.command else self._target.argv
        return Staging.numbered(argv[0], Path(request.directory))

    def _note_mappings(self) -> list[Mapping]:
        """Open what is mapped now: it may be deleted later, and perf overlooks some names."""
        target = self._target
        if target.mode == "run" and not target.seized:
            return []  # it has yet to exec
        try:
            areas = procfs.executable_areas(target.tid)
        except PermissionError:
            if target.mode == "run":
                return []
            raise explain_ptrace_denial(target.pid) from None
        first: dict[str, Mapping] = {}
        for area in areas:
            if area.is_file:
                self._files.open(target.tid, area)
                where = (area.start, area.end - area.start, area.offset, area.prot, area.flags)
                name = os.fsdecode(area.name)
                first.setdefault(name, Mapping(target.pid, target.pid, *where, name))
        return list(first.values()) if self._backend_name == "perf" else []

    def _record(self, backend: Backend, job: Job) -> Findings:
        space = os.statvfs(job.directory)
        limit = self._options.max_size or min(
            DEFAULT_MAX_SIZE, space.f_bavail * space.f_frsize // 3
        )
        recording = self._recording = backend.start(job)
        try:
            self._say_live()
            if self._request.timeout is not None:
                self._timeout_at = time.monotonic() + self._request.timeout
            self._follow(recording, limit)
        finally:
            self._recording = None
            found = recording.finish()
            self._size = recording.size
        self._target.unpin()
        return found

    def _follow(self, recording: Recording, limit: int) -> None:
        last = reported = time.monotonic()
        while not self._stopped:
            patience = recording.service()
            now = time.monotonic()
            self._time_left -= 0 if self._paused else now - last
            last = now
            if self._target.ended or recording.done or self._time_left <= 0:
                return
            if recording.size >= limit:
                message = f"the recording reached {format_size(limit)}, and ended there"
                remedy = "raise --max-size, or record less with --last or --filter"
                self._problems.append(Problem("size-limit", message, remedy=remedy))
                return
            if self._request.progress and now - reported >= _TICK:
                reported = now
                self._channel.send(Progress(recording.size), if_room=True)
            was_paused = self._paused
            self._listen(min(patience, _TICK, self._time_left), *recording.descriptors)
            last = time.monotonic() if was_paused else last

    def _listen(self, seconds: float, *descriptors: int) -> None:
        """Sleep, and do whatever the caller asks meanwhile."""
        if (left := self._timeout_at - time.monotonic()) <= 0:
            self._timeout_at, self._timed_out = math.inf, True
            self._target.send_signal(signal.SIGKILL)
        caller = [] if self._abandoned else [self._channel.fileno()]
        ready = self._wakeup.wait([*caller, *descriptors], min(seconds, left))
        if caller and (caller[0] in ready or self._wakeup.abandoned):
            self._obey(self._channel.receive()[0] if caller[0] in ready else None)

    def _obey(self, message: object) -> None:
        target, recording = self._target, self._recording
        match message:
            case Control("signal", number):
                target.send_signal(number)
            case Control("snapshot") if recording and self._options.last:
                recording.snapshot()
            case Control("stop"):
                self._stopped = True
            case Control("pause"):
                if recording:
                    recording.pause()
                    target.unpin()
                self._paused = True
                self._say_live()
            case Control("resume"):
                if recording:
                    target.pin(tuple(target.cpus) if target.cpus else "all")
                    recording.resume()
                self._paused = False
                self._say_live()
            case None:
                self._abandoned = True
                if target.mode == "run":
                    target.send_signal(signal.SIGKILL)
                else:
                    self._stopped = True

    def _say_live(self) -> None:
        size = self._recording.size if self._recording else self._size
        self._channel.send(Live(self._target.pid, self._backend_name, size))

    def _origin(self, found: Findings, mappings: list[Mapping], store: Path | None) -> Origin:
        target = self._target
        target.poll()
        no_trace = found.no_trace
        if full := next((p for p in self._problems if p.kind == "size-limit"), None):
            no_trace = NoTraceError(f"{full.message}, before any trace came", remedy=full.remedy)
        return Origin(
            backend=self._backend_name,
            backend_reason=self._backend_reason,
            engine=found.engine,
            argv=target.argv,
            pid=target.pid,
            returncode=target.returncode,
            cpus=target.cpus,
            timed_out=self._timed_out,
            signalled_tid=target.signalled.get(-(target.returncode or 0)),
            problems=[*self._problems, *found.problems],
            ring_offsets=self._backend_name == "perf",
            lean=self._options.lean,
            streams=found.streams,
            no_trace=no_trace,
            open_files=self._files.by_name(),
            root=Path(f"/proc/{target.pid}/root") if target.mode == "attach" else None,
            saved_code=found.saved_code,
            extra_mappings=mappings,
            kcore=found.kcore,
            kallsyms=found.kallsyms,
            image_store=store,
        )

    def _save(self, staging: Staging, origin: Origin) -> Path:
        try:
            build_session(staging.path, origin)
            return staging.commit()
        except PtcapError:
            self._wait_for_target()  # a failure of ours is no reason to cut its work short
            raise

    def _outlast(self, path: Path) -> None:
        """The session is whole, but its target may still have some way to go."""
        target = self._target
        if target.mode == "run" and not target.ended:
            from ptcap.reader.session.amend import note_exit

            self._channel.send(Saved(str(path), final=False))
            self._wait_for_target()
            with contextlib.suppress(OSError, SessionError):  # the user may have moved it
                note_exit(path, target.returncode, self._timed_out)
        self._wait_for_target()

    def _wait_for_target(self) -> None:
        """A command is waited for until it exits, and a region until it ends."""
        target = self._target
        while target.mode != "attach" and not (target.mode == "region" and self._stopped):
            target.poll()
            if target.ended:
                return
            self._listen(1)
