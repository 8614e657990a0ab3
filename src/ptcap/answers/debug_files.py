"""Where each image's names and lines come from, and keeping those files with the session."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ptcap.decode.image_files import ImageFile, image_of, saved_image
from ptcap.decode.model import Image
from ptcap.elf import Elf
from ptcap.elf.debug_files import Folders, has_symbols, split_file_name, supplement_link
from ptcap.elf.go_functions import go_functions
from ptcap.errors import UsageError
from ptcap.reader.session import layout

if TYPE_CHECKING:
    from ptcap.reader import Session


class DebugStatus(NamedTuple):
    """The files that have an image's `names` and `lines`, or None where there is none.

    `outside` are those of all its debug files that are not in the session. `missing` are the other
    parts that its DWARF names: a supplement's build-id, or .dwo files.
    """

    image: Image
    names: Path | None
    lines: Path | None
    outside: list[Path]
    missing: list[str]


def debug_status(
    session: Session, paths: Iterable[str | os.PathLike[str]] = ()
) -> list[DebugStatus]:
    """For each ELF image. `paths` are more files and folders to look in."""
    return [
        DebugStatus(
            file.image,
            _path_of(file, names_file(file)),
            _path_of(file, file.units.elf if file.units else None),
            sorted(set(_outside(file).values())),
            _missing(file),
        )
        for file in _files(session, paths)
    ]


def save_debug_files(session: Session, paths: Iterable[str | os.PathLike[str]] = ()) -> list[Path]:
    """Copy into the session every debug file that is found for it, and return their sources."""
    sources: dict[str, Path] = {}
    for file in _files(session, paths):
        prefix = layout.debug_prefix(file.path.name)
        sources |= {prefix + kind: path for kind, path in _outside(file).items()}
    session.add_debug_files(sources)
    return list(sources.values())


def names_file(file: ImageFile) -> Elf | None:
    """None if the image has no more names than those that it exports."""
    own = has_symbols(file.elf) or go_functions(file.elf)
    return file.search.symbol_file(file.elf) or (file.elf if own else None)


def _files(session: Session, paths: Iterable[str | os.PathLike[str]]) -> Iterator[ImageFile]:
    places = [Path(path) for path in paths]
    if absent := [path for path in places if not os.path.exists(path)]:
        raise UsageError(f"{absent[0]} does not exist", remedy="name a debug file, or its folder")
    folders = Folders(places)
    for path, mapping in {m.image: m for m in session.mappings if m.image}.items():
        image, is_elf = image_of(session, mapping)
        if is_elf:
            yield saved_image(session, image, path, folders)


def _path_of(file: ImageFile, elf: Elf | None) -> Path | None:
    return (elf.path or file.path) if elf else None


def _outside(file: ImageFile) -> dict[str, Path]:
    """By how their names end in a session."""
    found = {"symbols": _path_of(file, names_file(file))}
    if units := file.units:
        found["debug"] = units.elf.path
        if found["symbols"] == found["debug"]:
            del found["symbols"]
        found["supplement"] = units.supplement.path if units.supplement else None
        found["dwp"] = units.split_files.get(".dwp")
        for unit in units.all:
            if unit.is_skeleton:
                name = split_file_name(unit.directory, unit.split_name)
                found[name.lstrip(".")] = units.split_files.get(unit.split_name)
    inside = (file.path, *file.search.saved)
    return {kind: path for kind, path in found.items() if path and path not in inside}


def _missing(file: ImageFile) -> list[str]:
    if not (units := file.units):
        return []
    _, supplement = supplement_link(units.elf)
    split = [unit.split_name for unit in units.all if not units.tree(unit)]
    return [supplement] * bool(supplement and not units.supplement) + split
