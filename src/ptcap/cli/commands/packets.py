"""`ptcap packets`."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ptcap import decode
from ptcap.cli import _decoding, _show
from ptcap.cli._progress import progress
from ptcap.decode.cpu_quirks import errata_of
from ptcap.decode.packet_scan import counts_in, packets_in
from ptcap.errors import SessionError, UsageError
from ptcap.reader.session import layout
from ptcap.reader.session.directory import Session, Stream, load
from ptcap.text import printable

if TYPE_CHECKING:
    from ptcap.decode import Packet

_DECIMAL = {"count", "cycles", "ratio", "ipbytes", "vector", "type", "id"}


@click.command("packets")
@click.argument("path", metavar="SESSION|FILE", type=click.Path(path_type=Path, allow_dash=True))
@click.option("-c", "--count", is_flag=True, help="Count the packets by kind.")
@click.option("--cpu", type=int, help="Only this CPU's stream.")
@click.option("--tid", type=int, help="Only this thread's stream.")
@click.option("--pad", is_flag=True, help="List PAD packets too.")
@click.option("-n", "--limit", type=click.IntRange(0), metavar="N", help="Stop after N packets.")
@click.option("--cpu-model", metavar="FAMILY/MODEL", help="The CPU that wrote a bare stream.")
@_show.json_option
def command(
    path: Path,
    count: bool,
    cpu: int | None,
    tid: int | None,
    pad: bool,
    limit: int | None,
    cpu_model: str | None,
    as_json: bool,
) -> None:
    """List the PT packets of a session or a bare stream, each with its offset in its file.

    Addresses are shown whole. In a TNT packet, T is a taken branch and n one not taken.

    \b
    Examples:
      ptcap packets out | less
      ptcap packets out --count
      ptcap packets trace.pt
      ptcap packets out --cpu 3 --json | jq '.[] | select(.kind == "PTW").payload'
    """
    if bare := _bare(path, cpu_model):
        trace, errata = bare
        if cpu is not None or tid is not None:
            raise UsageError("a bare stream names no CPU or thread", remedy="leave the option out")
        if count:
            _print_counts(counts_in([trace], errata), as_json)
            return
        packets = packets_in(trace, printable(str(path)), errata)
    else:
        session = load(path)
        if cpu_model:
            raise UsageError("a session names its own CPU", remedy="leave out --cpu-model")
        streams = _chosen(session, cpu, tid)
        damage = session.checksums.damage([layout.MANIFEST, *(stream.file for stream in streams)])
        _show.echo_lines(_show.problem_lines(damage), err=True)
        if count:
            with progress("counting") as update:
                counts = decode.packet_counts(session, streams, progress=update)
            _print_counts(counts, as_json)
            return
        packets = decode.packets(session, streams)
        if session.times == "inflated":
            click.echo(f"ptcap: {_show.SOFTWARE_TIMES}", err=True)
    listed = itertools.islice((p for p in packets if pad or p.kind != "PAD"), limit)
    sys.stdout.writelines(_json_lines(listed) if as_json else _text_lines(listed))


def _bare(path: Path, cpu_model: str | None) -> tuple[memoryview, int] | None:
    """The stream, and the errata to allow for."""
    if os.path.isdir(path) and str(path) != "-":
        return None
    from ptcap.intake import inputs

    errata = errata_of(inputs.parse_cpu(cpu_model), is_filtered=False)
    with contextlib.ExitStack() as files:
        found = inputs.identify(inputs.named(str(path)), files, is_meant_as_bare=True)
    if not isinstance(found, inputs.Bare):
        if str(path) == "-":
            raise UsageError("the input is no bare stream", remedy="`ptcap extract` reads the rest")
        return None
    if found.is_cut:
        click.echo("ptcap: the compressed file was cut", err=True)
    return found.data, errata


def _chosen(session: Session, cpu: int | None, tid: int | None) -> list[Stream]:
    streams = [s for s in session.streams if cpu in (None, s.cpu) and tid in (None, s.tid)]
    if session.streams and not streams:
        raise SessionError(f"{session.path} has no such stream", remedy="`ptcap info` lists them")
    return streams


def _print_counts(counts: dict[str, decode.PacketCount], as_json: bool) -> None:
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
