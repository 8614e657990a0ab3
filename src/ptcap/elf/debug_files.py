"""Finds the files that hold an image's debugging information, where it was split off."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

from ptcap.elf.file import Elf
from ptcap.errors import FormatError

MAX_EMBEDDED_SYMBOLS = 256 << 20
MAX_FILES_SEARCHED = 20_000  # in each folder of PTCAP_DEBUG_PATH, for a match under any name
SYSTEM_FOLDER = "/usr/lib/debug"


def has_symbols(elf: Elf) -> bool:
    section = elf.section(".symtab")
    return bool(section and section.size)


def has_lines(elf: Elf) -> bool:
    return elf.debug_section("line") is not None


def lacks_symbols(elf: Elf) -> bool:
    """Whether a debug file may name more. Stripping can leave the global symbols alone."""
    return not has_symbols(elf) or elf.section(".gnu_debuglink") is not None


class Folders:
    """The folders that the user named, where a file may have any name."""

    def __init__(self, paths: Iterable[Path] = (), limit: int = MAX_FILES_SEARCHED) -> None:
        """Those of PTCAP_DEBUG_PATH come after `paths`. Either may also name a file."""
        chosen = os.environ.get("PTCAP_DEBUG_PATH", "").split(":")
        self.paths = [*paths, *(Path(path) for path in chosen if path)]
        self._limit = limit

    @cached_property
    def files(self) -> list[tuple[str | None, Path]]:
        """Each ELF file, with its build-id."""
        paths = (path for top in self.paths for path in islice(_files_under(top), self._limit))
        return [(elf.build_id, elf.path) for elf in _opened(paths) if elf.path]


class DebugSearch:
    """The search for the files of an image that ran as `filename`.

    `saved` are files that come before all others. `in_root` gives the place of a path in the
    file system that the image ran in, where that is not ours.
    """

    def __init__(
        self,
        filename: str | None = None,
        saved: Sequence[Path] = (),
        folders: Folders | None = None,
        in_root: Callable[[str], Path | None] | None = None,
    ) -> None:
        self._filename = filename if filename and filename.startswith("/") else None
        self.saved = saved
        self._folders = folders or Folders()
        self._in_root = in_root

    def debug_file(self, elf: Elf, wanted: Callable[[Elf], bool]) -> Elf | None:
        """A file that has what is `wanted`, matched by build-id or else by CRC."""
        link = _contents(elf, ".gnu_debuglink")
        if not (elf.build_id or link):
            return None
        crc = int.from_bytes(link[-4:], "little")
        for debug in _opened(self._candidates(elf.build_id, _first_string(link))):
            is_alike = debug.build_id == elf.build_id and wanted(debug)
            if is_alike and (elf.build_id or debug.path in self.saved or _crc32(debug) == crc):
                return debug
        return None

    def symbol_file(self, elf: Elf) -> Elf | None:
        """The file with the names that were stripped from `elf`."""
        if not lacks_symbols(elf):
            return None
        return self.debug_file(elf, has_symbols) or _embedded(elf)

    def line_file(self, elf: Elf) -> Elf | None:
        """The file with the line table of `elf`, which may be `elf` itself."""
        if has_lines(elf):
            return elf
        found = self.debug_file(elf, has_lines) or _embedded(elf)
        return found if found and has_lines(found) else None

    def supplement(self, debug: Elf) -> Elf | None:
        """The file into which dwz moved what `debug` shares with others."""
        name, identity = supplement_link(debug)
        if not identity:
            return None
        homes = [os.path.dirname(os.path.realpath(debug.path))] if debug.path else []
        homes += [os.path.dirname(self._filename)] if self._filename else []
        named = self._on_either_system(os.path.join(home, name) for home in homes or ["/"])
        others = (path for build_id, path in self._folders.files if not build_id)
        for paths in (self.saved, named, self._candidates(identity, ""), others):
            for other in _opened(paths):
                if identity == (other.build_id or _own_checksum(other)):
                    return other
        return None

    def package(self, debug: Elf) -> Path | None:
        """The .dwp file. libdw matches each unit in it by its id."""
        beside = [f"{path}.dwp" for path in (self._filename, debug.path) if path]
        return self._named(beside)

    def split_file(self, directory: str, name: str) -> Path | None:
        """A .dwo file, where the compiler left it or else beside the image."""
        places = [os.path.join(directory, name)]
        if self._filename:
            home = os.path.dirname(self._filename)
            places += [os.path.join(home, name), os.path.join(home, os.path.basename(name))]
        return self._named(places, saved_as=split_file_name(directory, name))

    def _named(self, places: list[str], saved_as: str = ".dwp") -> Path | None:
        names = {os.path.basename(place) for place in places}
        saved = (path for path in self.saved if path.name.endswith(saved_as))
        for paths in (saved, self._on_either_system(places)):
            if found := next(_opened(paths), None):
                return found.path
        return next((path for _, path in self._folders.files if path.name in names), None)

    def _candidates(self, build_id: str | None, link: str) -> Iterator[Path]:
        yield from self.saved
        chosen = self._folders.paths
        if build_id:
            by_id = f".build-id/{build_id[:2]}/{build_id[2:]}.debug"
            yield from (folder / by_id for folder in chosen)
            yield from self._on_either_system([f"{SYSTEM_FOLDER}/{by_id}"])
        if link and "/" not in link:
            yield from (folder / link for folder in chosen)
            if self._filename:
                home = os.path.dirname(self._filename)
                yield from (Path(f"{folder}{home}", link) for folder in chosen)
                # Since /lib became a link to /usr/lib, a package may spell it either way.
                homes = [home, f"{home}/.debug", SYSTEM_FOLDER + home]
                homes += [SYSTEM_FOLDER + home.removeprefix("/usr"), SYSTEM_FOLDER]
                yield from self._on_either_system(f"{folder}/{link}" for folder in homes)
        if build_id:
            yield Path(_debuginfod_cache(), build_id, "debuginfo")
        yield from (path for found, path in self._folders.files if found == build_id)

    def _on_either_system(self, paths: Iterable[str]) -> Iterator[Path]:
        for path in paths:
            if self._in_root and (theirs := self._in_root(path)):
                yield theirs
            yield Path(path)


def supplement_link(debug: Elf) -> tuple[str, str]:
    """The name and the identity, in hex, of the supplement that `debug` needs, if any."""
    if link := _contents(debug, ".gnu_debugaltlink"):
        return _first_string(link), link.partition(b"\0")[2].hex()
    is_supplement, name, checksum = _debug_sup(debug)
    return ("", "") if is_supplement else (name, checksum)


def split_file_name(directory: str, name: str) -> str:
    """How the name of a saved .dwo file ends. Many sources of a program may share a name."""
    return f".{zlib.crc32(os.fsencode(os.path.join(directory, name))):08x}.dwo"


def _own_checksum(elf: Elf) -> str:
    is_supplement, _, checksum = _debug_sup(elf)
    return checksum if is_supplement else ""


def _debug_sup(elf: Elf) -> tuple[bool, str, str]:
    """DWARF 5's link: a version, a flag, a name, and a checksum after its length."""
    link = _contents(elf, ".debug_sup")
    return link[2:3] == b"\1", _first_string(link[3:]), link[3:].partition(b"\0")[2][1:].hex()


def _contents(elf: Elf, name: str) -> bytes:
    section = elf.section(name)
    return elf.contents(section) if section else b""


def _first_string(data: bytes) -> str:
    return os.fsdecode(data.partition(b"\0")[0])


def _crc32(elf: Elf) -> int:
    crc = 0
    for block in elf.blocks():
        crc = zlib.crc32(block, crc)
    return crc


def _opened(paths: Iterable[Path]) -> Iterator[Elf]:
    for path in paths:
        with contextlib.suppress(OSError, ValueError, FormatError):
            yield Elf.open(path)


def _files_under(top: Path) -> Iterator[Path]:
    yield top
    for folder, folders, names in os.walk(top):
        folders[:] = sorted(name for name in folders if name not in (".build-id", ".git"))
        yield from (Path(folder, name) for name in sorted(names))


def _debuginfod_cache() -> str:
    """Where gdb and debuginfod-find keep what they have downloaded."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("DEBUGINFOD_CACHE_PATH") or f"{cache}/debuginfod_client"


def _embedded(elf: Elf) -> Elf | None:
    """The xz-compressed symbol table that Fedora and its kin leave in a stripped file."""
    section = elf.section(".gnu_debugdata")
    if not section:
        return None
    import lzma

    try:
        unpacker = lzma.LZMADecompressor(memlimit=MAX_EMBEDDED_SYMBOLS)
        return Elf(unpacker.decompress(elf.contents(section), MAX_EMBEDDED_SYMBOLS))
    except (lzma.LZMAError, FormatError):
        return None
