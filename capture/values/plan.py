"""Finds the functions of --values and their types, and describes them in the session."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ptcap.capture.target.code_places import Place, Scope, resolve_functions
from ptcap.capture.target.libraries import Image
from ptcap.capture.values import recipes, spec
from ptcap.capture.values.recipes import Signature
from ptcap.elf import demangle
from ptcap.errors import UsageError
from ptcap.reader.session import layout
from ptcap.reader.session.values import RESULT, Watched

# The C library seldom comes with its DWARF.
_STANDARD = """
    malloc(size_t) -> ptr; calloc(size_t, size_t) -> ptr; realloc(ptr, size_t) -> ptr; free(ptr);
    mmap(ptr, size_t, int, int, int, long) -> ptr; munmap(ptr, size_t) -> int;
    open(str, int) -> int; open64(str, int) -> int; openat(int, str, int) -> int; close(int) -> int;
    read(int, ptr, size_t) -> long; write(int, ptr, size_t) -> long; fsync(int) -> int;
    pread(int, ptr, size_t, long) -> long; pwrite(int, ptr, size_t, long) -> long;
    fopen(str, str) -> ptr; fclose(ptr) -> int; stat(str, ptr) -> int; access(str, int) -> int;
    getenv(str) -> str; dlopen(str, int) -> ptr; poll(ptr, ulong, int) -> int; usleep(uint) -> int;
    strlen(str) -> size_t; strcmp(str, str) -> int; memcpy(ptr, ptr, size_t) -> ptr;
    pthread_mutex_lock(ptr) -> int; pthread_mutex_unlock(ptr) -> int
"""
_CLONE = re.compile(r"\.(isra|constprop|part|cold|specialized|argprom|argelim)\b")


class Hook(NamedTuple):
    """A function to watch. Its id is its index in the plan."""

    name: str
    place: Place
    signature: Signature
    image: Image
    is_given: bool = False  # whether the user gave its types


def plan(specs: Sequence[str], scope: Scope) -> list[Hook]:
    """Raises UsageError for a function that is not there, or whose types are not known."""
    hooks: dict[tuple[str, int], Hook] = {}
    for hook in (hook for text in specs for hook in _hooks(text.strip(), scope)):
        first = hooks.setdefault((hook.place.path, hook.place.offset), hook)
        if first.signature != hook.signature:
            raise UsageError(
                f"--values names {hook.name} twice, with different types", remedy="give it once"
            )
    if len(hooks) > RESULT:
        raise UsageError(
            f"--values names {len(hooks)} functions, and can record at most {RESULT}",
            remedy="name fewer, or give one overload by its mangled name",
        )
    return list(hooks.values())


def describe(hooks: Sequence[Hook], directory: Path) -> None:
    rows = [
        Watched(
            function=hook.name,
            file=hook.place.path,
            offset=hook.place.offset,
            arguments=[found and found[0] for found in recipes.locate(hook.signature)],
            result=hook.signature.result,
            places=[
                found and recipes.name_of(found[1]) for found in recipes.locate(hook.signature)
            ],
        )._asdict()
        for hook in hooks
    ]
    (directory / layout.WATCHED).write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


def _hooks(text: str, scope: Scope) -> list[Hook]:
    name = spec.name_in(text)
    found = resolve_functions(name, scope)
    is_cpp = any(symbol.startswith("_Z") for _, _, symbol in found)
    if name != text and is_cpp:  # its parameters may be those of its own name
        whole, _, _ = text.partition("->")
        named = [one for one in found if _tight(demangle(one[2])) == _tight(whole)]
        declared = [_from_dwarf(place, image) for place, image, _ in named if whole == text]
        if declared and all(declared):
            pairs = zip(named, filter(None, declared), strict=True)
            return [Hook(name, place, types, image) for (place, image, _), types in pairs]
        found = named or found
        if len({demangle(symbol) for _, _, symbol in found}) > 1:
            raise UsageError(
                f"{name} has several overloads, which cannot all have those types",
                remedy=f"give one by its mangled name, such as {found[0][2]}",
            )
    if given := spec.parse(text)[1]:
        return [Hook(name, place, given, image, is_given=True) for place, image, _ in found]
    return [
        Hook(name, at, _signature(name, at, image, symbol), image) for at, image, symbol in found
    ]


def _tight(text: str) -> str:
    return "".join(text.split())


def _signature(name: str, place: Place, image: Image, symbol: str) -> Signature:
    file = Path(image.path).name
    standard = dict(map(spec.parse, _STANDARD.split(";"))).get(name.partition("@")[0])
    if standard and file.startswith(("libc.", "libc-", "ld-musl", "libpthread")):
        return standard
    if _CLONE.search(symbol):
        raise UsageError(
            f"the compiler made {symbol}, which may not take the arguments of its source",
            remedy=f"mark the function noipa, or give the copy's types: '{symbol}(long) -> long'",
        )
    if found := _from_dwarf(place, image):
        return found
    raise UsageError(
        f"{file} has no DWARF that tells how {name} takes its arguments",
        remedy=f"build it with -g, or give the types, like '{name}(str, int) -> long'",
    )


def _from_dwarf(place: Place, image: Image) -> Signature | None:
    from ptcap.capture.values.dwarf_types import signature_at

    return signature_at(image, image.elf.address_of(place.offset) or 0)
