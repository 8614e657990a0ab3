"""Making the rest of a session from a recording that has been read."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ptcap import __version__
from ptcap.reader.build.image_search import DELETED
from ptcap.reader.build.images import Images
from ptcap.reader.build.split_recording import Mapped, SplitRecording
from ptcap.reader.files import Checksum, NewFile, checksum_of
from ptcap.reader.model import KERNEL_PID, SOFTWARE_CPU, Mapping, Target, is_generated
from ptcap.reader.perfdata.records import INODE
from ptcap.reader.problems import Problem
from ptcap.reader.session import layout

if TYPE_CHECKING:
    from ptcap.reader.build.origin import FoundMapping, Origin

CLOCK_TICK = 10_000_000  # ns by which a file's times can lag
ROWS_PER_WRITE = 1000


def assemble(
    directory: Path,
    recording: SplitRecording,
    images: Images,
    ended: int | None,
    origin: Origin | None = None,
    others: Iterable[Path] = (),
    source: str | None = None,
) -> None:
    """Save the images and write the JSON files.

    `ended` is a time since 1970 that is not before the last record, if one is known. `others` are
    further files in the session, for `verify` to check. `source` is the kind of input, where
    that was no perf.data.
    """
    if origin:
        _add_extra_mappings(recording, origin.extra_mappings)
    mappings = _attach_images(recording, images, ended, origin is not None)
    files = {stream.name: stream.file.checksum for stream in recording.streams} | images.checksums
    files[layout.MAPS] = _write_rows(directory / layout.MAPS, mappings)
    files[layout.TASKS] = _write_rows(directory / layout.TASKS, recording.task_events)
    if origin and origin.process_notes:
        files[layout.PROCESSES] = _write_rows(directory / layout.PROCESSES, origin.process_notes)
    files[layout.SIDEBAND] = recording.sideband.file.checksum
    crashes = origin.crashes if origin else ()
    cores = [directory / crash.core for crash in crashes if crash.core]
    for path in [*others, *_side_files(directory, origin), *cores]:
        files[str(path.relative_to(directory))] = checksum_of(path)

    problems = [*(origin.problems if origin else ()), *recording.problems, *images.problems()]
    if recording.cpu != SOFTWARE_CPU:  # which gives the time at each change
        from ptcap.reader.build.untimed import untimed_code

        problems += untimed_code(recording.config, recording.clock, mappings, recording.task_events)
    has_kernel = any(m.image for m in mappings if m.pid == KERNEL_PID)
    reported = any(problem.kind == "missing-kernel" for problem in problems)
    if recording.config.kernel and not (has_kernel or reported or source):
        message = "the kernel was traced, but its code was not saved"
        problems.append(Problem("missing-kernel", message, remedy="use `perf record --kcore`"))

    manifest: dict[str, Any] = {
        "format": layout.FORMAT,
        "ptcap": __version__,
        "backend": origin and origin.backend,
        "backend_reason": origin and origin.backend_reason,
        "engine": origin and origin.engine,
        "target": origin and {field: getattr(origin, field) for field in Target._fields},
        "crash": crashes[0]._asdict() if crashes else None,
        "other_crashes": [crash._asdict() for crash in crashes[1:]],
        "complete": not any(problem.is_loss for problem in problems),
        "problems": [problem.to_json() for problem in problems],
        "cpu": recording.cpu._asdict() if recording.cpu else None,
        "config": recording.config._asdict(),
        "clock": recording.clock._asdict() if recording.clock else None,
        "mapping_count": len(mappings),
        "image_count": len({mapping.image for mapping in mappings} - {None}),
        "streams": [
            {
                "file": stream.name,
                **stream.owner._asdict(),
                "pid": recording.pids.get(stream.owner.tid) if stream.owner.tid else None,
                "size": stream.file.size,
                "segments": [segment._asdict() for segment in stream.segments],
            }
            for stream in recording.streams
        ],
        "files": [{"file": name, **checksum._asdict()} for name, checksum in files.items()],
    }
    manifest |= {"source": source} if source else {}
    layout.write_manifest(directory / layout.MANIFEST, manifest)


def _side_files(directory: Path, origin: Origin | None) -> list[Path]:
    """The files that the backend wrote. Trace that a full disk cut no longer fits them."""
    patterns = [f"{layout.TRACE}/*{suffix}" for suffix in layout.BESIDE]
    found = (path for pattern in (*patterns, layout.WATCHED) for path in directory.glob(pattern))
    paths = sorted(found) if origin else []
    while paths and origin and any(problem.kind == "disk-full" for problem in origin.problems):
        paths.pop().unlink()
    return paths


def _write_rows(path: Path, rows: Sequence[Any]) -> Checksum:
    encode = json.JSONEncoder(default=str).encode
    with NewFile(path) as file:
        for start in range(0, len(rows), ROWS_PER_WRITE):
            lines = ",\n".join(encode(r._asdict()) for r in rows[start : start + ROWS_PER_WRITE])
            file.write(f"{',' if start else '['}\n{lines}".encode())
        file.write(b"\n]\n" if rows else b"[]\n")
    return file.checksum


def _add_extra_mappings(recording: SplitRecording, extra: Sequence[FoundMapping]) -> None:
    """Add those that perf overlooked, and tell which files the others are.

    For what was mapped before it started, perf gives the build-id of whatever is at that path
    in its own file system. That is another file if the target is in a container.
    """
    if not extra:
        return
    inodes = {
        _key(m): INODE.pack(os.major(dev), os.minor(dev), inode, 0) for m, dev, inode in extra
    }
    for index, (time, mapping, _) in enumerate(recording.mapped):
        is_file = mapping.filename.startswith("/") and not is_generated(mapping.filename)
        # With one stream for each thread, perf may give the kernel's own records no time either.
        is_early = not time if recording.last_time else _key(mapping) in inodes
        if is_early and is_file and mapping.pid != KERNEL_PID:
            inode = inodes.get(_key(mapping), bytes(INODE.size))
            recording.mapped[index] = Mapped(0, mapping._replace(build_id=None), inode)
    known = {_key(mapping) for _, mapping, _ in recording.mapped}
    lacking = {_key(found.mapping): found.mapping for found in extra}
    added = [Mapped(0, m, inodes[key]) for key, m in lacking.items() if key not in known]
    recording.mapped[:0] = added
    events = recording.task_events
    events[:] = [event._replace(mappings=event.mappings + len(added)) for event in events]


def _key(mapping: Mapping) -> tuple[int, int, str]:
    return mapping.pid, mapping.addr, mapping.filename.replace("\\012", "\n").removesuffix(DELETED)


def _attach_images(
    recording: SplitRecording, images: Images, ended: int | None, ours: bool
) -> list[Mapping]:
    first_time = next((entry.time for entry in recording.mapped if entry.time), recording.last_time)
    mappings = []
    recording.mapped.reverse()
    while recording.mapped:
        time, mapping, inode = recording.mapped.pop()
        # perf reads these build-ids as it ends, so an inode says more about what was mapped.
        if not mapping.build_id and not (ours and inode):
            name = "[kernel.kallsyms]" if mapping.filename.startswith("[kernel.") else None
            if build_id := recording.build_ids.get(name or mapping.filename):
                mapping = mapping._replace(build_id=build_id)
        age = recording.last_time - (time or first_time)
        mapped_by = None if ended is None else ended - age + CLOCK_TICK
        mappings.append(images.attach(mapping, inode, mapped_by))
    return mappings
