"""Every expected failure, each with its cause and, where there is one, its fix.

Messages are written with the command line's flags. A caller of the library reads keywords.
"""

from __future__ import annotations

import re

MORE_MEMORY = "raise the limit on memory: `ulimit -v`, or the container's"

# The flags that are also keywords: those that take no value, and then the others.
_SWITCHES = (
    "force|kernel|per-thread|wait-all|lean|no-cache|inline|python|repeatable|core|watch-crashes|"
    "one-clock"
)
_SETTINGS = (
    "output|backend|engine|cpu|preset|pt|buffer-size|max-size|duration|last|trigger|filter|sample|"
    "perf|sysroot|archive|start|end|min-duration|binary|fork-at|persistent|values|jobs|tail|tid|"
    "image|cpu-model|min-share"
)
_VALUE = (
    r"auto|all|perf|direct|software|step|translate|default|timing|coverage|"
    r"\w+=\w+|\d[\w.]*(?: [KMG]iB)?"
)
# Text in backticks is a command, and stays as it is.
_FLAG = rf"`[^`]*`|(?<![^ (])--(?:({_SWITCHES})|({_SETTINGS})(?: ({_VALUE}))?)(?![\w/=-]|\.\w)"

_names_flags = False


def name_flags() -> None:
    """Leave the flags in this process's errors, as it serves the command line or passes them on."""
    global _names_flags
    _names_flags = True


def _for_the_caller(text: str) -> str:
    def keyword(found: re.Match[str]) -> str:
        switch, setting, value = found.groups()
        if not (name := (switch or setting or "").replace("-", "_")):
            return found[0]
        return f"{name}=True" if switch else f'{name}="{value}"' if value else f"{name}="

    return text if _names_flags else re.sub(_FLAG, keyword, text)


class PtcapError(Exception):
    """The root of ptcap's exceptions. `problem` is the cause and `remedy` the fix.

    They name keywords, such as `force=True`. The `problems` of a session name flags, as its files
    do.
    """

    def __init__(self, problem: str, *, remedy: str | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.remedy = remedy

    @property
    def problem(self) -> str:
        return _for_the_caller(self._problem)

    @problem.setter
    def problem(self, text: str) -> None:
        self._problem = text

    @property
    def remedy(self) -> str | None:
        return self._remedy and _for_the_caller(self._remedy)

    @remedy.setter
    def remedy(self, text: str | None) -> None:
        self._remedy = text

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
