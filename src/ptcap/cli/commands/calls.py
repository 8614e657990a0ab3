"""`ptcap calls`."""

from __future__ import annotations

import dataclasses
import shlex
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ptcap import decode
from ptcap.answers.calls.model import FIGURES, MEASURES
from ptcap.answers.lasting_names import is_part, lasting_name
from ptcap.cli import _decoding, _page, _show
from ptcap.cli._decoding import duration
from ptcap.cli._progress import progress
from ptcap.cli._values import values_json, values_text
from ptcap.decode.model import guess_note
from ptcap.elf.short_names import shorten
from ptcap.reader.session.directory import Session, load
from ptcap.text import plural

if TYPE_CHECKING:
    from ptcap.decode import Call, CallBranch, CallDetail, Distribution, FunctionCalls

NAME_WIDTH = 80
CAUSE_NAME_WIDTH = 32
LONGEST_CAUSE = 6
BAR_WIDTH = 40


@click.command("calls")
@_show.session_argument
@click.argument("function")
@click.option(
    "--slowest",
    type=click.IntRange(0),
    default=10,
    metavar="N",
    help="List N calls, or all for 0. By default 10.",
)
@click.option(
    "--sort",
    type=click.Choice(MEASURES),
    help="What makes a call slow. By default, unusually many instructions or an unusual wait.",
)
@click.option("--number", type=click.IntRange(1), metavar="N", help="Show this call's own tree.")
@click.option(
    "--min-share",
    type=click.FloatRange(0, 100),
    metavar="PERCENT",
    help="Leave smaller calls out of that tree. By default 1, and 0 in JSON.",
)
@click.option("--inline", is_flag=True, help="Count inlined calls too, and name them in causes.")
@_page.options("a histogram, and a flame graph of each call listed")
@_decoding.thread_option
@_show.json_option
def command(
    path: Path,
    function: str,
    slowest: int,
    sort: str | None,
    number: int | None,
    min_share: float | None,
    inline: bool,
    html: Path | None,
    force: bool,
    tid: int | None,
    as_json: bool,
) -> None:
    """Show every call of one function, and why the slowest were slow.

    FUNCTION is a native, inlined or Python function, by its short name or its full one.

    \b
    Examples:
      ptcap calls out handle
      ptcap calls out Parser.feed --sort waited --slowest 3
      ptcap calls out handle --number 17000
      ptcap calls out handle --html calls.html
      ptcap calls out libc.so.6:malloc --json | jq .instructions.p99
    """
    session, detail = load(path), None
    _page.check_replaceable(html, force)
    with progress("decoding") as update:
        if number:
            detail = decode.call_detail(
                session, function, number, sort=sort, tid=tid, inline=inline, progress=update
            )
            found = detail.among
        else:
            found = decode.function_calls(
                session,
                function,
                slowest=slowest,
                sort=sort,
                tid=tid,
                inline=inline,
                progress=update,
            )
    missing = _decoding.missing_lines(session, found.gaps)
    missing += [guess_note(found.guesses)] if found.guesses else []
    if html:
        from ptcap.answers.page.calls import CallsPage

        with progress("decoding for the page") as update:
            page = CallsPage(session, function, tid, inline)
            data = page.data(found, detail, sort, values_text, update)
        written = _write_page(html, data, session, found, _page.thread_note(tid) + missing)
    if as_json:
        facts = _calls_json(session, found, missing)
        if detail:
            tree = [*map(_branch_json, _pruned(detail, min_share or 0))]
            facts |= {"calls": [_call_json(detail.call)], "tree": tree}
        _show.echo_json(facts)
        return

    if detail:
        lines = _detail_lines(detail, 1 if min_share is None else min_share)
        start, end = detail.call.window
        window = f"--start {start}ns --end {max(end, start + 1)}ns"
        is_inline = inline or found.function.kind == "inline"
        hint = f"ptcap export perfetto {_show.quoted(path)} {window}" + " --inline" * is_inline
    else:
        lines = _summary_lines(found, sort)
        first = next((c.number for c in [*found.calls, *found.cut_short_calls] if c.number), None)
        options = f" --tid {tid}" * (tid is not None) + " --inline" * inline
        again = f"ptcap calls {_show.quoted(path)} {shlex.quote(function)}{options}"
        hint = f"{again} --number {first}" if first else ""
    missing += _caveats(session, found) + ([written] if html else [])
    _show.echo_lines([*lines, "", *missing, *([f"next    {hint}"] if hint else [])])


def _caveats(session: Session, found: FunctionCalls) -> list[str]:
    is_inflated = bool(found.waited and found.waited.max and not session.is_hardware)
    notes = [
        "waits in a software trace include the tracer's time at each system call"
    ] * is_inflated
    merged = "an inlined call that skips its known entry counts with the one before it"
    return notes + [merged] * (found.function.kind == "inline")


def _write_page(
    path: Path, data: dict[str, object], session: Session, found: FunctionCalls, missing: list[str]
) -> str:
    title = f"{plural(found.count, 'call')} of {_decoding.label(found.function, NAME_WIDTH)}"
    facts = [f"{found.cut_short:,} more cut short"] * bool(found.cut_short)
    facts += [_page.title_of(session), "Intel PT" if session.is_hardware else "software trace"]
    notes = _page.ending_note(session) + missing + _caveats(session, found)
    return _page.write(path, data, title, facts, notes)


def _summary_lines(found: FunctionCalls, sort: str | None) -> list[str]:
    title = f"{plural(found.count, 'call')} of {_decoding.label(found.function, NAME_WIDTH)}"
    lines: list[str] = []
    for measure in MEASURES:
        spread: Distribution | None = getattr(found, measure)
        if spread and (spread.max or measure == "instructions"):
            figures = (f"{name} {_formatter(measure)(getattr(spread, name))}" for name in FIGURES)
            lines.append(
                f"{'' if lines else title:<{len(title)}}    {'   '.join(figures)} {measure}"
            )
    measure = sort or "instructions"
    if spread := getattr(found, measure):
        lines += ["", *_histogram(spread, measure), "", *_call_lines(found.calls)]
    if found.cut_short:
        cut = plural(found.cut_short, "more call" if found.count else "call")
        lines = [*(lines or [title.replace(" call", " whole call", 1)]), ""]
        lines.append(f"{cut} cut short by a gap or an end of the trace, with at least:")
        lines += _call_lines(found.cut_short_calls)
    return lines or [title]


def _formatter(measure: str) -> Callable[[int], str]:
    return "{:,}".format if measure == "instructions" else duration


def _histogram(spread: Distribution, measure: str) -> list[str]:
    """A row for each power of two that has calls, from the least of them to the most."""
    classes: dict[int, list[int]] = {}
    counts: Counter[int] = Counter()
    for value, count in spread.counts.items():
        classes.setdefault(value.bit_length(), []).append(value)
        counts[value.bit_length()] += count
    show, rows = _formatter(measure), [(measure.upper(), "CALLS", "")]
    for power, values in classes.items():
        span = " to ".join(dict.fromkeys((show(values[0]), show(values[-1]))))
        bar = "#" * -(-BAR_WIDTH * counts[power] // max(counts.values()))
        rows.append((span, f"{counts[power]:,}", bar))
    return list(_decoding.table(rows, ">><"))


def _call_lines(calls: list[Call]) -> list[str]:
    has_threads = len({call.tid for call in calls}) > 1
    has_waits, has_time = calls[0].waited is not None, calls[0].time is not None
    has_values = any(call.arguments is not None for call in calls)
    rows = [
        (
            "NUMBER",
            "THREAD" * has_threads,
            "INSTRUCTIONS",
            "WAITED" * has_waits,
            "TIME" * has_time,
            "BECAUSE OF",
            "VALUES" * has_values,
        )
    ]
    for call in calls:
        who = str(call.number or "-"), str(call.tid) * has_threads
        values = values_text(call) * has_values
        rows.append((*who, f"{call.instructions:,}", *_times(call), _cause(call), values))
    return list(_decoding.table(rows, ">>>>><<"))


def _times(entry: Call | CallBranch) -> tuple[str, str]:
    return "-" if entry.waited == 0 else duration(entry.waited), duration(entry.time)


def _cause(call: Call) -> str:
    if not call.cause:
        own = "(its own system calls)" if call.cause_of == "waited" else "(its own code)"
        return own if call.cause_of else "(nothing unusual)"
    whole = (f.name if is_part(f.name) else lasting_name(f.name) for f in call.cause)
    names = [shorten(name, CAUSE_NAME_WIDTH) for name in whole]
    if len(names) > LONGEST_CAUSE:
        names[LONGEST_CAUSE // 2 : -(LONGEST_CAUSE // 2)] = ["..."]
    return " > ".join(names)


def _detail_lines(detail: CallDetail, min_share: float) -> list[str]:
    call = detail.call
    name = _decoding.label(call.function, NAME_WIDTH)
    lines = [f"call {call.number} of {name}, in thread {call.tid}", *_call_lines([call])]
    if call.is_cut_short:
        lines.append(
            "it was cut short by a gap or an end of the trace, so these are the least it took"
        )
    times = "WAITED" * (call.waited is not None), "TIME" * (call.time is not None)
    rows: list[tuple[str, ...]] = [("CALLS", "OWN", "INCLUSIVE", *times, "FUNCTION", "IMAGE")]
    shown = _pruned(detail, min_share)
    for branch in shown:
        indent, function = _decoding.tree_indent(branch.depth), branch.function
        name = _decoding.label(function, NAME_WIDTH) if function else branch.name
        counts = (f"{n:,}" for n in (branch.calls, branch.own_instructions, branch.instructions))
        rows.append(
            (*counts, *_times(branch), indent + name, function.image.name if function else "")
        )
    lines += ["", *_decoding.table(rows, ">>>>><<")]
    return lines + [_decoding.pruning_note(min_share)] * (len(shown) < len(detail.tree))


def _pruned(detail: CallDetail, min_share: float) -> list[CallBranch]:
    def is_large(branch: CallBranch, measure: str) -> bool:
        whole = getattr(detail.call, measure)
        return bool(whole) and 100 * getattr(branch, measure) >= min_share * whole

    return [b for b in detail.tree if not b.depth or any(is_large(b, m) for m in MEASURES)]


def _calls_json(session: Session, found: FunctionCalls, missing: list[str]) -> dict[str, object]:
    function = found.function
    return {
        "function": function.name,
        "image": function.image.filename,
        "kind": function.kind,
        "count": found.count,
        **{measure: _distribution_json(getattr(found, measure)) for measure in MEASURES},
        "calls": [*map(_call_json, found.calls)],
        "cut_short": {
            "count": found.cut_short,
            "instructions": found.cut_short_instructions,
            "calls": [*map(_call_json, found.cut_short_calls)],
        },
        "complete": session.complete,
        "missing": _decoding.missing_json(missing),
    }


def _distribution_json(spread: Distribution | None) -> dict[str, int] | None:
    return {name: getattr(spread, name) for name in (*FIGURES, "total")} if spread else None


def _call_json(call: Call) -> dict[str, object]:
    facts = {field.name: getattr(call, field.name) for field in dataclasses.fields(call)}
    del facts["function"], facts["index"]
    return facts | {"cause": [function.name for function in call.cause]} | values_json(call)


def _branch_json(branch: CallBranch) -> dict[str, object]:
    facts = {field.name: getattr(branch, field.name) for field in dataclasses.fields(branch)}
    function = facts.pop("function")
    return facts | {
        "image": function and function.image.filename,
        "kind": function and function.kind,
    }
