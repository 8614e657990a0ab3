"""`ptcap packets`."""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ptcap import decode
from ptcap.cli import _decoding, _show
from ptcap.cli._progress import progress
from ptcap.errors import SessionError
from ptcap.reader.session import layout
from ptcap.reader.session.directory import Session, Stream, load

if TYPE_CHECKING:
    from ptcap.decode import Packet

_DECIMAL = {"count", "cycles", "ratio", "ipbytes", "vector", "type", "id"}


@click.command("packets")
@_show.session_argument
@click.option("-c", "--count", is_flag=True, help="Count the packets by kind.")
@click.option("--cpu", type=int, help="Only this CPU's stream.")
@click.option("--tid", type=int, help="Only this thread's stream.")
@click.option("--pad", is_flag=True, help="List PAD packets too.")
@click.option("-n", "--limit", type=click.IntRange(0), metavar="N", help="Stop after N packets.")
@_show.json_option
def command(
    path: Path,
    count: bool,
    cpu: int | None,
    tid: int | None,
    pad: bool,
    limit: int | None,
    as_json: bool,
) -> None:
    """List the PT packets of a session, each with its offset in the stream's file.

    Addresses are shown whole. In a TNT packet, T is a taken branch and n one not taken.

    \b
    Examples:
      ptcap packets out | less
      ptcap packets out --count
      ptcap packets out --cpu 3 --json | jq '.[] | select(.kind == "PTW").payload'
    """
    session = load(path)
    streams = _chosen(session, cpu, tid)
    damage = session.checksums.damage([layout.MANIFEST, *(stream.file for stream in streams)])
    _show.echo_lines(_show.problem_lines(damage), err=True)
    if count:
        _print_counts(session, streams, as_json)
        return
    packets = (p for p in decode.packets(session, streams) if pad or p.kind != "PAD")
    listed = itertools.islice(packets, limit)
    if session.times == "inflated":
        click.echo(f"ptcap: {_show.SOFTWARE_TIMES}", err=True)
    sys.stdout.writelines(_json_lines(listed) if as_json else _text_lines(listed))


def _chosen(session: Session, cpu: int | None, tid: int | None) -> list[Stream]:
    streams = [s for s in session.streams if cpu in (None, s.cpu) and tid in (None, s.tid)]
    if session.streams and not streams:
        raise SessionError(f"{session.path} has no such stream", remedy="`ptcap info` lists them")
    return streams


def _print_counts(session: Session, streams: list[Stream], as_json: bool) -> None:
    with progress("counting") as update:
        counts = decode.packet_counts(session, streams, progress=update)
    if as_json:
        _show.echo_json({kind: count._asdict() for kind, count in counts.items()})
        return
    total = decode.PacketCount(*(sum(count[n] for count in counts.values()) for n in (0, 1)))
    rows = [
        (kind, f"{packets:,}", f"{size:,}", f"{size / (total.bytes or 1):.1%}")
        for kind, (packets, size) in [*counts.items(), ("total", total)]
    ]
    _show.echo_lines(_decoding.table([("KIND", "PACKETS", "BYTES", "SHARE"), *rows], "<>>>"))


def _text_lines(packets: Iterable[Packet]) -> Iterator[str]:
    for stream, group in itertools.groupby(packets, lambda packet: packet.stream):
        yield f"{stream}\n"
        for packet in group:
            yield f"{packet.offset:08x}  {packet.kind:<10} {_payload(packet)}".rstrip() + "\n"


def _payload(packet: Packet) -> str:
    if packet.kind == "TNT":
        return f"{packet.payload:0{packet.detail}b}".replace("1", "T").replace("0", "n")
    if packet.kind in ("bad", "skipped"):
        return f"bytes={packet.size}"
    return " ".join(
        f"{name}={value}" if name in _DECIMAL or value < 10 else f"{name}={value:#x}"
        for name, value in packet.fields.items()
    )


def _json_lines(packets: Iterable[Packet]) -> Iterator[str]:
    """A list with one packet a line, written as it goes."""
    yield "["
    for index, packet in enumerate(packets):
        place = {"stream": packet.stream, "offset": packet.offset, "size": packet.size}
        yield ("\n", ",\n")[index > 0] + json.dumps({**place, "kind": packet.kind, **packet.fields})
    yield "\n]\n"
