"""`ptcap report`."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ptcap import decode
from ptcap.cli import _crashes, _decoding, _page, _show
from ptcap.cli._progress import progress
from ptcap.decode.model import guess_note, has_waits
from ptcap.decode.worker_pool import workers
from ptcap.reader.session.directory import Session, load
from ptcap.text import plural

if TYPE_CHECKING:
    from ptcap.answers.page.report import ReportPage
    from ptcap.decode import CallNode, FunctionProfile, Profile

LISTED_THREADS = 8
LISTED_IMAGES = 3
NAME_WIDTH = 80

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
@_decoding.inline_option
@_decoding.python_option
@click.option(
    "--min-share",
    type=click.FloatRange(0, 100),
    metavar="PERCENT",
    help="Leave smaller calls out of the tree. By default 1, and 0 in JSON.",
)
@_page.options("a flame graph, the table, the processes and source lines")
@click.option("--no-source", is_flag=True, help="Keep the text of source files out of that page.")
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
    no_source: bool,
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
    _page.check_replaceable(html, force)
    gc.set_threshold(_decoding.COLLECT_EVERY)
    with workers(session, jobs) as executor, progress("decoding") as update:
        if html:
            from ptcap.answers.page.report import ReportPage

            page = ReportPage(session, tid, executor, update)
            view = {"inline": inline, "python": python, "quotes": not no_source}
            profile, written = page.profile, _write_page(html, session, page, tid, **view)
        if as_json or not html:
            profile = decode.profile(
                session,
                tid=tid,
                executor=executor,
                progress=update,
                inline=inline,
                python=python,
                tree=tree,
            )
    functions = sorted(profile.functions, key=lambda entry: -getattr(entry, _ORDERS[sort]))
    missing = _missing_lines(session, profile, inline, python)

    if as_json:
        facts = _report_json(session, profile, functions[: limit or None], missing)
        _show.echo_json(facts | {"tree": _tree_json(profile, min_share or 0)} if tree else facts)
        return
    lines = _heading(session, profile) + _crashes.lines(session)
    if html:
        lines += written
    elif tree:
        lines += ["", *_tree_lines(profile, 1 if min_share is None else min_share)]
    elif functions:
        lines += ["", *_function_lines(profile, functions, 25 if limit is None else limit)]
    missing += _nameless_lines(session, profile)
    _show.echo_lines([*lines, *([""] if missing else []), *missing])


def _missing_lines(session: Session, profile: Profile, inline: bool, python: bool) -> list[str]:
    lines = _decoding.missing_lines(session, profile.gaps)
    lines += [guess_note(profile.guesses)] if profile.guesses else []
    kinds = {entry.function.kind for entry in profile.functions}
    if inline and "inline" not in kinds:
        lines += [
            "no inlined call was found in what ran",
            "  fix: build with -g, or add debug files",
        ]
    if python and "python" not in kinds:
        lines += _decoding.no_python_lines(session)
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


def _write_page(
    path: Path, session: Session, page: ReportPage, tid: int | None, **view: bool
) -> list[str]:
    data, facts = page.data(**view), [_page.source_of(session)]
    missing = _missing_lines(session, page.profile, view["inline"], view["python"])
    lines = [
        _page.write(path, data, _page.title_of(session), facts, _page.thread_note(tid) + missing)
    ]
    if page.quoted_files:
        lines.append(f"it quotes {plural(page.quoted_files, 'source file')}; see --no-source")
    return lines


def _heading(session: Session, profile: Profile) -> list[str]:
    ran = (
        f"{plural(profile.instructions, 'instruction')} in {plural(len(profile.threads), 'thread')}"
    )
    lines = [f"{ran} ({_page.source_of(session)})"]
    if has_waits(session) and not profile.has_time:
        lines.append(
            "waits in system calls are not counted; see `ptcap calls` or `ptcap export perfetto`"
        )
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
    nodes = _pruned(profile, min_share)
    rows = [_row(profile, node, _decoding.tree_indent(depth)) for depth, node in nodes]
    return _table(profile, rows) + [_decoding.pruning_note(min_share)] * bool(min_share)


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
        "missing": _decoding.missing_json(missing),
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
