"""One recording in the supervisor, from starting or finding its target to the whole session."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ptcap.capture.backend import Backend, Findings, Job, Recording
from ptcap.capture.crash.watch import CrashWatch
from ptcap.capture.host import explain_ptrace_denial
from ptcap.capture.supervisor import descendants, failures
from ptcap.capture.supervisor.channel import Channel, Control, Live, Plan, Progress, Record, Saved
from ptcap.capture.supervisor.wakeup import Wakeup
from ptcap.capture.target import procfs
from ptcap.capture.target.open_files import OpenFiles
from ptcap.capture.target.process import Target
from ptcap.errors import NoTraceError, PtcapError, RecordingError, SessionError
from ptcap.reader.build.from_capture import build_session
from ptcap.reader.build.origin import FoundMapping, Origin
from ptcap.reader.model import Mapping
from ptcap.reader.problems import Problem
from ptcap.reader.session import unfinished
from ptcap.reader.session.staging import Staging
from ptcap.units import format_size

DEFAULT_MAX_SIZE = 8 << 30  # or a third of the free space, as a session holds its trace twice
_TICK = 0.1  # seconds between looks at the size, and reports of progress
_LAST_WORDS = 0.05  # seconds for which descendants are recorded after the target has ended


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
        self.has_failed = False  # so that this process is not fit for another recording
        self._waits_for_all = request.options.wait_all
        self._ring_offsets = backend_name == "perf"
        self._files = OpenFiles()
        self._problems: list[Problem] = []
        self._options = request.options
        self._recording: Recording | None = None
        self._size = self._limit = 0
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
            self._folder = staging.path
            cleanup.callback(staging.discard)
            if request.command:
                command = request.command._replace(is_repeatable=self._options.repeatable)
                self._target = Target.launch(command, self._options.cpu)
                while descriptors:  # or the target could not close its pipes
                    os.close(descriptors.pop())
            target = self._target
            cleanup.callback(target.kill)
            room = self._room if self._options.core else None
            self._crashes = CrashWatch(target.pid, staging.path, room)
            job = Job(self._options, target, staging.path, self._files, self._crashes)
            if not request.command and not request.dry_run:
                cleanup.callback(target.unpin)
                target.pin(self._options.cpu)
            if request.dry_run:
                return Plan(backend.describe(job))
            if request.verbose:
                self._channel.send(Plan(backend.describe(job)))
            lock = unfinished.claim(
                staging.path,
                self._backend_name,
                target.argv,
                target.pid,
                ring_offsets=self._ring_offsets,
            )
            cleanup.callback(os.close, lock)
            store = image_store(staging) if image_store else None
            mappings, limit = self._note_mappings(), self._size_limit()
            self._limit = limit
            self._recording = recording = backend.start(job)
            try:
                if mappings and target.mode == "attach":  # it has run on while perf started
                    with contextlib.suppress(OSError, PtcapError):
                        mappings += self._note_mappings()
                found = self._record(recording, limit)
                path = self._save(staging, self._origin(found, mappings, store))
            except PtcapError:
                raise
            except Exception as error:
                raise self._keep_what_there_is(error) from None
            if self._abandoned and staging.output is None:
                return Saved(str(path), final=True)  # nobody would delete it
            cleanup.pop_all()
        os.close(lock)
        self._files.close()
        self._outlast(path)
        return Saved(str(path), True, target.returncode, self._timed_out)

    def _stage(self) -> Staging:
        request = self._request
        if request.output or not request.directory:
            return Staging(Path(request.output) if request.output else None, request.force)
        argv = request.command.argv if request.command else self._target.argv
        return Staging.numbered(argv[0], Path(request.directory))

    def _note_mappings(self) -> list[FoundMapping]:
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
        found = []
        for area in areas:
            if area.is_file:
                self._files.open(target.tid, area)
                where = (area.start, area.end - area.start, area.offset, area.prot, area.flags)
                mapping = Mapping(target.pid, target.pid, *where, os.fsdecode(area.name))
                found.append(FoundMapping(mapping, area.device, area.inode))
        return found if self._backend_name == "perf" else []

    def _size_limit(self) -> int:
        space = os.statvfs(self._folder)
        return self._options.max_size or min(DEFAULT_MAX_SIZE, space.f_bavail * space.f_frsize // 3)

    def _room(self) -> int:
        """What the trace leaves of the limit. A ring is yet to be written."""
        size = self._recording.size if self._recording else self._size
        return self._limit - size - (self._options.last or 0)

    def _record(self, recording: Recording, limit: int) -> Findings:
        """A failure ends the recording, and becomes one of its problems."""
        others: list[int] = []
        try:
            self._say_live()
            if self._request.timeout is not None:
                self._timeout_at = time.monotonic() + self._request.timeout
            self._follow(recording, limit)
        except Exception as error:
            if self._request.mode == "region" and isinstance(error, PtcapError):
                self._finish(recording)
                raise  # it answers a `resume` that was refused
            self._note_failure(error)
        with self._noting_failure():
            others = descendants.living(recording, self._target.pid)
            if others and self._target.ended:
                self._problems.append(descendants.left_running(others, self._options.wait_all))
        if self._target.ended and not recording.done:  # after a trigger, its end is not recorded
            self._crashes.ended(self._target.pid, self._target.returncode)
        found = self._finish(recording)
        with self._noting_failure():
            self._target.unpin(others)
        return found

    def _finish(self, recording: Recording) -> Findings:
        self._recording = None
        try:
            found = recording.finish()
            self._size = recording.size
        except Exception as error:
            self._note_failure(error)
            self._target.kill()  # it may be neither traced nor free
            self._stopped = True
            return Findings()
        return found

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._note_failure(error)

    def _note_failure(self, error: Exception) -> None:
        self.has_failed = True
        self._wakeup.hurry()  # what is left of the backend may wait for ever
        if (problem := failures.as_problem(error)) not in self._problems:
            self._problems.append(problem)

    def _follow(self, recording: Recording, limit: int) -> None:
        last = reported = time.monotonic()
        ended_at = math.inf
        while not self._stopped:
            patience = recording.service()
            now = time.monotonic()
            self._time_left -= 0 if self._paused else now - last
            last = now
            if recording.done or self._time_left <= 0:
                return
            if self._target.ended:
                ended_at, patience = min(ended_at, now), min(patience, _LAST_WORDS / 4)
                is_late = now - ended_at > _LAST_WORDS and not self._waits_for_all
                if is_late or not descendants.living(recording, self._target.pid):
                    return
            if recording.size + self._crashes.size >= limit:
                message = f"the recording reached {format_size(limit)}, and ended there"
                is_the_disks = not self._options.max_size and limit < DEFAULT_MAX_SIZE
                first = "free some space" if is_the_disks else "raise --max-size"
                remedy = f"{first}, or record less with --last or --filter"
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
            self._timeout_at, self._timed_out, self._waits_for_all = math.inf, True, False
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
            case Control("stop-waiting"):
                self._waits_for_all = False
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
                self._abandoned, self._waits_for_all = True, False
                if target.mode == "run":
                    target.send_signal(signal.SIGKILL)
                else:
                    self._stopped = True

    def _say_live(self) -> None:
        size = self._recording.size if self._recording else self._size
        self._channel.send(Live(self._target.pid, self._backend_name, size, str(self._folder)))

    def _origin(self, found: Findings, mappings: list[FoundMapping], store: Path | None) -> Origin:
        target = self._target
        target.poll()
        no_trace = found.no_trace
        if end := next((p for p in self._problems if p.kind != "left-running"), None):
            no_trace = NoTraceError(f"{end.message}, before any trace came", remedy=end.remedy)
        crashes, lacks = self._crashes.finish()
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
            problems=[*self._problems, *found.problems, *lacks],
            crashes=crashes,
            process_notes=found.process_notes,
            ring_offsets=self._ring_offsets,
            lean=self._options.lean,
            streams=found.streams,
            no_trace=no_trace,
            open_files=self._files.by_name(),
            roots=self._files.roots,
            root=Path(f"/proc/{target.pid}/root") if target.mode == "attach" else None,
            saved_code=found.saved_code,
            extra_mappings=mappings,
            kcore=found.kcore,
            kallsyms=found.kallsyms,
            image_store=store,
        )

    def _save(self, staging: Staging, origin: Origin) -> Path:
        try:
            with self._wakeup.patient():
                build_session(staging.path, origin)
                (staging.path / unfinished.NOTE).unlink(missing_ok=True)
                return staging.commit()
        except PtcapError:
            self._wait_for_target()  # a failure of ours is no reason to cut its work short
            raise

    def _keep_what_there_is(self, error: Exception) -> RecordingError:
        """No session could be made, but a fresh process may yet make one."""
        cause, self.has_failed = failures.explain(error), True
        kept = unfinished.rescue(self._folder)
        if not self._recording:  # then the target is free
            self._wait_for_target()
        remedies = filter(None, [unfinished.how_to_recover(kept) if kept else None, cause.remedy])
        return RecordingError(cause.problem, remedy="; ".join(remedies) or None)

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
