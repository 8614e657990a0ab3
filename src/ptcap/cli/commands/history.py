"""`ptcap history`."""

from __future__ import annotations

from pathlib import Path

import click

from ptcap import decode
from ptcap.answers.crash import crash_site
from ptcap.answers.history import leaves_threads_out
from ptcap.cli import _crash_site, _crashes, _decoding, _show, _stacks, _value_calls
from ptcap.cli._progress import progress
from ptcap.reader.session.directory import load
from ptcap.units import parse_size

LISTED_FRAMES = 64


@click.command("history")
@_show.session_argument
@click.option("-n", "--count", type=click.IntRange(0), default=16, help="How many to show (16).")
@click.option("-i", "--instructions", is_flag=True, help="Show instructions, not taken branches.")
@_decoding.thread_option
@click.option(
    "--tail",
    default="64M",
    metavar="SIZE",
    help="Decode this much of the end of each stream (64M), or `all`. Older frames are missing.",
)
@click.option(
    "--value",
    metavar="VALUE",
    help="Show the calls of --values that took or returned it: a number, a string in double "
    "quotes, a register at the crash, or `address`.",
)
@_show.json_option
def command(
    path: Path,
    count: int,
    instructions: bool,
    tid: int | None,
    tail: str,
    value: str | None,
    as_json: bool,
) -> None:
    """Show any crash, the call stack that each thread ended with, and its last branches.

    The stack comes from the calls and returns in the trace, so it is right even where the
    program's own stack was overwritten.

    \b
    Examples:
      ptcap history out
      ptcap history out --instructions -n 100 --tid 4242
      ptcap history out --value 0x55d0c0de12a0     who made and freed a pointer
    """
    size = None if tail == "all" else parse_size(tail)
    session = load(path)
    facts = {"backend": session.backend, "complete": session.complete}
    facts |= {"has_hardware_time": decode.has_hardware_time(session)}
    faults = _decoding.fault_lines(session)
    if value is not None:
        found = _value_calls.ask(session, value, count, tid)
        if as_json:
            _show.echo_json({**facts, "missing": faults, **_value_calls.as_json(found)})
        else:
            _show.echo_lines(_value_calls.lines(session, found) + faults)
        return
    with progress("decoding") as update:
        threads = decode.history(
            session,
            count=count,
            every_instruction=instructions,
            tid=tid,
            tail=size,
            progress=update,
        )
    pids = {thread.pid for thread in threads}
    crashes = [c for c in session.crashes if tid in (None, c.tid) or (not c.tid and c.pid in pids)]
    sites = [
        crash_site(session, c, count=count, every_instruction=instructions, tail=size, ends=threads)
        for c in crashes[: None if as_json else _crashes.LISTED_CRASHES]
    ]
    if as_json:
        listed = _crashes.keys_for([_crash_site.site_json(session, site) for site in sites])
        listed["threads"] = [_stacks.thread_json(thread) for thread in threads]
        _show.echo_json({**facts, "missing": faults, **listed})
        return
    lines = []
    for site in sites:
        lines += ["", *_crashes.of_one(session, site.crash)]
        lines += _crash_site.site_lines(site, LISTED_FRAMES, instructions)
        for found in _value_calls.of_crash(session, site):
            lines += ["", *_value_calls.lines(session, found)]
    for crash in crashes[len(sites) :]:
        lines += ["", *_crashes.of_one(session, crash)]
    shown = {id(site.thread) for site in sites}
    for thread in (thread for thread in threads if id(thread) not in shown):
        lines += ["", *_stacks.thread_lines(thread, LISTED_FRAMES, instructions)]
    lines = lines[1:] + ["no thread ran any traced code"] * (not threads)
    if tid is None and leaves_threads_out(session, size):
        lines.append(f"threads that ran only before the last {tail} are left out; see --tail")
    _show.echo_lines(lines + faults)
