"""The ptcap.json of an export: what its format cannot say, so that `extract` loses nothing.

lldb knows one program for each process, and neither it nor ptxed can tell a software trace.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from ptcap.export._exporter import Request
from ptcap.export.raw import sideband, trace_and_code
from ptcap.reader.files import checksum_of
from ptcap.reader.model import KERNEL_PID, SOFTWARE_CPU, Mapping
from ptcap.reader.session import layout
from ptcap.reader.session.directory import Session, Stream
from ptcap.reader.session.layout import ExportedPiece

FOLDER = "ptcap"  # for the images of which the export has no plain copy

Places = dict[Stream, list[tuple[str, int]]]  # the file and the offset of each of its pieces


def write(
    request: Request, places: Places, copies: dict[Path, str], description: str | None = None
) -> None:
    """`copies` are the export's names for images. A changed `description` outranks this file."""
    session = request.session
    pids = trace_and_code.traced_pids(session)
    mappings, tasks = [], []
    for entry in sideband.history(session, pids):
        if isinstance(entry, Mapping):
            mappings.append(entry._asdict() | {"image": _copy(request, entry, copies)})
        else:
            tasks.append(entry._asdict() | {"mappings": len(mappings)})
    cpu = session.cpu if session.is_hardware else SOFTWARE_CPU
    notes = {
        "format": layout.FORMAT,
        "description": description and checksum_of(request.path / description).crc32,
        "complete": session.complete and not session.checksums.damage(),
        "cpu": cpu and cpu._asdict(),
        "clock": session.clock and session.clock._asdict(),
        "config": session.config._asdict(),
        "pieces": [piece._asdict() for piece in _pieces(session, places)],
        "mappings": mappings,
        "tasks": tasks,
        "switches": [
            {"cpu": n, "switches": [s._asdict() for s in sideband.switches(session, n, pids)]}
            for n in session.switches
        ],
    }
    (request.path / layout.EXPORTED).write_text(json.dumps(notes) + "\n")


def _copy(request: Request, mapping: Mapping, copies: dict[Path, str]) -> str | None:
    image = mapping.image
    if image and image not in copies and mapping.pid != KERNEL_PID:
        copies[image] = f"{FOLDER}/{len(copies)}"
        (request.path / FOLDER).mkdir(exist_ok=True)
        trace_and_code.copy_file(image, request.path / copies[image])
    return copies.get(image) if image else None


def _pieces(session: Session, places: Places) -> Iterator[ExportedPiece]:
    for index, stream in enumerate(session.streams):
        starting = {segment.new_offset: segment for segment in stream.segments}
        for piece, place in zip(
            trace_and_code.pieces(stream), places.get(stream, ()), strict=False
        ):
            first, size = starting[piece[0].start], sum(map(len, piece))
            owner = index, stream.cpu, stream.tid, stream.pid
            yield ExportedPiece(*owner, *place, size, first.kind, first.reference)
