"""Reads an export for lldb or ptxed by the ptcap.json that `export/raw/way_back.py` puts in it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from ptcap.reader.build.from_parts import Parts, Piece, Trace
from ptcap.reader.build.streams import Owner
from ptcap.reader.files import checksum_of, open_regular, view_of
from ptcap.reader.model import Clock, Cpu, Mapping, PtConfig
from ptcap.reader.problems import Problem
from ptcap.reader.session import layout
from ptcap.reader.session.layout import ExportedPiece
from ptcap.reader.session.tasks import ContextSwitch, TaskEvent

SOURCE = "export"


class _Switches(NamedTuple):
    cpu: int
    switches: list[object]


def read(named: Path) -> Parts | None:
    """None if `named` is a description for lldb that is not as ptcap wrote it."""
    source = named.with_name(layout.EXPORTED)
    if not os.path.isfile(source):
        return None
    notes = layout.read_json(source)
    if not isinstance(notes, dict) or notes.get("format") != layout.FORMAT:
        raise layout.damaged(source, "it is not of a format that this ptcap knows")
    if named != source and notes.get("description") != checksum_of(named).crc32:
        return None

    def file(name: str) -> Path:
        path = layout.inside(source.parent, layout.check_name(name, source))
        layout.require_file(path)
        return path.absolute()

    def rows(cls: type[layout.Row], key: str) -> list[layout.Row]:
        return layout.rows(cls, notes.get(key), source)

    def optional(cls: type[layout.Row], key: str) -> layout.Row | None:
        return layout.rows(cls, [notes[key]], source)[0] if notes.get(key) else None

    parts = Parts(SOURCE, cpu=optional(Cpu, "cpu"), clock=optional(Clock, "clock"))
    parts.config = layout.rows(PtConfig, [notes.get("config")], source)[0]
    if parts.clock and not (parts.clock.mult and parts.clock.shift < 64):
        raise layout.damaged(source, f"{parts.clock} cannot convert")
    parts.tasks = rows(TaskEvent, "tasks")
    mappings = rows(Mapping, "mappings")
    images = {name: file(str(name)) for name in {m.image for m in mappings} if name}
    parts.mappings = [m._replace(image=images[m.image] if m.image else None) for m in mappings]
    for cpu, switches in rows(_Switches, "switches"):
        parts.switches[cpu] = layout.rows(ContextSwitch, switches, source)
    traces: dict[int, Trace] = {}
    for piece in rows(ExportedPiece, "pieces"):
        with open_regular(file(piece.file)) as opened:
            data = view_of(opened.fileno())[piece.offset :][: piece.size]
        if len(data) < piece.size or (piece.cpu is None) == (piece.tid is None):
            raise layout.damaged(source.parent / piece.file, f"it is not as {source.name} says")
        trace = traces.setdefault(piece.stream, Trace(Owner(piece.cpu, piece.tid), piece.pid, []))
        trace.pieces.append(Piece(data, piece.kind, piece.reference))
    parts.traces = list(traces.values())
    if notes.get("complete") is not True:
        parts.problems.append(Problem("unfinished", "the session that was exported was incomplete"))
    lacking = {m.filename for m in parts.mappings if m.executable and not m.image and m.pid > 0}
    names = sorted(name for name in lacking if not name.startswith("[") or name == "[vdso]")
    parts.problems += [Problem("missing-image", f"{name} is not in the export") for name in names]
    return parts
