"""`ptcap info`."""

from __future__ import annotations

import contextlib
import shlex
from pathlib import Path

import click

from ptcap.cli import _crashes, _process_tree, _show
from ptcap.errors import SessionError
from ptcap.reader.model import PtConfig, Target
from ptcap.reader.session.directory import load


@click.command("info")
@_show.session_argument
@click.option(
    "-a",
    "--all",
    "everything",
    is_flag=True,
    help="List everything, in full.",
)
@_show.json_option
def command(path: Path, everything: bool, as_json: bool) -> None:
    """Show what is in a session, its processes, and what is missing from it.

    \b
    Examples:
      ptcap info out
      ptcap info --json out | jq '.streams[].size'
    """
    session = load(path)
    if as_json:
        processes = None
        with contextlib.suppress(SessionError):  # the rest is still worth having
            processes = [process.to_json() for process in session.processes]
        _show.echo_json(
            _show.session_json(session) | _crashes.as_json(session) | {"processes": processes}
        )
        return
    lines = [_show.field("session", _show.quoted(session.path))]
    if session.target:
        lines.append(_show.field("target", _target_text(session.target)))
    lines += _crashes.lines(session, everything=everything)
    if cpu := session.cpu:
        model = f"family {cpu.family}, model {cpu.model}, stepping {cpu.stepping}"
        lines.append(_show.field("processor", f"{cpu.vendor}, {model}"))
    lines.append(_show.field("settings", _settings_text(session.config)))
    _show.echo_lines(lines + _show.summary_lines(session, everything=everything))
    _show.echo_lines(_process_tree.lines(session, everything=everything))


def _target_text(target: Target) -> str:
    facts = [] if target.pid is None else [f"pid {target.pid}"]
    if target.timed_out:
        facts.append("timed out")
    elif (status := target.returncode) is not None:
        facts.append(f"exit status {status}" if status >= 0 else f"killed by signal {-status}")
    return f"{shlex.join(target.argv or [])} ({', '.join(facts)})".removesuffix("()").strip()


def _settings_text(config: PtConfig) -> str:
    flags = ("user", "kernel", "branch", "tsc", "mtc", "cyc", "noretcomp", "ptwrite")
    settings = [flag for flag in flags if getattr(config, flag)]
    if config.mtc:
        settings.append(f"mtc_period={config.mtc_period}")
    return ", ".join([*settings, config.filter] if config.filter else settings)
