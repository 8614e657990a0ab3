"""Making a session around a perf.data that ptcap has just recorded."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ptcap.errors import NoTraceError, OutputError
from ptcap.reader.build.assemble import assemble
from ptcap.reader.build.image_search import Search
from ptcap.reader.build.images import Images
from ptcap.reader.build.origin import Origin, SavedCode
from ptcap.reader.build.split_recording import SplitRecording
from ptcap.reader.files import DISK_FULL
from ptcap.reader.perfdata.file import PerfData
from ptcap.reader.problems import FREE_SPACE, Problem
from ptcap.reader.session import layout
from ptcap.reader.session.staging import remove

if TYPE_CHECKING:
    from ptcap.reader.build.disk_full import Room

__all__ = ["Origin", "SavedCode", "build_session"]


def build_session(directory: Path, origin: Origin) -> None:
    """Write the rest of a session beside `directory/perf.data`.

    If the disk has no room for both, the session takes the place of perf.data.
    """
    theirs = set(directory.rglob("*"))
    try:
        try:
            _build(directory, origin)
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
            for path in set(directory.rglob("*")) - theirs:
                remove(path)
            _build_in_place(directory, origin)
    except NoTraceError as error:
        raise origin.no_trace or error from None
    except OSError as error:
        raise OutputError(
            f"cannot write the session: {error.strerror}",
            remedy=FREE_SPACE,
        ) from None


def _build(directory: Path, origin: Origin) -> None:
    path = directory / layout.PERF_DATA
    with (
        PerfData(path) as data,
        contextlib.closing(_recording(data, directory, origin)) as recording,
    ):
        recording.read()
        recording.finish()
    files = [p for p in sorted(path.rglob("*")) if p.is_file()] if path.is_dir() else [path]
    images = _images(directory, origin)
    assemble(directory, recording, images, time.time_ns(), origin, () if origin.lean else files)
    if origin.lean:
        remove(path)


def _build_in_place(directory: Path, origin: Origin) -> None:
    from ptcap.reader.build.disk_full import Consumed, Room

    path = directory / layout.PERF_DATA
    full = Problem("disk-full", "the disk filled, so perf.data was not kept", remedy=FREE_SPACE)
    with contextlib.closing(Consumed(path / "data" if path.is_dir() else path)) as source:
        data = PerfData(source)
        source.make_room(directory)
        recording = _recording(data, directory, origin)
        try:
            recording.read()
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
            data.cut = "the disk filled while it was being read"
    with contextlib.closing(recording):
        recording.finish()
    images = _images(directory, origin, Room(directory, recording))
    origin = origin if origin.lean else origin._replace(problems=[*origin.problems, full])
    assemble(directory, recording, images, time.time_ns(), origin)


def _recording(data: PerfData, directory: Path, origin: Origin) -> SplitRecording:
    data.name = "the recording"
    return SplitRecording(data, directory, origin)


def _images(directory: Path, origin: Origin, room: Room | None = None) -> Images:
    search = Search(ours=True, root=origin.root, open_files=origin.open_files, roots=origin.roots)
    images = Images(directory, search, origin.saved_code, origin.image_store, room)
    kernel = directory / layout.PERF_DATA / "kcore_dir"
    images.add_kernel(origin.kcore or kernel / "kcore", origin.kallsyms or kernel / "kallsyms")
    return images
