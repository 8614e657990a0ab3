"""A session's crashes in a few lines, for which nothing is decoded."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ptcap.cli import _show
from ptcap.text import signal_name
from ptcap.units import format_size

if TYPE_CHECKING:
    from ptcap.reader import Crash, Session

LISTED_CRASHES = 5
_SECRETS = "it holds the program's memory, with any secrets, so mind who gets this session"
_UNSEEN = "its address and registers are not known; --watch-crashes gets them"


def lines(session: Session, *, everything: bool = False) -> list[str]:
    """Each with its thread and its core."""
    crashes = session.crashes
    listed = (
        crashes if everything or len(crashes) <= LISTED_CRASHES + 1 else crashes[:LISTED_CRASHES]
    )
    found = [line for crash in listed for line in of_one(session, crash)]
    if rest := len(crashes) - len(listed):
        found.append(_show.field("crash", f"and {rest:,} more; see `ptcap info --all`"))
    if any(crash.core for crash in crashes):
        found.append(_show.field("warning", f"a core is saved: {_SECRETS}"))
    return found


def of_one(session: Session, crash: Crash) -> list[str]:
    facts = [str(crash), f"in {_who(session, crash)}"]
    if crash.is_handled:
        facts.append(f"its handler ran, and then the process {_ending(crash.returncode)}")
    if crash.registers is None and crash is session.crash and session.is_hardware:
        facts.append(_UNSEEN)
    found = [_show.field("" if index else "crash", fact) for index, fact in enumerate(facts)]
    if core := crash.core:
        found.append(
            _show.field("core", f"{_show.quoted(core)}, {format_size(core.stat().st_size)}")
        )
    return found


def as_json(session: Session) -> dict[str, object]:
    return keys_for([crash.to_json() for crash in session.crashes])


def keys_for(crashes: list[dict[str, object]]) -> dict[str, object]:
    return {"crash": crashes[0] if crashes else None, "other_crashes": crashes[1:]}


def _who(session: Session, crash: Crash) -> str:
    names = {thread.tid: thread.name for thread in session.threads if thread.pid == crash.pid}

    def named(kind: str, number: int) -> str:
        return f"{kind} {number}" + (f" ({names[number]})" if names.get(number) else "")

    if crash.tid is None:
        return named("process", crash.pid)
    process = "" if crash.tid == crash.pid else f" of {named('process', crash.pid)}"
    return named("thread", crash.tid) + process


def _ending(returncode: int | None) -> str:
    if returncode is None or returncode >= 0:
        return "exited" + ("" if returncode is None else f" with status {returncode}")
    return f"died of {signal_name(-returncode)}"
