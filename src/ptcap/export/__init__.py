"""Sessions in the formats of other tools.

from ptcap.export import export

print(export("lldb", "out", "bundle").command)
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, cast

from ptcap.errors import OutputError, UsageError
from ptcap.export._exporter import Exporter, Options, Request
from ptcap.export._staging import staged
from ptcap.reader.session.directory import Session, load

__all__ = ["FORMATS", "Exported", "Format", "export"]


class Format(NamedTuple):
    """One format. Its exporter is the module of its name, in `raw` if it makes a directory."""

    summary: str
    suffix: str | None  # None where the export is a directory
    options: tuple[str, ...] = ()
    merges: bool = False  # takes several sessions


FORMATS = {
    "perfetto": Format(
        "A timeline of calls, for ui.perfetto.dev",
        ".pftrace",
        ("start", "end", "min_duration", "inline", "one_clock"),
    ),
    "folded": Format(
        "Stacks, for flame graphs and speedscope", ".folded", ("jobs", "inline", "min_share")
    ),
    "lcov": Format("Line and branch coverage, for genhtml", ".info", ("binary", "jobs"), True),
    "drcov": Format("Block coverage, for Lighthouse and the like", ".drcov", ("jobs",), True),
    "bolt": Format("A profile, for perf2bolt", ".bolt", ("binary", "jobs")),
    "perf": Format("A perf.data and its files, for perf script", None),
    "lldb": Format("A bundle, for lldb's `trace load`", None),
    "ptxed": Format("Trace and side-band files, for ptxed and ptdump", None),
    "libxdc": Format("Traces and page dumps, for libxdc and iptr", None),
}


class Exported(NamedTuple):
    """What was written, what to know about it, and a shell command that opens it."""

    path: Path
    files: list[Path]
    notes: list[str]
    command: str


_Source = Session | str | os.PathLike[str]


def export(
    format: str,
    sessions: _Source | Iterable[_Source],
    output: str | os.PathLike[str],
    *,
    force: bool = False,
    start: float | str | None = None,
    end: float | str | None = None,
    min_duration: float | str | None = None,
    binary: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    inline: bool = False,
    one_clock: bool = False,
    min_share: float | None = None,
    progress: Callable[[int, int | None], None] | None = None,
    warn: Callable[[str], None] | None = None,
) -> Exported:
    """Write a session, or for coverage several, as `output`. It appears only when it is whole.

    `force` replaces a file, or a directory that an export made. `FORMATS` lists the options that
    each format takes, and any other is refused. `warn` is given a message before a huge export is
    written, and may raise to prevent it.

    A session may be given by its path. `jobs` starts fresh Python processes: the caller is never
    forked, and its script is not run again.
    """
    options = Options(
        start,
        end,
        min_duration,
        None if binary is None else os.fspath(binary),
        jobs,
        inline or None,
        one_clock or None,
        min_share,
    )
    if isinstance(sessions, Session | str | os.PathLike):
        sessions = [sessions]
    sources = list(sessions)
    _check(format, len(sources), options)
    loaded = [source if isinstance(source, Session) else load(source) for source in sources]
    final = Path(output)
    for session in loaded:
        _spare(session, final)

    room = "raw" if FORMATS[format].suffix is None else "decoded"
    exporter = cast(Exporter, importlib.import_module(f"{__name__}.{room}.{format}"))
    with staged(final, directory=FORMATS[format].suffix is None, force=force) as path:
        request = Request(loaded, path, final, options, progress, warn)
        if room == "raw":
            _expect_copies(request)
        command = exporter.write(request)
    lossy = (session.path for session in loaded if not session.complete)
    notes = [f"{path} is incomplete: see `ptcap info`" for path in lossy]
    notes += [note for session in loaded for note in _damage_notes(session)] + request.notes
    files = sorted(p for p in final.rglob("[!.]*") if p.is_file()) if final.is_dir() else [final]
    return Exported(final, files, notes, command)


def _expect_copies(request: Request) -> None:
    session = request.session
    images = {mapping.image for mapping in session.mappings if mapping.image}
    sizes = [stream.size for stream in session.streams]
    # Much of a compiler's image is holes.
    sizes += [min(s.st_size, s.st_blocks * 512) for s in map(os.stat, images)]
    request.expect(sum(sizes), "it holds the whole trace and its code, so for less, record less")


def _damage_notes(session: Session) -> list[str]:
    damage = session.checksums.damage()
    if not damage:
        return []
    more = f", and {len(damage) - 1:,} more" * (len(damage) > 1)
    return [
        f"{session.path} is damaged, so the export may be wrong: {damage[0].message}{more}; "
        "see `ptcap verify`"
    ]


def _spare(session: Session, output: Path) -> None:
    """Refuse an output that would replace the session, or one of its files."""
    home, real = session.path.resolve(), Path(os.path.realpath(output))
    own = home in real.parents and str(real.relative_to(home)) in session.checksums.names
    if own or real in (home, *home.parents):
        raise OutputError(
            f"{output} holds the session, or part of it", remedy="choose another name with --output"
        )


def _check(name: str, sessions: int, options: Options) -> None:
    if name not in FORMATS:
        raise UsageError(f"{name!r} is not a format", remedy=f"choose from {', '.join(FORMATS)}")
    if sessions != 1 and not (sessions and FORMATS[name].merges):
        raise UsageError(
            f"{name} takes one session, not {sessions}", remedy="export each session by itself"
        )
    for option, value in options._asdict().items():
        if value is not None and option not in FORMATS[name].options:
            takers = ", ".join(key for key, other in FORMATS.items() if option in other.options)
            flag = f"--{option.replace('_', '-')}"
            raise UsageError(f"{name} does not take {flag}", remedy=f"it is for {takers}")
    if options.jobs is not None and options.jobs < 1:
        raise UsageError(f"--jobs is {options.jobs}", remedy="give 1 or more")
    if options.min_share is not None and not 0 <= options.min_share <= 100:
        raise UsageError(
            f"--min-share is {options.min_share}", remedy="give a percentage, from 0 to 100"
        )
