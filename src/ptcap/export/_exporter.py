"""The interface of an exporter: a module with a function `write`."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from ptcap.reader.session.directory import Session
from ptcap.units import format_size

HUGE = 256 << 20


class Options(NamedTuple):
    """As the user gave them. An exporter gets only those that `FORMATS` lists for it."""

    start: float | str | None = None
    end: float | str | None = None
    min_duration: float | str | None = None
    binary: str | None = None
    jobs: int | None = None
    inline: bool | None = None
    one_clock: bool | None = None
    min_share: float | None = None


@dataclass
class Request:
    """One export.

    The exporter writes the file `path`, or fills that directory. It is then renamed to `output`,
    which is the name to use in commands. `notes` collects what the user should know.
    """

    sessions: list[Session]
    path: Path
    output: Path
    options: Options
    progress: Callable[[int, int | None], None] | None = None
    warn: Callable[[str], None] | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def session(self) -> Session:
        """The only one, for a format that does not merge."""
        return self.sessions[0]

    def expect(self, size: int, remedy: str) -> None:
        """Say how much is about to be written, and how to get less."""
        if size >= HUGE and self.warn:
            self.warn(f"this export will take about {format_size(size)}; {remedy}")

    def quoted(self, name: str = "") -> str:
        """The output, or a file in it, as a shell word."""
        path = str(self.output / name)
        return shlex.quote(f"./{path}" if path.startswith("-") else path)


class Exporter(Protocol):
    def write(self, request: Request) -> str:
        """Write `request.path`, and return the shell command that opens the result.

        Where the recording cannot serve the consumer, raise SessionError, with the option to
        record with as its remedy.
        """
