"""Making a session from a perf.data that was recorded by anything, anywhere."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from ptcap.errors import OutputError, UsageError
from ptcap.reader.build.assemble import assemble
from ptcap.reader.build.image_search import Search, build_id_cache, spellings
from ptcap.reader.build.images import Images
from ptcap.reader.build.split_recording import Progress, SplitRecording
from ptcap.reader.files import StrPath
from ptcap.reader.perfdata.file import Input, PerfData
from ptcap.reader.session.directory import Session, load, load_temporary
from ptcap.reader.session.staging import Staging, remove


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
    holders = Path(source).resolve().parents if isinstance(source, str | os.PathLike) else ()
    if force and output is not None and Path(output).resolve() in holders:
        raise OutputError(
            f"replacing {os.fspath(output)} would delete the input, which is inside it",
            remedy="choose another name with --output",
        )
    staging = Staging(None if output is None else Path(output), force)
    return extract_into(staging, source, sysroot, archive, progress)


def extract_into(
    staging: Staging,
    source: Input,
    sysroot: StrPath | None,
    archive: StrPath | None,
    progress: Progress | None,
) -> Session:
    """Fill `staging` and commit it, or discard it."""
    try:
        if sysroot is not None and not os.path.isdir(sysroot):
            raise UsageError(
                f"the sysroot {os.fspath(sysroot)} is not a directory",
                remedy="name a copy of the recording machine's root directory",
            )
        if archive is not None:
            from ptcap.reader.build.perf_archive import check_archive

            check_archive(Path(archive))  # now, since a stream cannot be read again
        with PerfData(source) as data:
            _fill(staging.path, data, sysroot, archive, progress)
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


def _fill(
    directory: Path,
    data: PerfData,
    sysroot: StrPath | None,
    archive: StrPath | None,
    progress: Progress | None,
) -> None:
    with contextlib.closing(SplitRecording(data, directory)) as recording:
        recording.read(progress)
        recording.finish()
    path, unpacked = data._path, directory / "archive"
    if archive is None and os.path.isfile(beside := f"{data.name}.tar.bz2"):
        archive = beside
    if archive is not None:
        from ptcap.reader.build.perf_archive import unpack_archive

        ids = {m.build_id for _, m, _ in recording.mapped} | set(recording.build_ids.values())
        unpack_archive(Path(archive), {s for i in ids if i for s in spellings(i)}, unpacked)
    host = os.uname()
    same_host = data.features.hostname == host.nodename
    search = Search(
        same_host=same_host,
        same_kernel=same_host and data.features.kernel_release == host.release,
        root=None if sysroot is None else Path(sysroot),
        vouched=sysroot is not None,
        caches=(unpacked, build_id_cache()),
    )
    images = Images(directory, search)
    if path and path.name == "data":
        images.add_kernel(path.parent / "kcore_dir/kcore", path.parent / "kcore_dir/kallsyms")
    assemble(directory, recording, images, path.stat().st_mtime_ns if path else time.time_ns())
    remove(unpacked)
