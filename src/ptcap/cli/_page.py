"""What the commands that write a page have in common."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from ptcap.cli import _show
from ptcap.decode.model import has_hardware_time
from ptcap.errors import OutputError
from ptcap.text import printable

if TYPE_CHECKING:
    from ptcap.reader import Session

Command = TypeVar("Command", bound=Callable[..., object])

_MARK = b"<title>ptcap report</title>"


def options(contents: str) -> Callable[[Command], Command]:
    html = click.option(
        "--html",
        type=click.Path(dir_okay=False, readable=False, path_type=Path),
        metavar="FILE",
        help=f"Write one offline page with {contents}.",
    )
    force = click.option(
        "--force", is_flag=True, help="Let --html replace a file that is not a report."
    )
    return lambda command: html(force(command))


def check_replaceable(path: Path | None, force: bool) -> None:
    if path and not force and path.is_file():
        with path.open("rb") as file:
            start = file.read(1024)
        if start and _MARK not in start:
            raise OutputError(f"{path} exists, and is not a report", remedy="pass --force")


def title_of(session: Session) -> str:
    argv = session.target.argv if session.target else None
    return shlex.join(argv) if argv else session.path.name


def source_of(session: Session) -> str:
    if not session.is_hardware:
        return "software trace, so no times"
    return "Intel PT" if has_hardware_time(session) else "Intel PT, without times"


def thread_note(tid: int | None) -> list[str]:
    return [f"only thread {tid} is counted, as --tid asked"] * (tid is not None)


def ending_note(session: Session, prefix: str = "") -> list[str]:
    """For the pages that do not show how a run ended."""
    if session.crash:
        return [f"{prefix}the run crashed with {session.crash}"]
    if session.timed_out or session.returncode:
        ending = "ran out of time" if session.timed_out else f"has status {session.returncode}"
        return [f"{prefix}the run {ending}"]
    return []


def write(
    path: Path, data: dict[str, object], title: str, facts: list[str], missing: list[str]
) -> str:
    """Returns the line that says so."""
    from ptcap.answers.page.assets import render
    from ptcap.reader.session.staging import for_sudo_user

    heading = {"title": printable(title), "facts": [*map(printable, facts)]}
    page = render(heading | {"missing": [*map(printable, missing)]} | data)
    try:
        with for_sudo_user(path):
            path.write_text(page, encoding="ascii")
    except OSError as error:
        remedy = "choose another place with --html"
        raise OutputError(f"cannot write {path}: {error.strerror}", remedy=remedy) from None
    return f"wrote {_show.quoted(path)}; open it in a browser"
