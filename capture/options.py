"""The recording options: as users give them, and as backends read them."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypedDict

from ptcap.errors import UsageError
from ptcap.units import parse_size, parse_time

BACKENDS = ("auto", "perf", "direct", "software")
ENGINES = ("translate", "step")
PRESETS = ("default", "timing", "coverage")

DEFAULT_TRIGGER_WINDOW = 4 << 20
_MOST_CPUS = 8192  # the kernel's own limit

Mode = Literal["run", "attach", "region"]
Cpus = tuple[int, ...] | Literal["auto", "all"]


class RecordingOptions(TypedDict, total=False):
    """The keyword arguments that mirror the command line's recording options."""

    backend: str | None
    engine: str | None
    cpu: int | str | Iterable[int] | None
    preset: str | None
    pt: str | None
    kernel: bool
    per_thread: bool
    buffer_size: int | str | None
    max_size: int | str | None
    duration: float | str | None
    wait_all: bool
    last: int | str | None
    trigger: int | str | None
    filter: str | Sequence[str] | None
    sample: str | None
    perf: str | os.PathLike[str] | None
    lean: bool
    no_cache: bool
    python: bool
    values: str | Sequence[str] | None
    repeatable: bool
    core: bool
    watch_crashes: bool


class Options(NamedTuple):
    """Checked options. Sizes are in bytes, times in seconds, and None means not given.

    A `trigger` always comes with `last`. When it fires, the snapshot is taken and the recording
    ends; if it never does, the snapshot is taken at the end, with a `trigger-missed` problem.
    """

    backend: str = "auto"
    engine: str | None = None
    cpu: Cpus = "all"
    preset: str = "default"
    pt: str | None = None
    kernel: bool = False
    per_thread: bool = False
    buffer_size: int | None = None
    max_size: int | None = None
    duration: float | None = None
    wait_all: bool = False
    last: int | None = None
    trigger: str | None = None
    filter: tuple[str, ...] = ()
    sample: str | None = None
    perf: str | None = None
    lean: bool = False
    no_cache: bool = False
    python: bool = False
    values: tuple[str, ...] = ()
    repeatable: bool = False
    core: bool = False
    watch_crashes: bool = False


def parse_options(given: RecordingOptions, mode: Mode) -> Options:
    """Check what can be checked without knowing the backend."""
    for name in given.keys() - RecordingOptions.__annotations__.keys():
        known = ", ".join(RecordingOptions.__annotations__)
        raise UsageError(f"there is no option {name!r}", remedy=f"choose from {known}")
    cpu, trigger, filters = given.get("cpu"), given.get("trigger"), given.get("filter") or ()
    duration, perf = given.get("duration"), given.get("perf")
    values = given.get("values") or ()
    last = _size("--last", given.get("last"))
    options = Options(
        backend=_choice("--backend", given.get("backend"), BACKENDS) or "auto",
        engine=_choice("--engine", given.get("engine"), ENGINES),
        cpu=_cpus(cpu) if cpu is not None else "auto" if mode == "run" else "all",
        preset=_choice("--preset", given.get("preset"), PRESETS) or "default",
        pt=given.get("pt"),
        kernel=given.get("kernel", False),
        per_thread=given.get("per_thread", False),
        buffer_size=_size("--buffer-size", given.get("buffer_size")),
        max_size=_size("--max-size", given.get("max_size")),
        duration=None if duration is None else parse_time(duration),
        wait_all=given.get("wait_all", False),
        last=last or (None if trigger is None else DEFAULT_TRIGGER_WINDOW),
        trigger=hex(trigger) if isinstance(trigger, int) else trigger,
        filter=(filters,) if isinstance(filters, str) else tuple(filters),
        sample=given.get("sample"),
        perf=None if perf is None else os.fspath(perf),
        lean=bool(given.get("lean")),
        no_cache=bool(given.get("no_cache")),
        python=bool(given.get("python")),
        values=(values,) if isinstance(values, str) else tuple(values),
        repeatable=bool(given.get("repeatable")),
        core=bool(given.get("core")),
        watch_crashes=bool(given.get("watch_crashes") or given.get("core")),
    )
    if options.duration == 0:
        raise UsageError("--duration 0 would record nothing", remedy="give a time such as 250ms")
    if options.wait_all and mode == "region":
        raise UsageError("a region follows no child, so it takes no --wait-all")
    if options.repeatable and mode != "run":
        raise UsageError(
            "--repeatable cannot change how a running process was started",
            remedy="have ptcap run the program",
        )
    if options.last and options.sample:
        raise UsageError(
            "--sample cannot be combined with --last or --trigger", remedy="choose one of them"
        )
    if options.last and options.buffer_size:
        raise UsageError(
            "--last and --trigger set the size of the buffer themselves",
            remedy="leave out --buffer-size, and give the size to --last",
        )
    return options


def _choice(option: str, value: str | None, choices: Sequence[str]) -> str | None:
    if value is not None and value not in choices:
        raise UsageError(f"{option} cannot be {value!r}", remedy=f"choose {', '.join(choices)}")
    return value


def _size(option: str, value: int | str | None) -> int | None:
    size = None if value is None else parse_size(value)
    if size == 0:
        raise UsageError(f"{option} cannot be 0", remedy="give a size such as 4M")
    return size


def _cpus(value: int | str | Iterable[int]) -> Cpus:
    text = str(value) if isinstance(value, int | str) else ",".join(map(str, value))
    if text == "auto":
        return "auto"
    if text == "all":
        return "all"
    cpus: set[int] = set()
    for part in text.split(","):
        span = re.fullmatch(r"\s*(\d{1,9})(?:\s*-\s*(\d{1,9}))?\s*", part)
        if not span or not int(span[1]) <= int(span[2] or span[1]) < _MOST_CPUS:
            raise UsageError(
                f"{text!r} is not a list of CPUs", remedy="write it like 2, 0-3,8, auto or all"
            )
        cpus.update(range(int(span[1]), int(span[2] or span[1]) + 1))
    return tuple(sorted(cpus))
