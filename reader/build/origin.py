"""What capture knows about a recording that perf.data does not say."""

from __future__ import annotations

from collections import abc
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

from ptcap.errors import PtcapError
from ptcap.reader.model import Mapping, ProcessNote
from ptcap.reader.problems import Problem

if TYPE_CHECKING:
    from ptcap.reader.build.streams import Streams
    from ptcap.reader.session.crashes import CrashEntry


class FoundMapping(NamedTuple):
    """A line of /proc/PID/maps."""

    mapping: Mapping
    device: int
    inode: int


class SavedCode(NamedTuple):
    """The bytes of memory that no file backs are at `offset` of `file`, which is in images/.

    With a `time`, this is the code of the MMAP2 record with that pid, address and time. Without,
    it serves any such mapping of `pid` that lies within it, and pid -1 stands for every process.
    `file` is absolute, or relative to the session or to its images/.
    """

    pid: int
    addr: int
    len: int
    time: int | None
    file: str | Path
    offset: int = 0


class Origin(NamedTuple):
    """How ptcap made a recording. The supervisor puts it together when that has ended."""

    backend: str | None = None
    backend_reason: str | None = None  # why it is the software one
    engine: str | None = None
    argv: list[str] | None = None
    pid: int | None = None
    returncode: int | None = None
    cpus: list[int] | None = None
    timed_out: bool = False
    signalled_tid: int | None = None
    problems: abc.Sequence[Problem] = ()
    crashes: abc.Sequence[CrashEntry] = ()
    """The main one first. Their cores are in the session already."""
    process_notes: abc.Sequence[ProcessNote] = ()
    lean: bool = False
    """Whether perf.data is to go, once the session has been made from it."""
    streams: Streams | None = None
    """The trace, where it was written straight into the session and is not in perf.data."""
    ring_offsets: bool = False
    """Whether a snapshot's offset is its place in the ring, as when perf wrote it."""
    no_trace: PtcapError | None = None
    """What to raise if the recording is empty, where capture knows the likely causes."""

    open_files: abc.Mapping[str, abc.Sequence[int]] = MappingProxyType({})
    """Descriptors by mapped name, opened while the target lived. Capture closes them."""
    roots: abc.Mapping[str, int] = MappingProxyType({})
    """Likewise, the root directory of the process that mapped it, where that is not ours."""
    root: Path | None = None
    """Where the target's file system is seen from here."""
    saved_code: abc.Sequence[SavedCode] = ()
    extra_mappings: abc.Sequence[FoundMapping] = ()
    """From /proc/PID/maps, before anything ran. They complete and correct what perf found."""
    kcore: Path | None = None
    kallsyms: Path | None = None
    """Copies, in place of those that `perf record --kcore` puts in its directory."""
    image_store: Path | None = None
    """A private directory through which the sessions of one Recorder share their images."""
