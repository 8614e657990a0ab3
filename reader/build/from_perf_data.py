"""Making a session from a perf.data that was recorded by anything, anywhere."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from ptcap.errors import OutputError, UsageError
from ptcap.reader.build.assemble import assemble
from ptcap.reader.build.image_search import Search, build_id_cache, spellings
from ptcap.reader.build.images import Images
from ptcap.reader.build.origin import Origin
from ptcap.reader.build.split_recording import Progress, SplitRecording
from ptcap.reader.files import StrPath
from ptcap.reader.perfdata.byte_source import ByteSource
from ptcap.reader.perfdata.file import Input, PerfData
from ptcap.reader.problems import Problem
from ptcap.reader.session import layout
from ptcap.reader.session.directory import Session, load, load_temporary
from ptcap.reader.session.staging import Staging, remove
from ptcap.reader.session.unfinished import Note, read_note


def extract(
    source: Input,
    output: StrPath | None = None,
    *,
    force: bool = False,
    sysroot: StrPath | None = None,
    archive: StrPath | None = None,
    progress: Progress | None = None,
) -> Session:
    """Make a session from a perf.data: a path, a buffer or a binary file object.

    With no `output` the session is temporary. Mapped files are looked for under `sysroot`, at
    their own paths, in `archive` (by default the `perf archive` tarball beside the file) and in
    perf's build-id cache. `progress` is called with the bytes read and, if known, their total.
    """
    check_places(sysroot, archive)
    staging = staging_for(source, output, force)
    return filled(staging, lambda path: fill(path, source, sysroot, archive, progress))


def staging_for(source: Input, output: StrPath | None, force: bool) -> Staging:
    holders = Path(source).resolve().parents if isinstance(source, str | os.PathLike) else ()
    if force and output is not None and Path(output).resolve() in holders:
        raise OutputError(
            f"replacing {os.fspath(output)} would delete the input, which is inside it",
            remedy="choose another name with --output",
        )
    return Staging(None if output is None else Path(output), force)


def check_places(sysroot: StrPath | None, archive: StrPath | None) -> None:
    """At the start, since a stream cannot be read again."""
    if sysroot is not None and not os.path.isdir(sysroot):
        raise UsageError(
            f"the sysroot {os.fspath(sysroot)} is not a directory",
            remedy="name a copy of the recording machine's root directory",
        )
    if archive is not None:
        from ptcap.reader.build.perf_archive import check_archive

        check_archive(Path(archive))


def filled(staging: Staging, make_session_in: Callable[[Path], None]) -> Session:
    """Fill `staging` and commit it, or discard it."""
    try:
        make_session_in(staging.path)
    except BaseException as error:
        staging.discard()
        if isinstance(error, OSError):
            raise OutputError(
                f"cannot make the session: {error.strerror or error}",
                remedy="check the input, and that the output's disk has room",
            ) from None
        raise
    path = staging.commit()
    return load(path) if staging.output else load_temporary(path)


def fill(
    directory: Path,
    source: Input | ByteSource,
    sysroot: StrPath | None,
    archive: StrPath | None,
    progress: Progress | None,
) -> None:
    source, note = _unfinished(source)
    with PerfData(source) as data:
        _fill(directory, data, sysroot, archive, progress, note)


def _unfinished(source: Input | ByteSource) -> tuple[Input | ByteSource, Note | None]:
    """The perf.data and the note, where `source` is a recording of ours that was cut off."""
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        folder = path.parent if path.name == layout.PERF_DATA else path
        if note := read_note(folder):
            return folder / layout.PERF_DATA, note
    return source, None


def _fill(
    directory: Path,
    data: PerfData,
    sysroot: StrPath | None,
    archive: StrPath | None,
    progress: Progress | None,
    note: Note | None,
) -> None:
    origin = None
    if note:
        cut_off = Problem("unfinished", "ptcap was cut off while it was recording")
        origin = Origin(
            note.backend,
            argv=note.argv,
            pid=note.pid,
            problems=[cut_off],
            ring_offsets=note.ring_offsets,
        )
    with contextlib.closing(SplitRecording(data, directory, origin)) as recording:
        recording.read(progress)
        if note and data._path:
            recording.adopt_lean_streams(data._path.parent)
        recording.finish()
    path, unpacked = data._path, directory / "archive"
    if archive is None and os.path.isfile(beside := f"{data.name}.tar.bz2"):
        archive = beside
    if archive is not None:
        from ptcap.reader.build.perf_archive import unpack_archive

        ids = {m.build_id for _, m, _ in recording.mapped} | set(recording.build_ids.values())
        unpack_archive(Path(archive), {s for i in ids if i for s in spellings(i)}, unpacked)
    host = os.uname()
    recorded_on = note or data.features
    same_host = recorded_on.hostname == host.nodename
    search = Search(
        same_host=same_host,
        same_kernel=same_host and recorded_on.kernel_release == host.release,
        root=None if sysroot is None else Path(sysroot),
        vouched=sysroot is not None,
        caches=(unpacked, build_id_cache()),
    )
    images = Images(directory, search)
    if path and path.name == "data":
        images.add_kernel(path.parent / "kcore_dir/kcore", path.parent / "kcore_dir/kallsyms")
    ended = path.stat().st_mtime_ns if path else time.time_ns()
    assemble(directory, recording, images, ended, origin)
    remove(unpacked)
