"""`ptcap report`."""

from __future__ import annotations

import gc
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ptcap import decode
from ptcap.cli import _crashes, _decoding, _show
from ptcap.cli._progress import progress
from ptcap.decode.model import guess_note, has_waits
from ptcap.decode.worker_pool import workers
from ptcap.errors import OutputError
from ptcap.reader.session.directory import Session, load
from ptcap.text import plural

if TYPE_CHECKING:
    from ptcap.decode import CallNode, FunctionProfile, Profile

LISTED_THREADS = 8
LISTED_IMAGES = 3
NAME_WIDTH = 80
DEEPEST_INDENT = 40
COLLECT_EVERY = 1_000_000  # objects; symbols and nodes are many, and none is garbage

_ORDERS = {
    "own": "instructions",
    "inclusive": "inclusive_instructions",
    "calls": "calls",
    "time": "time",
    "inclusive-time": "inclusive_time",
}


@click.command("report")
@_show.session_argument
@click.option(
    "--sort", type=click.Choice(list(_ORDERS)), default="own", help="The column to go by."
)
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(0),
    metavar="N",
    help="List N functions, or all for 0. By default 25, and all in JSON.",
)
@click.option("--tree", is_flag=True, help="Show the call tree.")
@click.option("--inline", is_flag=True, help="Count inlined calls as functions of their own.")
@click.option("--python", is_flag=True, help="Count the interpreter as the Python that it runs.")
@click.option(
    "--min-share",
    type=click.FloatRange(0, 100),
    metavar="PERCENT",
    help="Leave smaller calls out of the tree. By default 1, and 0 in JSON.",
)
@click.option(
    "--html",
    type=click.Path(dir_okay=False, readable=False, path_type=Path),
    metavar="FILE",
    help="Write one offline page with a flame graph and the table.",
)
@click.option("--force", is_flag=True, help="Let --html replace a file that is not a report.")
@_decoding.thread_option
@_decoding.jobs_option
@_show.json_option
def command(
    path: Path,
    sort: str,
    limit: int | None,
    tree: bool,
    inline: bool,
    python: bool,
    min_share: float | None,
    html: Path | None,
    force: bool,
    tid: int | None,
    jobs: int | None,
    as_json: bool,
) -> None:
    """Show what ran: each function's calls and instructions, counted and not sampled.

    Times are shown where Intel PT hardware measured them.

    \b
    Examples:
      ptcap report out
      ptcap report out --tree --min-share 5
      ptcap report out --inline
      ptcap report out --python --tree
      ptcap report out --html report.html
      ptcap report out --json | jq '.functions[] | select(.name == "malloc").calls'
    """
    session = load(path)
    if "time" in sort and not decode.has_hardware_time(session):
        raise click.BadParameter("no hardware measured time in this session", param_hint="--sort")
    if html and not force:
        _check_replaceable(html)
    gc.set_threshold(COLLECT_EVERY)
    with workers(session, jobs) as executor, progress("decoding") as update:
        profile = decode.profile(
            session,
            tid=tid,
            executor=executor,
            progress=update,
            inline=inline,
            python=python,
            tree=tree or bool(html),
        )
    functions = sorted(profile.functions, key=lambda entry: -getattr(entry, _ORDERS[sort]))
    missing = _decoding.missing_lines(session, profile.gaps)
    missing += _stack_lines(profile, inline)
    if python and not any(entry.function.kind == "python" for entry in functions):
        missing += _decoding.no_python_lines(session)
    if html:
        _write_page(html, session, profile, missing)

    if as_json:
        facts = _report_json(session, profile, functions[: limit or None], missing)
        _show.echo_json(facts | {"tree": _tree_json(profile, min_share or 0)} if tree else facts)
        return
    lines = _heading(session, profile) + _crashes.lines(session)
    if html:
        lines.append(f"wrote {_show.quoted(html)}; open it in a browser")
    elif tree:
        lines += ["", *_tree_lines(profile, 1 if min_share is None else min_share)]
    elif functions:
        lines += ["", *_function_lines(profile, functions, 25 if limit is None else limit)]
    missing += _nameless_lines(session, profile)
    _show.echo_lines([*lines, *([""] if missing else []), *missing])


def _stack_lines(profile: Profile, inline: bool) -> list[str]:
    lines = [guess_note(profile.guesses)] if profile.guesses else []
    if inline and not any(entry.function.kind == "inline" for entry in profile.functions):
        lines += [
            "no inlined call was found in what ran",
            "  fix: build with -g, or add debug files",
        ]
    return lines


def _nameless_lines(session: Session, profile: Profile) -> list[str]:
    """The images whose functions ran without names, the busiest first."""
    images = dict.fromkeys(
        function.image
        for function, *_ in profile.functions
        if function.name.startswith(f"{function.image.name}+0x")
        and function.image.filename[0] == "/"
    )
    if not images:
        return []
    named = [f"{i.name} (build-id {i.build_id or 'none'})" for i in list(images)[:LISTED_IMAGES]]
    more = f", and {len(images) - len(named):,} more" * (len(images) > len(named))
    fix = f"`ptcap debug-files {_show.quoted(session.path)}` lists the debug files, and adds them"
    return [f"some functions have no symbol in {', '.join(named)}{more}", f"  fix: {fix}"]


def _check_replaceable(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(1024)
        if start and b"<title>ptcap report</title>" not in start:
            raise OutputError(f"{path} exists, and is not a report", remedy="pass --force")


def _write_page(path: Path, session: Session, profile: Profile, missing: list[str]) -> None:
    from ptcap.answers.page import render
    from ptcap.reader.session.staging import for_sudo_user

    argv = session.target.argv if session.target else None
    title = shlex.join(argv) if argv else session.path.name
    try:
        with for_sudo_user(path):
            path.write_text(render(profile, title, _source(session), missing), encoding="ascii")
    except OSError as error:
        remedy = "choose another place with --html"
        raise OutputError(f"cannot write {path}: {error.strerror}", remedy=remedy) from None


def _source(session: Session) -> str:
    if not session.is_hardware:
        return "software trace, so no times"
    return "Intel PT" if decode.has_hardware_time(session) else "Intel PT, without times"


def _heading(session: Session, profile: Profile) -> list[str]:
    ran = (
        f"{plural(profile.instructions, 'instruction')} in {plural(len(profile.threads), 'thread')}"
    )
    lines = [f"{ran} ({_source(session)})"]
    if has_waits(session) and not profile.has_time:
        lines.append("waits in system calls are not counted; `ptcap export perfetto` shows them")
    if len(profile.threads) > 1:
        threads = sorted(profile.threads, key=lambda thread: -thread.instructions)
        rows = [(f"{t.instructions:,}", f"thread {t.tid}", t.name or "") for t in threads]
        lines += _decoding.table(rows[:LISTED_THREADS], "><<", "  ")
        if rest := len(rows[LISTED_THREADS:]):
            lines.append(f"  and {rest:,} more; --json lists all")
    return lines


def _function_lines(profile: Profile, functions: list[FunctionProfile], limit: int) -> list[str]:
    listed = functions[: limit or None]
    rows = [_row(profile, entry, "") for entry in listed]
    lines = _table(profile, rows)
    if rest := len(functions) - len(listed):
        lines.append(f"and {plural(rest, 'more function')}; --limit 0 lists all")
    return lines


def _tree_lines(profile: Profile, min_share: float) -> list[str]:
    rows = []
    for depth, node in _pruned(profile, min_share):
        indent = "  " * min(depth, DEEPEST_INDENT) + f"[{depth}] " * (depth > DEEPEST_INDENT)
        rows.append(_row(profile, node, indent))
    note = f"calls below {min_share:g}% are left out; --min-share 0 lists all"
    return _table(profile, rows) + [note] * bool(min_share)


def _pruned(profile: Profile, min_share: float) -> Iterator[tuple[int, CallNode]]:
    return profile.walk(least=profile.instructions * min_share / 100)


def _table(profile: Profile, rows: list[tuple[str, ...]]) -> list[str]:
    times = ("TIME", "INCL. TIME") if profile.has_time else ("", "")
    header = ("CALLS", "OWN", "%", "INCLUSIVE", "%", *times, "FUNCTION", "IMAGE")
    return list(_decoding.table([header, *rows], ">>>>>>><<"))


def _row(profile: Profile, entry: FunctionProfile | CallNode, indent: str) -> tuple[str, ...]:
    cells = [f"{entry.calls:,}"]
    for count in (entry.instructions, entry.inclusive_instructions):
        cells += [f"{count:,}", f"{100 * count / (profile.instructions or 1):.1f}"]
    name = indent + _decoding.label(entry.function, NAME_WIDTH)
    times = map(_decoding.duration, (entry.time, entry.inclusive_time))
    return *cells, *times, name, entry.function.image.name


def _report_json(
    session: Session, profile: Profile, functions: list[FunctionProfile], missing: list[str]
) -> dict[str, object]:
    return {
        "backend": session.backend,
        "complete": session.complete,
        **_crashes.as_json(session),
        "has_hardware_time": profile.has_time,
        "instructions": profile.instructions,
        "errors": [_decoding.gap_json(gap) for gap in profile.gaps if gap.is_error],
        "stack_guesses": profile.guesses,
        "gap_counts": profile.gaps.counts,
        "missing": [line for line in missing if not line.startswith(" ")],
        "threads": [thread._asdict() for thread in profile.threads],
        "functions": [_entry_json(entry) for entry in functions],
    }


def _tree_json(profile: Profile, min_share: float) -> list[dict[str, object]]:
    """Flat, parents first, since JSON readers limit nesting."""
    return [{"depth": depth, **_entry_json(node)} for depth, node in _pruned(profile, min_share)]


def _entry_json(entry: FunctionProfile | CallNode) -> dict[str, object]:
    function = entry.function
    place = {"name": function.name, "image": function.image.filename, "offset": function.offset}
    place |= {"kind": function.kind, "file": function.file}
    return place | {field: getattr(entry, field) for field in ("calls", *_ORDERS.values())}
