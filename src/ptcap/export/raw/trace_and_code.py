"""What the formats that pass on the raw trace share: its pieces, its processes and their code."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ptcap.errors import SessionError
from ptcap.export._exporter import Request
from ptcap.reader.files import blocks_of, copy_regular, data_in, open_regular
from ptcap.reader.model import KERNEL_PID, Mapping, is_generated
from ptcap.reader.session import layout
from ptcap.reader.session.address_spaces import part_of, visible
from ptcap.reader.session.directory import Session, Stream
from ptcap.reader.session.staging import plain_name
from ptcap.text import plural

LARGE = 1 << 20


def traced_pids(session: Session) -> set[int]:
    """The processes that the trace is of. A privileged recording names others too."""
    pids = {stream.pid for stream in session.streams}
    if session.target is None or session.target.pid is None:
        pids |= {thread.pid for thread in session.threads}
    else:
        switches = (switch for on_cpu in session.switches.values() for switch in on_cpu)
        pids |= {session.target.pid, *(s.pid for s in switches if s.kind == "start")}
        for event in session.task_events:
            if event.kind == "fork" and event.ppid in pids:
                pids.add(event.pid)
    return {pid for pid in pids if pid is not None and pid > 0}


def is_timed(session: Session) -> bool:
    """Whether the trace and the side-band records can be put in one order."""
    has_times = any(m.time for m in session.mappings) or any(e.time for e in session.task_events)
    return bool(session.config.tsc and session.clock and (has_times or session.switches))


def stem(stream: Stream) -> str:
    """`cpu3` or `tid4242`."""
    return plain_name(stream.file.removesuffix(".pt"))


def pieces(stream: Stream) -> list[list[range]]:
    """The runs that decode without a break, each as parts of the file. No byte is there twice."""
    found: list[list[range]] = []
    for segment in stream.segments:
        if part := range(segment.new_offset, segment.end):
            if not (found and segment.continues):
                found.append([])
            found[-1].append(part)
    return found


def read_part(path: Path, part: range) -> Iterator[bytes]:
    """Part of one of a session's files, in blocks."""
    if layout.require_file(path) < part.stop:
        raise layout.damaged(path, f"it ends before byte {part.stop:,}")
    with open_regular(path) as file:
        yield from blocks_of(file.fileno(), part.start, part.stop)


def copy_file(source: Path, copy: Path) -> None:
    layout.require_file(source)
    copy_regular(source, copy)


def write_piece(stream: Stream, piece: list[range], file: BinaryIO) -> None:
    for part in piece:
        file.writelines(read_part(stream.path, part))


def write_pieces(request: Request) -> dict[Stream, list[str]]:
    """Write `cpu3.pt`, or where there are breaks `cpu3.1.pt` and so on. Return the names."""
    names: dict[Stream, list[str]] = {}
    for stream in request.session.streams:
        runs = pieces(stream)
        for number, piece in enumerate(runs, 1):
            name = f"{stem(stream)}.{number}.pt" if len(runs) > 1 else f"{stem(stream)}.pt"
            names.setdefault(stream, []).append(name)
            with (request.path / name).open("xb") as file:
                write_piece(stream, piece, file)
    if not names:
        raise SessionError(f"{request.session.path} holds no trace", remedy=layout.RESTORE)
    return names


def code_of(mapping: Mapping) -> Iterator[bytes]:
    """A mapping's bytes, as far as its image reaches."""
    if mapping.image:
        end = min(mapping.image_offset + mapping.len, layout.require_file(mapping.image))
        yield from read_part(mapping.image, range(mapping.image_offset, end))


def flattened(request: Request, pid: int) -> list[Mapping]:
    """All the code that a process ever had, by address, for a consumer that knows no time."""
    changes = request.session.mapping_changes(pid)
    layers = [change.mapping for change in changes if change.mapping and change.mapping.executable]
    newest = visible(layers)
    if _origins(newest) != _origins(visible(layers[::-1])):
        request.notes.append(
            f"process {pid} had different code at one address at different times; only the last "
            "is exported, and what ran before may decode wrongly"
        )
    return [part for mapping in newest for part in _saved_parts(mapping)]


def _saved_parts(mapping: Mapping) -> Iterator[Mapping]:
    """A compiler reserves far more than it fills, and the rest is holes in the image."""
    if not mapping.image:
        return
    if mapping.len <= LARGE or not is_generated(mapping.filename):
        yield mapping
        return
    shift = mapping.addr - mapping.image_offset
    with open_regular(mapping.image) as file:
        for part in data_in(file.fileno()):
            start, end = max(mapping.addr, part.start + shift), min(mapping.end, part.stop + shift)
            if start < end:
                yield part_of(mapping, start, end)


def _origins(mappings: list[Mapping]) -> set[tuple[Path | None, int]]:
    return {(m.image, m.addr - m.image_offset if m.image else 0) for m in mappings}


def note_missing_code(request: Request) -> None:
    session = request.session
    missing = {
        mapping.filename
        for mapping in session.mappings
        if mapping.executable and not mapping.image and mapping.pid != KERNEL_PID
    }
    if missing := {name for name in missing if name == "[vdso]" or not name.startswith("[")}:
        request.notes.append(
            f"the session lacks the code of {plural(len(missing), 'image')}, so decoding stops "
            "there; see `ptcap info`"
        )
