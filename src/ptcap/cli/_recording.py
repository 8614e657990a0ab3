"""What `run` and `attach` share: their options, and what they tell the user."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import click

from ptcap.capture.caller.client import Client
from ptcap.capture.caller.request import absolute, converse, open_session
from ptcap.capture.options import BACKENDS, ENGINES, PRESETS, Mode, RecordingOptions, parse_options
from ptcap.capture.supervisor.channel import Live, Plan, Progress, Record, Rescued, Saved
from ptcap.cli import _show
from ptcap.cli._progress import progress
from ptcap.cli._ready_file import ReadyFile
from ptcap.errors import PtcapError
from ptcap.text import plural

if TYPE_CHECKING:
    from ptcap.reader import Session

_Command = TypeVar("_Command", bound=Callable[..., object])

_REPEATABLE = "--repeatable passed on only a few variables; PTCAP_KEEP_ENV=A,B names more"

_PATH = click.Path(readable=False)
_OPTIONS: dict[str, dict[str, Any]] = {
    "-o --output": {"metavar": "DIR", "type": _PATH, "help": "The session. [ptcap-NAME-N]"},
    "--force": {"is_flag": True, "help": "Replace an existing session, and nothing else."},
    "--backend": {"type": click.Choice(BACKENDS), "help": "How to record. [auto]"},
    "--engine": {
        "type": click.Choice(ENGINES),
        "help": "Record in software, with this engine. [translate]",
    },
    "--cpu": {
        "metavar": "LIST",
        "help": "Pin the target to 2 or 0-3,8, to an idle CPU with auto, or not at all with all. "
        "[auto for run, all for attach]",
    },
    "--preset": {"type": click.Choice(PRESETS), "help": "The finest timing, or none at all."},
    "--pt": {"metavar": "TERMS", "help": "intel_pt terms, such as cyc=1,psb_period=0."},
    "--kernel": {"is_flag": True, "help": "Trace the kernel too."},
    "--per-thread": {"is_flag": True, "help": "A stream for each thread, not for each CPU."},
    "--buffer-size": {"metavar": "SIZE", "help": "Of each hardware trace buffer."},
    "--max-size": {
        "metavar": "SIZE",
        "help": "End the recording at about this size. [8G, or a third of the free space if less]",
    },
    "--duration": {"metavar": "TIME", "help": "End the recording after this time."},
    "--wait-all": {
        "is_flag": True,
        "help": "Record until the last descendant has ended, or until Ctrl-C or SIGTERM.",
    },
    "--last": {"metavar": "SIZE", "help": "Keep only the newest trace. SIGUSR2 takes a snapshot."},
    "--trigger": {
        "metavar": "SYMBOL",
        "help": "End when any thread reaches this function or address, and keep what led up to it. "
        "Implies --last 4M.",
    },
    "--filter": {
        "metavar": "CODE",
        "multiple": True,
        "help": "Only a function, file or range. It may be repeated.",
    },
    "--sample": {"metavar": "EVENT", "help": "Keep a little trace with each sample of an event."},
    "--perf": {"metavar": "PATH", "type": _PATH, "help": "The perf program to use."},
    "--lean": {
        "is_flag": True,
        "help": "Store the trace once, with no perf.data. `export perf` still gives one.",
    },
    "--no-cache": {"is_flag": True, "help": "Neither read nor write the translation cache."},
    "--python": {"is_flag": True, "help": "Give Python functions frames, in CPython 3.12+."},
    "--values": {
        "metavar": "SPEC",
        "multiple": True,
        "help": "A function's arguments and result: malloc, or 'open(str, int) -> int'. "
        "It may be repeated.",
    },
    "--core": {
        "is_flag": True,
        "help": "Save a crash's memory, with any secrets in it. Implies --watch-crashes.",
    },
    "--watch-crashes": {
        "is_flag": True,
        "help": "On hardware, use ptrace to get a crash's address and registers.",
    },
    "--repeatable": {
        "is_flag": True,
        "help": "For run: fix the addresses and the environment, so that counts repeat.",
    },
    "--ready-file": {
        "metavar": "PATH",
        "type": _PATH,
        "help": "Write the target's pid here once recording is live. If ptcap fails first, a FIFO "
        "is closed with no line. At its exit, ptcap waits up to 5 s for a FIFO's reader.",
    },
    "--dry-run": {
        "is_flag": True,
        "help": "Print the perf command, the event or the engine, and record nothing.",
    },
    "--json as_json": {
        "is_flag": True,
        "help": "Give the summary as JSON: on stderr for run, and on stdout for attach.",
    },
    "-q --quiet": {"is_flag": True, "help": "Tell only of errors and loss."},
    "-v --verbose": {"is_flag": True, "help": "Also tell how it records."},
}


def recording_options(command: _Command) -> _Command:
    for names, settings in reversed(_OPTIONS.items()):
        command = click.option(*names.split(), **settings)(command)
    return command


class Conversation:
    """One recording, as the command line asks for it and reports it."""

    def __init__(self, mode: Mode, given: dict[str, Any]) -> None:
        self._quiet, self._json = given.pop("quiet"), given.pop("as_json")
        self._ready_file = ReadyFile(name) if (name := given.pop("ready_file")) else None
        if self._ready_file:
            click.get_current_context().call_on_close(self._ready_file.close)
        output, force = given.pop("output"), given.pop("force")
        dry_run, verbose = given.pop("dry_run"), given.pop("verbose")
        options = parse_options(cast(RecordingOptions, given), mode)
        directory = None if output else os.getcwd()
        self.request = Record(mode, options, absolute(output), force, directory)
        self.request = self.request._replace(dry_run=dry_run, verbose=verbose)
        self.is_live = self._summarised = False

    def hold(self, client: Client, sent: Callable[[], None] | None = None) -> int | None:
        """Record, and return the target's `returncode` where it is known."""
        with progress("recording", quiet=self._quiet) as self._update:
            self.request = self.request._replace(progress=self._update is not None)
            last = converse(client, self.request, on_news=self._tell, sent=sent)
        client.dismiss()
        if isinstance(last, Plan):
            _show.echo_lines(last.description.splitlines())
            return 0
        if not self._summarised:
            self._summarise(last)
        return last.returncode

    def _tell(self, news: object) -> None:
        match news:
            case Plan(description):
                _say(description.splitlines())
            case Progress(size) if self._update:
                self._update(size, None)
            case Live(pid, backend):
                self.is_live = True
                if self.request.mode == "attach" and not self._quiet:
                    _say([f"ptcap: recording process {pid} ({backend}); Ctrl-C stops"])
                if self._ready_file:
                    self._ready_file.announce(pid)
                importlib.import_module("ptcap.reader.session.directory")  # while we only wait
            case Rescued(folder):
                from ptcap.reader.session.unfinished import how_to_recover

                _say([f"ptcap: an earlier recording was cut off; {how_to_recover(Path(folder))}"])
            case Saved():
                self._summarise(news)

    def _summarise(self, saved: Saved) -> None:
        self._summarised = True
        session = open_session(self.request, saved)
        name = _show.quoted(session.path)
        if self._json:
            with contextlib.suppress(OSError):
                _show.echo_json(_show.session_json(session), err=self.request.mode == "run")
        elif self._quiet:
            _say(_show.problem_lines(problem for problem in session.problems if problem.is_loss))
        else:
            crashed = session.crash is not None
            running = "" if saved.final else "; the target is running on"
            lines = [f"ptcap: recorded {name}{running}", *_show.summary_lines(session)]
            lines += _pinning_hint(session)
            lines += _last_moments(session) if crashed else []
            lines += _python_lines(session) if self.request.options.python else []
            lines += [_show.field("env", _REPEATABLE)] if self.request.options.repeatable else []
            after = "history" if crashed or self.request.options.last else "report"
            after += " --python" * (after == "report" and self.request.options.python)
            _say([*lines, _show.field("next", f"ptcap {after} {name}")])


def _pinning_hint(session: Session) -> list[str]:
    """A program that counts its CPUs behaves otherwise on few, as a JVM or a build does."""
    cpus = session.target and session.target.cpus
    if not cpus or os.sched_getaffinity(0) <= set(cpus):
        return []
    if not (started := sum(event.kind == "fork" for event in session.task_events)):
        return []
    tasks = "a thread or process" if started == 1 else f"{started:,} threads or processes"
    hint = f"the target started {tasks} on {plural(len(cpus), 'CPU')}; --cpu all gives it the rest"
    return [_show.field("pinned", hint)]


def _python_lines(session: Session) -> list[str]:
    if any(name.endswith(".map") for name in session.checksums.names):
        return []
    from ptcap.cli._decoding import no_python_lines

    return no_python_lines(session)


def _last_moments(session: Session) -> list[str]:
    from ptcap.cli import _crashes
    from ptcap.cli._crash_site import crash_lines

    try:
        return [*_crashes.lines(session), *crash_lines(session)]
    except PtcapError as error:
        return [*_crashes.lines(session), f"the trace of the crash cannot be decoded: {error}"]


def _say(lines: list[str]) -> None:
    with contextlib.suppress(OSError):  # the terminal may be gone
        _show.echo_lines(lines, err=True)
