"""What the supervisor asks of a backend. All of it runs in the supervisor's main thread."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from ptcap.capture.crash.watch import CrashWatch
from ptcap.capture.options import Mode, Options
from ptcap.capture.target.open_files import OpenFiles
from ptcap.capture.target.process import Target
from ptcap.errors import PtcapError
from ptcap.reader.build.origin import SavedCode
from ptcap.reader.build.streams import Streams
from ptcap.reader.model import ProcessNote
from ptcap.reader.problems import Problem


class Job(NamedTuple):
    """One recording. The backend writes `directory/perf.data`.

    The supervisor has already opened in `files` what the target had mapped when it was held, and
    the backend opens there what it maps later. The supervisor enforces --cpu, --duration and
    --max-size itself. A backend tells `crashes` what it sees of signals and exits.
    """

    options: Options
    target: Target
    directory: Path
    files: OpenFiles
    crashes: CrashWatch


class Findings(NamedTuple):
    """What a backend learned that its perf.data does not say. `Origin` explains the fields."""

    problems: Sequence[Problem] = ()
    saved_code: Sequence[SavedCode] = ()
    no_trace: PtcapError | None = None
    engine: str | None = None
    kcore: Path | None = None
    kallsyms: Path | None = None
    streams: Streams | None = None
    process_notes: Sequence[ProcessNote] = ()


class Recording(Protocol):
    """A recording under way."""

    @property
    def size(self) -> int:
        """Bytes recorded so far."""

    @property
    def descriptors(self) -> Sequence[int]:
        """What to poll for input between calls of `service`. SIGCHLD also ends the wait."""

    @property
    def done(self) -> bool:
        """Whether the recording has ended by itself, as after a trigger."""

    @property
    def processes(self) -> Collection[int]:
        """Those that it has followed and that may still live. Asked only near the end."""

    def service(self) -> float:
        """Do what is pending, and return the most seconds that may pass until the next call.

        It also keeps `target.ended` current: by `target.poll()`, or, when it does its own
        waiting as a tracer, by `target.reaped()`.
        """

    def snapshot(self) -> None:
        """Write out the flight recorder's ring. Called only with --last."""

    def pause(self) -> None:
        """Record nothing until `resume`. Called only for regions."""

    def resume(self) -> None:
        """Undo `pause`."""

    def finish(self) -> Findings:
        """Take the last snapshot, complete perf.data, and let go of everything.

        Called exactly once, also after an exception. A target that still lives runs on untraced.
        If this raises, a command is killed, and the supervisor exits once it has saved the rest.
        """


class Backend(Protocol):
    """One way of producing a trace. A `Recorder` keeps one for all its runs."""

    def check(self, options: Options, mode: Mode) -> None:
        """Raise UsageError for any option that this backend cannot honour."""

    def describe(self, job: Job) -> str:
        """What `start` would do, for --dry-run and -v. The target is left as it is."""

    def start(self, job: Job) -> Recording:
        """Begin recording, and let a held target go. On failure, leave nothing behind."""


def load_backend(name: str) -> Backend:
    """Import the backend of that name."""
    if name == "perf":
        from ptcap.capture.hardware.perf.backend import PerfBackend

        return PerfBackend()
    if name == "direct":
        from ptcap.capture.hardware.direct.backend import DirectBackend

        return DirectBackend()
    from ptcap.capture.software.backend import SoftwareBackend

    return SoftwareBackend()
