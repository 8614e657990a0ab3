"""Turns the text of --trigger and --filter into places in files.

    NAME            a function, mangled or not         both
    ADDRESS         0x401136                           --trigger
    FILE            all the code of a file             --filter
    START-END       0x1100-0x1180, or START/SIZE       --filter

`@FILE` after a name or an address says which file to look in. A FILE is a path, or the name of a
loaded file with or without its version (`libc.so.6`, `libc`). Addresses are those that objdump
shows; in a running process, one without `@FILE` may also be where the code is now.
"""

from __future__ import annotations

import ctypes
import difflib
import os
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from ptcap.capture.target import procfs
from ptcap.capture.target.launch import find_executable
from ptcap.capture.target.libraries import Environment, Image, images_at_start, images_of_process
from ptcap.capture.target.process import Target
from ptcap.elf import Symbol, SymbolTable, demangle
from ptcap.elf.file import PF_X
from ptcap.errors import FormatError, UsageError

_NUMBER = r"0[xX][0-9a-fA-F]{1,16}"
_RANGE = re.compile(rf"({_NUMBER})(?:-({_NUMBER})|[/+]({_NUMBER}|[1-9][0-9]{{0,18}}))")


class Place(NamedTuple):
    """`size` bytes at `offset` in a file. Code in no file has an empty `path`, and an `address`."""

    path: str  # as /proc/PID/maps names it
    offset: int
    size: int
    inode: int = 0
    address: int | None = None  # only where one address in a running process is meant

    def spans(self, areas: Iterable[procfs.Area]) -> list[range]:
        """The addresses at which a process that has these areas sees this place."""
        if not self.path:
            return [range(self.address or 0, (self.address or 0) + self.size)]
        spans = (
            range(max(start, area.start), min(start + self.size, area.end))
            for area in areas
            if self.is_in(area)
            for start in [area.start - area.offset + self.offset]
        )
        return [span for span in spans if span]

    def is_in(self, area: procfs.Area) -> bool:
        """Whether `area` maps this place's file, perhaps through another mount, or deleted."""
        name, path = (n.removesuffix(" (deleted)") for n in (os.fsdecode(area.name), self.path))
        same_name = os.path.basename(name) == os.path.basename(path)
        return name == path or (area.inode == self.inode and same_name)


class Scope:
    """The files in which names are looked up. The first is the program."""

    def __init__(
        self,
        images: Sequence[Image],
        env: Environment,
        cwd: str,
        areas: Sequence[procfs.Area] = (),
    ) -> None:
        self.files = [_File(image) for image in images]
        self.env = env
        self.cwd = cwd
        self.areas = areas

    @classmethod
    def at_start(cls, executable: str, env: Environment, cwd: str) -> Scope:
        """A program that has not run yet, and the libraries that its loader will map."""
        return cls(images_at_start(executable, env, cwd), env, cwd)

    @classmethod
    def of_process(cls, pid: int) -> Scope:
        """What a running process has mapped."""
        try:
            entries = (entry.partition(b"=") for entry in procfs.read(pid, "environ").split(b"\0"))
            env = {name: value for name, _, value in entries}
            return cls(images_of_process(pid), env, os.getcwd(), procfs.executable_areas(pid))
        except OSError as error:
            raise UsageError(
                f"cannot read the mappings of process {pid}: {error.strerror}",
                remedy="check that it is running, and is yours",
            ) from None

    @classmethod
    def of(cls, target: Target) -> Scope:
        if not target.command:
            return cls.of_process(target.pid)
        executable = find_executable(target.command) or target.argv[0]
        return cls.at_start(executable, target.command.env, target.command.cwd)

    def file(self, name: str) -> _File | None:
        """A loaded file by its name, or any ELF file by its path: it may be loaded later."""
        path = os.path.join(self.cwd, name)
        for file in self.files:
            base = os.path.basename(file.image.path).removesuffix(" (deleted)")
            if name in (base, file.image.path) or ("/" not in name and base.startswith(name + ".")):
                return file
        try:
            return _File(Image.open(path))
        except (OSError, ValueError, FormatError):
            return None


class _File:
    def __init__(self, image: Image) -> None:
        self.image = image
        self.name = os.path.basename(image.path)

    @cached_property
    def symbols(self) -> SymbolTable:
        return SymbolTable.of_elf(self.image.elf, self.image.path)

    def place(self, address: int, size: int) -> Place | None:
        """None unless all of it is code."""
        for segment in self.image.elf.segments:
            start = address - segment.vaddr
            if segment.flags & PF_X and 0 <= start < start + size <= segment.filesz:
                return Place(self.image.path, segment.offset + start, size, self.image.inode)
        return None

    def code(self) -> list[Place]:
        places = (self.place(s.vaddr, s.filesz) for s in self.image.elf.segments)
        return [place for place in places if place]


def resolve_trigger(spec: str, scope: Scope) -> list[Place]:
    """The first byte of each function that `spec` names. Raises UsageError if there is none."""
    what, file = _split(spec, scope)
    if re.fullmatch(_NUMBER, what):
        return [_by_address(int(what, 16), 1, file, scope)]
    return [place._replace(size=1) for place in _by_name(what, file, scope)]


def resolve_functions(spec: str, scope: Scope) -> list[tuple[Place, Image, str]]:
    """Each function that `spec` names, and each copy that was made of it, with file and symbol."""
    what, file = _split(spec, scope)
    places = _by_name(what, file, scope, with_copies=True)
    home = file or next(home for home in scope.files if home.image.path == places[0].path)
    symbols = (home.symbols.at(home.image.elf.address_of(place.offset) or 0) for place in places)
    return [(p, home.image, s.name if s else what) for p, s in zip(places, symbols, strict=True)]


def filter_text(places: Sequence[Place]) -> str | None:
    """Filters as perf and the kernel spell them, if their paths allow it."""
    if any(separator in place.path for place in places for separator in " ,\n"):
        return None
    return ",".join(f"filter {p.offset:#x}/{p.size:#x}@{p.path}" for p in places)


def resolve_filter(spec: str, scope: Scope) -> list[Place]:
    """The code that `spec` names, all in one file. Raises UsageError if there is none."""
    what, file = _split(spec, scope)
    if span := _RANGE.fullmatch(what):
        start = int(span[1], 16)
        size = int(span[2], 16) - start if span[2] else int(span[3], 0)
        if size <= 0:
            raise UsageError(f"the range {what} is empty", remedy="write it like 0x1100-0x1180")
        place = _by_address(start, size, file, scope)
        if not place.path:
            raise UsageError(f"{what} is in no file", remedy="filter on the code of a file")
        return [place]
    if re.fullmatch(_NUMBER, what):
        raise UsageError(f"{what} is not a range", remedy=f"write it like {what}/0x80")
    # A bare word is a function first: a program is often named after one of its own.
    whole = None if file else scope.file(what)
    if whole and ("/" in what or not any(other.symbols.find(what) for other in scope.files)):
        if not whole.code():
            raise UsageError(f"{what} holds no code", remedy="name a program or a library")
        return whole.code()
    return _by_name(what, file, scope)


def _split(spec: str, scope: Scope) -> tuple[str, _File | None]:
    """Take off `@FILE`. An @ may also be part of a path, or start a symbol's version."""
    if not spec.strip():
        raise UsageError("a function or file name is empty", remedy="give a name such as main")
    for at in (match.start() for match in re.finditer("@", spec)):
        if at and (file := scope.file(spec[at + 1 :])):
            return spec[:at], file
    what, at_sign, name = spec.partition("@")
    if at_sign and not scope.file(spec) and not any(f.symbols.find(spec) for f in scope.files):
        if re.fullmatch(r"@?[A-Z][A-Z0-9]*_[\w.]+", name):
            raise UsageError(
                f"cannot single out version {name.lstrip('@')} of {what}",
                remedy=f"give {what} for all its versions, or an address and its file",
            )
        raise UsageError(f"{name} is not a loaded file or an ELF file", remedy=_list_files(scope))
    return spec, None


def _by_address(address: int, size: int, file: _File | None, scope: Scope) -> Place:
    for area in () if file else scope.areas:
        if area.start <= address < address + size <= area.end:
            if not area.is_file:
                return Place("", 0, size, address=address)
            offset = address - area.start + area.offset
            return Place(os.fsdecode(area.name), offset, size, area.inode, address)
    for home in [file] if file else scope.files[:1]:
        if place := home.place(address, size):
            return place
    raise UsageError(
        f"{address:#x}{f'-{address + size:#x}' if size > 1 else ''} is not within the code of "
        f"{file.name if file else 'the program'}",
        remedy="give the address that objdump shows, with @FILE after it for a library",
    )


def _by_name(
    name: str, file: _File | None, scope: Scope, *, with_copies: bool = False
) -> list[Place]:
    """Every overload and version, in the first file that has any: the one the loader binds to."""
    files = [file] if file else scope.files
    for home in files:
        found = (
            _chosen(symbol, home, scope) if symbol.indirect else symbol
            for symbol in home.symbols.find(name)
            + (home.symbols.copies_of(name) if with_copies else [])
        )
        places = {home.place(symbol.address, max(symbol.size, 1)) for symbol in found}
        if any(places):
            return sorted(place for place in places if place)
    if "/" in name and "operator" not in name:
        raise UsageError(f"{name} is not an ELF file", remedy=_list_files(scope))
    known = [spelling for home in files for spelling in home.symbols.names()]
    close = sorted(
        {known for known in known if known.endswith(f"::{name}") or known.startswith(f"{name}.")},
        key=len,
    )[:3]
    close = close or [copy.name for home in files for copy in home.symbols.copies_of(name)][:3]
    close = close or difflib.get_close_matches(name, set(known), cutoff=0.7)
    where = file.name if file else "the program or the libraries that it has loaded at the start"
    raise UsageError(
        f"there is no function {name} in {where}",
        remedy=f"did you mean {' or '.join(close)}?"
        if close
        else "it may be inlined or stripped; for a library loaded later, write NAME@PATH",
    )


def _chosen(resolver: Symbol, home: _File, scope: Scope) -> Symbol:
    """What an ifunc picks. The choice depends on the CPU, so our own loader has made the same."""
    name, tunables = resolver.name.partition("@")[0], b"GLIBC_TUNABLES"
    try:
        loaded = ctypes.CDLL(home.image.path, mode=os.RTLD_NOLOAD)
        address = ctypes.cast(loaded[name], ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        address = 0
    same_choice = scope.env.get(tunables) == os.environb.get(tunables)
    for area in procfs.executable_areas(os.getpid()) if same_choice else ():
        if area.start <= address < area.end and area.inode == home.image.inode:
            linked = home.image.elf.address_of(address - area.start + area.offset) or 0
            around = home.symbols.at(linked)
            return Symbol(name, linked, around.address + around.size - linked if around else 0)
    variants = sorted({known for known in home.symbols.names() if name in known} - {name})
    raise UsageError(
        f"{demangle(name)} in {home.name} is an ifunc: its code only picks the real function",
        remedy="name that one instead" + (f", such as {', '.join(variants[:4])}" * bool(variants)),
    )


def _list_files(scope: Scope) -> str:
    return "give a path, or one of " + ", ".join(file.name for file in scope.files[:8])
