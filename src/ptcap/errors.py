"""Every expected failure, each with its cause and, where there is one, its fix."""

from __future__ import annotations


class PtcapError(Exception):
    """The root of ptcap's exceptions. `problem` is the cause and `remedy` the fix."""

    def __init__(self, problem: str, *, remedy: str | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.problem}; {self.remedy}" if self.remedy else self.problem


class UsageError(PtcapError, ValueError):
    """An option is malformed, or the chosen backend cannot honour it."""


class UnavailableError(PtcapError):
    """This host cannot record with the chosen backend."""


class LaunchError(PtcapError):
    """The command could not be started. `errno` is the kernel's reason."""

    def __init__(self, problem: str, *, remedy: str | None = None, errno: int = 0) -> None:
        super().__init__(problem, remedy=remedy)
        self.errno = errno


class RecordingError(PtcapError):
    """Recording failed, and gave nothing that could be kept."""


class OutputError(PtcapError):
    """The output exists already, or cannot be written."""


class FormatError(PtcapError):
    """The input is not perf.data, or is damaged at byte `offset`."""

    def __init__(
        self, problem: str, *, remedy: str | None = None, offset: int | None = None
    ) -> None:
        super().__init__(problem, remedy=remedy)
        self.offset = offset


class NoTraceError(PtcapError):
    """The recording holds no Intel PT."""


class SessionError(PtcapError):
    """The directory is not a session, is damaged, or lacks what was asked of it."""
