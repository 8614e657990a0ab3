"""Any trace in: a perf.data, a bare PT stream, an lldb bundle, or an export of ptcap's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ptcap.errors import UsageError
from ptcap.intake import inputs
from ptcap.reader.build import from_perf_data
from ptcap.reader.files import StrPath

if TYPE_CHECKING:
    from ptcap.reader.build.split_recording import Progress
    from ptcap.reader.perfdata.file import Input
    from ptcap.reader.session.directory import Session
    from ptcap.reader.session.staging import Staging

ImageSpec = StrPath | tuple[StrPath, int]


class Options(NamedTuple):
    sysroot: StrPath | None
    archive: StrPath | None
    image: list[ImageSpec]
    cpu_model: str | None


def extract(
    source: Input,
    output: StrPath | None = None,
    *,
    force: bool = False,
    sysroot: StrPath | None = None,
    archive: StrPath | None = None,
    image: ImageSpec | Iterable[ImageSpec] = (),
    cpu_model: str | None = None,
    progress: Progress | None = None,
) -> Session:
    """Make a session from a perf.data, a bare PT stream, an lldb bundle or an export for ptxed.

    `source` is a path, a buffer or a binary file object. With no `output` the session is temporary.
    `sysroot` and `archive` are as for `ptcap.reader.extract`. A bare stream's code is `image`: one
    or more of `"FILE:ADDRESS"` or `(file, address)`, and `cpu_model` is like `"6/85"`. `progress`
    is called with the bytes read and, if known, their total.
    """
    match image:
        case (file, int(address)) if isinstance(file, str | Path):
            images: list[ImageSpec] = [(file, address)]
        case Iterable() if not isinstance(image, str):
            images = list(image)  # type: ignore[arg-type]
        case _:
            images = [image]
    staging = from_perf_data.staging_for(source, output, force)
    return extract_into(staging, source, Options(sysroot, archive, images, cpu_model), progress)


def extract_into(
    staging: Staging, source: Input, options: Options, progress: Progress | None
) -> Session:
    """Fill `staging` and commit it, or discard it."""
    return from_perf_data.filled(staging, functools.partial(_fill, source, options, progress))


def _fill(source: Input, options: Options, progress: Progress | None, directory: Path) -> None:
    from_perf_data.check_places(options.sysroot, options.archive)
    with contextlib.ExitStack() as files:
        is_meant_as_bare = bool(options.image or options.cpu_model)
        found = inputs.identify(source, files, is_meant_as_bare)
        if isinstance(found, inputs.Recording):
            if is_meant_as_bare:
                raise UsageError(
                    "a perf.data names its files and CPU, so it takes no --image or --cpu-model",
                    remedy="give its files with --sysroot or --archive",
                )
            from_perf_data.fill(directory, found.source, options.sysroot, options.archive, progress)
            return
        if options.archive:
            raise UsageError("--archive is only for a perf.data", remedy="give files with --image")
        from ptcap.intake import other_traces

        other_traces.fill(directory, found, options, progress)
