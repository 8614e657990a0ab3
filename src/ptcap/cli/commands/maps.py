"""`ptcap maps`."""

from __future__ import annotations

from pathlib import Path

import click

from ptcap.cli import _show
from ptcap.errors import SessionError, UsageError
from ptcap.reader.model import Mapping
from ptcap.reader.session.directory import Session, load

MAP_SHARED = 1


@click.command("maps")
@_show.session_argument
@click.option("--pid", type=int, help="Show this process's memory at its end, or at --time.")
@click.option("--time", type=click.IntRange(0), metavar="NS", help="A time, as --json gives them.")
@click.option("--address", metavar="HEX", help="Show only the mappings that hold this address.")
@_show.json_option
def command(
    path: Path, pid: int | None, time: int | None, address: str | None, as_json: bool
) -> None:
    """List the mappings of a session, in the order they were made.

    With --pid, list what that process had mapped, inherited mappings included, by address.
    Times in a software trace include the overhead of tracing.

    \b
    Examples:
      ptcap maps out
      ptcap maps out --pid 4242 --address 7f3a5c0291ca
    """
    session = load(path)
    if pid is None:
        mappings = [m for m in session.mappings if time is None or m.time <= time]
    elif session.mapping_changes(pid):
        mappings = session.mappings_at(pid, time)
    else:
        raise SessionError(f"{path} has no mappings of process {pid}", remedy="leave out --pid")
    if address is not None:
        wanted = _parse_address(address)
        mappings = [mapping for mapping in mappings if mapping.addr <= wanted < mapping.end]
    if as_json:
        _show.echo_json([m._asdict() | {"image": _image(session, m)} for m in mappings])
    else:
        _show.echo_lines(_table(session, mappings))


def _parse_address(text: str) -> int:
    try:
        return int(text, 16)
    except ValueError:
        remedy = "write it in hex, like 0x401000"
        raise UsageError(f"{text!r} is not an address", remedy=remedy) from None


def _image(session: Session, mapping: Mapping) -> str | None:
    return str(mapping.image).removeprefix(f"{session.path}/") if mapping.image else None


def _table(session: Session, mappings: list[Mapping]) -> list[str]:
    rows = [("PID", "ADDRESSES", "PERM", "OFFSET", "IMAGE", "NAME")]
    for m in mappings:
        access = "".join(letter if m.prot >> bit & 1 else "-" for bit, letter in enumerate("rwx"))
        access += "s" if m.flags & MAP_SHARED else "p"
        span, image = f"{m.addr:x}-{m.end:x}", _image(session, m) or "-"
        rows.append((str(m.pid), span, access, f"{m.pgoff:x}", image, m.filename))
    pid, span_width, _, offset, image_width, _ = (max(map(len, c)) for c in zip(*rows, strict=True))
    layout = f"{{:>{pid}}}  {{:<{span_width}}}  {{}}  {{:>{offset}}}  {{:<{image_width}}}  {{}}"
    return [layout.format(*row) for row in rows]
