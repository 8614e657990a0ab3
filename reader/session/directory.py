"""A session directory, opened. Each part is read when it is first asked for."""

from __future__ import annotations

import os
import weakref
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ptcap.errors import SessionError
from ptcap.reader.model import SOFTWARE_CPU, Clock, Cpu, Mapping, PtConfig, Segment, Target
from ptcap.reader.problems import Problem
from ptcap.reader.session import layout
from ptcap.reader.session.layout import Row

if TYPE_CHECKING:
    from ptcap.reader.perfdata.file import PerfData
    from ptcap.reader.session.address_spaces import AddressSpaces, MappingChange
    from ptcap.reader.session.crashes import Crash
    from ptcap.reader.session.processes import Process
    from ptcap.reader.session.tasks import ContextSwitch, TaskEvent, Thread
    from ptcap.reader.session.verify import Checksums


class _Directory:
    """Where a session is. Its streams share this, so a temporary one lasts as long as they do."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.delete: weakref.finalize[..., _Directory] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Directory, (self.path,)

    def file(self, name: str) -> Path | None:
        try:
            path = layout.inside(self.path, layout.check_name(name, self.path))
        except SessionError:
            return None
        return path if os.path.isfile(path) else None


def _delete(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child only borrows it
        import shutil

        shutil.rmtree(path, ignore_errors=True)


class _Summary(NamedTuple):
    backend: str | None
    backend_reason: str | None
    engine: str | None
    source: str | None
    complete: bool
    mapping_count: int
    image_count: int


class _StreamEntry(NamedTuple):
    file: str
    cpu: int | None
    tid: int | None
    pid: int | None
    size: int
    segments: list[object]


class Stream:
    """The raw PT of one CPU or of one thread. Exactly one of `cpu` and `tid` is None.

    `pid` is the thread's process, where that is known, and `file` is its name in the session.
    """

    def __init__(self, directory: _Directory, entry: _StreamEntry) -> None:
        self._directory = directory
        self._entry = entry
        self.file = layout.check_name(entry.file, directory.path / layout.MANIFEST)
        self.cpu, self.tid, self.pid, self.size = entry.cpu, entry.tid, entry.pid, entry.size
        if (self.cpu is None) == (self.tid is None):
            raise layout.damaged(directory.path, f"{self.file} needs either a cpu or a tid")

    def __repr__(self) -> str:
        return f"<Stream {self.file}, {self.size} bytes>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, (self._directory, self._entry)

    @property
    def path(self) -> Path:
        return layout.inside(self._directory.path, self.file)

    @cached_property
    def segments(self) -> list[Segment]:
        manifest = self._directory.path / layout.MANIFEST
        segments = layout.rows(Segment, self._entry.segments, manifest)
        for segment in segments:
            if not segment.offset <= segment.new_offset <= segment.end <= self.size:
                raise layout.damaged(manifest, f"{segment} lies outside {self.file}")
        return segments

    @cached_property
    def data(self) -> memoryview:
        """A zero-copy view of the bytes. It stays valid after the session is closed or deleted."""
        from ptcap.reader.files import open_regular, view_of

        size = layout.require_file(self.path)
        if size != self.size:
            raise layout.damaged(self.path, f"it has {size:,} bytes, not {self.size:,}")
        try:
            with open_regular(self.path) as file:
                return view_of(file.fileno())
        except OSError as error:
            raise layout.unreadable(self.path, error) from None


class Session:
    """One recording, with everything needed to decode it.

    Times are perf's, in nanoseconds, and `clock` converts the TSC to them. A session pickles as
    its path, and the copy never deletes a temporary one.

    The keys of session.json are attributes, from `backend` to `image_count`, and the other files
    are read when they are first needed. `returncode`, `timed_out`, `stdout` and `stderr` are the
    target's, whose output is not kept on disk. A temporary session is deleted when it is closed, or
    when it and its streams have been collected.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._directory = _Directory(Path(path).absolute())
        self._manifest = manifest = layout.read_manifest(Path(path))
        if manifest["format"] != layout.FORMAT:
            raise SessionError(
                f"{os.fspath(path)} has session format {manifest['format']}, and this ptcap reads "
                f"format {layout.FORMAT}",
                remedy="upgrade ptcap",
            )
        summary = self._rows(_Summary, [manifest])[0]
        self.backend = summary.backend
        """`perf`, `direct` or `software`; None for an extracted file."""
        self.backend_reason = summary.backend_reason
        """Why the software backend was used."""
        self.engine = summary.engine
        self.source = summary.source
        """`bare`, `lldb` or `export`, if it was extracted from one, and not from a perf.data."""
        self.mapping_count, self.image_count = summary.mapping_count, summary.image_count
        self.complete = summary.complete
        """False when trace or side-band data was lost. `problems` has the causes."""
        self.problems = self._rows(Problem, manifest.get("problems"))
        self.streams = [
            Stream(self._directory, entry)
            for entry in self._rows(_StreamEntry, manifest.get("streams"))
        ]
        self.target = self._optional(Target, "target")
        self.returncode = self.target.returncode if self.target else None
        self.timed_out = self.target.timed_out if self.target else False
        self.stdout: bytes | None = None
        self.stderr: bytes | None = None
        self.cpu = self._optional(Cpu, "cpu")
        self.config = self._rows(PtConfig, [manifest.get("config")])[0]
        self.clock = self._optional(Clock, "clock")
        if self.clock and not (self.clock.mult and self.clock.shift < 64):
            raise layout.damaged(self.path / layout.MANIFEST, f"{self.clock} cannot convert")

    def _rows(self, cls: type[Row], entries: object) -> list[Row]:
        return layout.rows(cls, entries, self.path / layout.MANIFEST)

    def _optional(self, cls: type[Row], key: str) -> Row | None:
        entry = self._manifest.get(key)
        return None if entry is None else self._rows(cls, [entry])[0]

    def __repr__(self) -> str:
        return f"<Session {self.path}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.path,), {"stdout": self.stdout, "stderr": self.stderr}

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def path(self) -> Path:
        return self._directory.path

    @property
    def is_hardware(self) -> bool:
        """Whether a processor wrote the trace. A software trace stays one when it is extracted."""
        return not self.engine and not (self.cpu and self.cpu.vendor == SOFTWARE_CPU.vendor)

    @property
    def times(self) -> Literal["measured", "inflated", "none"]:
        """How good the trace's times are. Inflated ones include the overhead of tracing."""
        if not (self.config.tsc and self.clock):
            return "none"
        return "measured" if self.is_hardware else "inflated"

    @property
    def crash(self) -> Crash | None:
        """The target's crash, or else the first among the other processes."""
        return next(iter(self.crashes), None)

    @cached_property
    def crashes(self) -> list[Crash]:
        """`crash`, and then those of other processes in order of time."""
        from ptcap.reader.session.crashes import Crash, entries_in

        entries = entries_in(self._manifest, self.target, self.path / layout.MANIFEST)
        return [Crash(entry, self._directory.file) for entry in entries]

    def to_json(self) -> dict[str, object]:
        """What session.json says, without the checksums."""
        return {
            key: value for key, value in self._manifest.items() if key not in ("files", "crc32")
        }

    @cached_property
    def checksums(self) -> Checksums:
        """The session's files, compared with what was recorded.

        Their `damage()` gives a `Problem` for each file that has changed, perf.data and cores
        aside.
        """
        from ptcap.reader.session.verify import Checksums

        return Checksums(self.path, self._manifest)

    def file(self, name: str) -> Path | None:
        """The path of `name`, if that is a regular file inside the session."""
        return self._directory.file(name)

    def add_debug_files(self, sources: dict[str, Path]) -> None:
        """Copy in files by name. This is for `decode.save_debug_files`, and may change."""
        from ptcap.reader.session.amend import add_debug_files

        try:
            add_debug_files(self.path, sources)
        finally:
            self._manifest = layout.read_manifest(self.path)
            vars(self).pop("checksums", None)

    def close(self) -> None:
        """Delete the session if it is temporary and was not saved."""
        if self._directory.delete:
            self._directory.delete()

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> Path:
        """Keep a copy at `path`, which is this object's `path` from now on."""
        from ptcap.reader.session.staging import copy_session

        temporary = self._directory.delete is not None and self._directory.delete.alive
        self._directory.path = copy_session(self.path, Path(path), force, link=temporary)
        for holding_paths in ("mappings", "checksums", "_spaces"):
            vars(self).pop(holding_paths, None)
        return self.path

    @cached_property
    def mappings(self) -> list[Mapping]:
        """One for every MMAP and MMAP2 record, in time order."""
        source = layout.inside(self.path, layout.MAPS)
        mappings = layout.rows(Mapping, layout.read_json(source), source)
        images: dict[object, Path | None] = {None: None}
        for name in {mapping.image for mapping in mappings} - {None}:
            images[name] = self.file(layout.check_name(str(name), source))
        return [Mapping(*m[:-2], images[m.image], m.image_offset) for m in mappings]

    @cached_property
    def task_events(self) -> list[TaskEvent]:
        """Every fork, exec, exit and change of name, in time order."""
        from ptcap.reader.session.tasks import TaskEvent

        source = layout.inside(self.path, layout.TASKS)
        return layout.rows(TaskEvent, layout.read_json(source), source)

    @cached_property
    def threads(self) -> list[Thread]:
        """Every thread that the recording names. A thread id that was reused has several."""
        from ptcap.reader.session.tasks import threads_of

        others = [(s.pid, s.tid) for s in self.streams if s.pid and s.tid]
        return threads_of(self.task_events, others + [(m.pid, m.tid) for m in self.mappings])

    @cached_property
    def processes(self) -> list[Process]:
        """The tree of processes, each before its children. A pid that was reused has several."""
        from ptcap.reader.model import ProcessNote
        from ptcap.reader.session.processes import processes_of

        source = self.file(layout.PROCESSES)
        notes = layout.rows(ProcessNote, layout.read_json(source), source) if source else []
        others = [(s.pid, s.tid) for s in self.streams if s.pid and s.tid]
        if self.target and self.target.pid:
            others.append((self.target.pid, self.target.pid))
        return processes_of(self.task_events, notes, self.target, others)

    @cached_property
    def switches(self) -> dict[int, list[ContextSwitch]]:
        """For each CPU, which thread it ran when, in time order."""
        from ptcap.reader.session.tasks import switches_in

        return switches_in(self._sideband_path())

    @property
    def kallsyms(self) -> Path | None:
        """The kernel's symbols, where they were saved."""
        return self.file(layout.KALLSYMS)

    def sideband(self) -> PerfData:
        """Open the recording without its trace: the attrs, the features and all other records."""
        from ptcap.reader.perfdata.file import PerfData

        return PerfData(self._sideband_path())

    def _sideband_path(self) -> Path:
        path = layout.inside(self.path, layout.SIDEBAND)
        layout.require_file(path)
        return path

    @cached_property
    def _spaces(self) -> AddressSpaces:
        from ptcap.reader.session.address_spaces import AddressSpaces

        return AddressSpaces(self.mappings, self.task_events)

    def mapping_at(self, pid: int, address: int, time: int | None = None) -> Mapping | None:
        """The entry of `mappings` that held `address` at `time`, or at the end. Kernel included."""
        return self._spaces.mapping_at(pid, address, time)

    def mappings_at(self, pid: int, time: int | None = None) -> list[Mapping]:
        """A process's memory at `time`, or at the end: by address, and cut where they overlap."""
        return self._spaces.mappings_at(pid, time)

    def mapping_changes(self, pid: int) -> list[MappingChange]:
        """The steps that build a process's memory, in time order. A fork brings its parent's."""
        return self._spaces.changes(pid)


def load(path: str | os.PathLike[str]) -> Session:
    """Open a session directory."""
    return Session(path)


def load_temporary(path: Path) -> Session:
    """Open a session that is deleted once it is closed, or it and its streams are collected."""
    session = Session(path)
    directory = session._directory
    directory.delete = weakref.finalize(directory, _delete, directory.path, os.getpid())
    return session
