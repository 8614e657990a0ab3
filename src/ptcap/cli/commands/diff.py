"""`ptcap diff`."""

from __future__ import annotations

import gc
import math
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ptcap import decode
from ptcap.cli import _decoding, _page, _show
from ptcap.cli._progress import progress
from ptcap.decode.worker_pool import workers
from ptcap.elf.short_names import shorten
from ptcap.reader.session.directory import Session, load
from ptcap.text import plural

if TYPE_CHECKING:
    from ptcap.decode import Change, CostDiff, Divergence, Gaps, PathDiff, Way

LISTED = 20
NAME_WIDTH = 80
STACK_NAME_WIDTH = 32
LONGEST_STACK = 12
FIGURES = ("calls", "instructions", "inclusive_instructions")


def _percent(_context: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    try:
        percent = None if text is None else float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if percent is not None and not math.isfinite(percent):
        raise click.BadParameter(f"{text!r} is not a percentage, such as 2% or 0.5%")
    return percent


@click.command("diff")
@click.argument("old_path", metavar="OLD", type=click.Path(path_type=Path))
@click.argument("new_path", metavar="NEW", type=click.Path(path_type=Path))
@click.option("--under", metavar="FUNCTION", help="Count only this function and what it calls.")
@click.option(
    "--fail-above",
    metavar="PERCENT",
    callback=_percent,
    help="Exit with 1 if the instructions grew by more, or a session is incomplete.",
)
@_decoding.inline_option
@_decoding.python_option
@click.option("--path", "by_path", is_flag=True, help="Show where two runs of one build part.")
@click.option(
    "--all", "everything", is_flag=True, help="With --path: in the C library and the loader too."
)
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(0),
    metavar="N",
    help=f"List N functions or places, or all for 0. By default {LISTED}, and all in JSON.",
)
@_page.options("a flame graph coloured by change")
@_decoding.jobs_option
@_show.json_option
def command(
    old_path: Path,
    new_path: Path,
    under: str | None,
    fail_above: float | None,
    inline: bool,
    python: bool,
    by_path: bool,
    everything: bool,
    limit: int | None,
    html: Path | None,
    force: bool,
    jobs: int | None,
    as_json: bool,
) -> int:
    """Compare two sessions: two builds by cost, or two runs of one build by path.

    Record with --repeatable, so that what did not change counts the same.

    \b
    Examples:
      ptcap diff before after
      ptcap diff before after --under parse --fail-above 2%
      ptcap diff before after --html diff.html
      ptcap diff --path passing failing
    """
    if by_path and (under is not None or fail_above is not None or inline or python):
        raise click.UsageError("--under, --fail-above, --inline and --python do not go with --path")
    if by_path and html:
        raise click.UsageError("--html shows costs, and does not go with --path")
    _page.check_replaceable(html, force)
    if everything and not by_path:
        raise click.UsageError("--all goes with --path")
    old, new = load(old_path), load(new_path)
    limit = (0 if as_json else LISTED) if limit is None else limit
    gc.set_threshold(_decoding.COLLECT_EVERY)
    if by_path:
        with progress("comparing") as update:
            paths = decode.diff_paths(old, new, everything=everything, limit=limit, progress=update)
        missing = _missing_lines((old, new), paths.gaps) + _uncompared_lines(paths)
        _print(as_json, _paths_json(paths), _path_lines(paths, everything), missing)
        return 0

    with workers(new, jobs) as executor, progress("decoding") as update:
        from ptcap.answers.diff.by_cost import compare

        costs, *trees = compare(old, new, under, inline, python, executor, update, tree=bool(html))
    missing = _missing_lines((old, new), costs.gaps)
    if old.config.filter != new.config.filter or old.config.kernel != new.config.kernel:
        missing.append("the two were recorded with different --filter or --kernel")
    passed = None if fail_above is None else costs.is_within(fail_above)
    facts = _costs_json(costs, limit) | {"passed": passed} if as_json else {}
    lines = _cost_lines(costs, under, limit)
    if html:
        from ptcap.answers.page.diff import diff_data

        about = [f"{side}: {_page.title_of(s)}" for side, s in (("old", old), ("new", new))]
        about += [f"only what ran under {under}"] * (under is not None)
        about += [] if fail_above is None else [_verdict(costs, fail_above)]
        title = f"{old.path.name} -> {new.path.name}"
        notes = _page.ending_note(old, "old: ") + _page.ending_note(new, "new: ") + missing
        lines += ["", _page.write(html, diff_data(costs, *trees), title, about, notes)]
    _print(as_json, facts, lines, missing)
    if fail_above is not None:
        _show.echo_lines([_verdict(costs, fail_above)], err=as_json or not passed)
    return int(passed is False)


def _print(as_json: bool, facts: dict[str, object], lines: list[str], missing: list[str]) -> None:
    if as_json:
        _show.echo_json(facts | {"missing": _decoding.missing_json(missing)})
    else:
        _show.echo_lines([*lines, *([""] if missing else []), *missing])


def _missing_lines(sessions: tuple[Session, Session], gaps: tuple[Gaps, Gaps]) -> list[str]:
    return [
        line if line.startswith(" ") else f"{side}: {line}"
        for side, session, own in zip(("old", "new"), sessions, gaps, strict=True)
        for line in _decoding.missing_lines(session, own)
    ]


def _verdict(costs: CostDiff, most: float) -> str:
    if not costs.is_complete:
        return "failed: a session is incomplete, so its count proves nothing"
    change = f"the instructions changed by {costs.instructions.percent:+,.2f}%"
    return f"{'passed' if costs.is_within(most) else 'failed'}: {change}, and {most:g}% is allowed"


def _cost_lines(costs: CostDiff, under: str | None, limit: int) -> list[str]:
    scope = f" under {under}" * (under is not None)
    totals = {f"instructions{scope}": costs.instructions, "system calls": costs.system_calls}
    rows: list[tuple[str, ...]] = [
        (what, f"{c.old:,}", "->", f"{c.new:,}", f"{c.difference:+,}", _share(c))
        for what, c in totals.items()
        if c
    ]
    lines = [*_decoding.table(rows, "<>>>>>"), ""]
    changed = [f for f in costs.functions if f.instructions.difference or f.calls.difference]
    if not changed:
        return [*lines, "no function changed"]
    rows = [("CHANGE", "OLD", "NEW", "INCLUSIVE", "CALLS", "FUNCTION", "IMAGE")]
    for entry in changed[: limit or None]:
        own = f"{entry.instructions.difference:+,}", *(f"{n:,}" for n in entry.instructions)
        calls = " -> ".join(f"{n:,}" for n in dict.fromkeys(entry.calls))
        name = shorten(entry.name, NAME_WIDTH) + f" ({entry.status})" * (entry.status != "kept")
        rows.append(
            (*own, f"{entry.inclusive_instructions.difference:+,}", calls, name, entry.image.name)
        )
    lines += _decoding.table(rows, ">>>>><<")
    if rest := len(changed) + 1 - len(rows):
        lines.append(f"and {plural(rest, 'more function')}; --limit 0 lists all")
    return lines


def _share(change: Change) -> str:
    return f"{change.percent:+.2f}%" if change.old else ""


def _costs_json(costs: CostDiff, limit: int) -> dict[str, object]:
    return {
        "instructions": costs.instructions._asdict(),
        "system_calls": costs.system_calls._asdict()
        if costs.system_calls
        else {"old": None, "new": None},
        "functions": [
            {
                "name": entry.name,
                "image": entry.image.name,
                "kind": entry.kind,
                "status": entry.status,
            }
            | {figure: getattr(entry, figure)._asdict() for figure in FIGURES}
            for entry in costs.functions[: limit or None]
        ],
        "complete": costs.is_complete,
    }


def _uncompared_lines(paths: PathDiff) -> list[str]:
    lines = ["a thread is compared only as far as its first gap"] * any(paths.gaps)
    old, new = paths.threads
    if old != new:
        lines.append(
            f"old has {plural(old, 'thread')} and new has {new:,}; the last were not compared"
        )
    if min(old, new) > 1:
        lines.append("threads are paired in the order they began; their timing can make them part")
    return lines + ["generated code and Python's stubs are not compared"] * paths.has_generated_code


def _path_lines(paths: PathDiff, everything: bool) -> list[str]:
    if paths.is_same:
        scope = (
            "" if everything else ", outside the C library and the loader (--all compares those)"
        )
        return [
            f"both runs took the same path{scope}",
            "if they behaved differently, only data differed",
        ]
    if not paths.count:
        return ["the runs did not part in what could be compared"]
    lines = [f"the runs part at {plural(paths.count, 'place')}"]
    for divergence in paths.divergences:
        where = _place(divergence)
        times = f"{divergence.count:,} times, " * (divergence.count > 1)
        names = [shorten(name, STACK_NAME_WIDTH) for name in _own(_stack(divergence))]
        if len(names) > LONGEST_STACK:
            names[LONGEST_STACK // 2 : -LONGEST_STACK // 2] = ["..."]
        lines += [
            "",
            f"{where}  ({times}{'they rejoin' if divergence.rejoins else 'they do not rejoin'})",
        ]
        lines += [
            f"  stack  {' > '.join(names)}",
            _way("old", divergence.old),
            _way("new", divergence.new),
        ]
    if rest := paths.count - len(paths.divergences):
        lines += ["", f"and {plural(rest, 'more place')}; --limit 0 lists all"]
    return lines


def _place(place: Divergence | Way) -> str:
    function, source, offset = place.function, place.source, place.offset
    assert function
    name = shorten(function.name, NAME_WIDTH)
    if source:
        return f"{name}  {Path(source.file).name}:{source.line}"
    return name if offset is None else f"{name}  at {function.image.name}+{offset:#x}"


def _way(side: str, way: Way) -> str:
    then = f"goes to {_place(way)}" if way.function else "ends"
    return f"  {side}    {then}, after {plural(way.position.instructions, 'instruction')}"


def _own(stack: list[str]) -> list[str]:
    """Without the frames that start a stripped program, or one in Rust."""
    for at, name in enumerate(stack[:-1]):
        if name == "__libc_start_call_main" or "__rust_begin_short_backtrace" in name:
            return stack[at + 1 :]
    return stack


def _stack(divergence: Divergence) -> list[str]:
    """Outermost first, from `main` if that is in it."""
    names = [frame.function.name for frame in reversed(divergence.stack)]
    return names[names.index("main") :] if "main" in names else names


def _paths_json(paths: PathDiff) -> dict[str, object]:
    return {
        "same_path": paths.is_same,
        "count": paths.count,
        "threads": dict(zip(("old", "new"), paths.threads, strict=True)),
        "divergences": [
            _place_json(divergence)
            | {
                "rejoins": divergence.rejoins,
                "stack": _stack(divergence),
                "count": divergence.count,
            }
            | {"old": _way_json(divergence.old), "new": _way_json(divergence.new)}
            for divergence in paths.divergences
        ],
    }


def _place_json(place: Divergence | Way) -> dict[str, object]:
    function, source = place.function, place.source
    return {
        "function": function.name if function else None,
        "file": source.file if source else None,
        "line": source.line if source else None,
        "image": function.image.filename if function else None,
        "offset": place.offset,
    }


def _way_json(way: Way) -> dict[str, object]:
    return _place_json(way) | way.position._asdict()
