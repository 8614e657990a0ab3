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
from ptcap.elf.demangling import demangle, without_clone_marks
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


def plan(specs: Sequence[str], scope: Scope, *, is_sparing: bool = False) -> list[Hook]:
    """Raises UsageError for a function that is not there, or whose types are not known.

    If it `is_sparing`, a function's clones are watched only where it has no other code.
    """
    hooks: dict[tuple[str, int], Hook] = {}
    for hook in (hook for text in specs for hook in _hooks(text.strip(), scope, is_sparing)):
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


def _hooks(text: str, scope: Scope, is_sparing: bool) -> list[Hook]:
    name = spec.name_in(text)
    found = resolve_functions(name, scope)
    if name != text and any(symbol.startswith("_Z") for _, _, symbol in found):
        whole, _, _ = text.partition("->")  # its parameters may be those of its own name
        named = [one for one in found if _tight(_source_name(one[2])) == _tight(whole)]
        if whole == text and (hooks := _declared(name, named, is_sparing)):
            return hooks
        found = named or found
        if len({_source_name(symbol) for _, _, symbol in found}) > 1:
            raise UsageError(
                f"{name} has several overloads, which cannot all have those types",
                remedy=f"give one by its mangled name, such as {found[0][2]}",
            )
    own = [one for one in found if not _CLONE.search(one[2]) or _CLONE.search(name)]
    if own and (given := spec.parse(text)[1]):
        return [Hook(name, place, given, image, is_given=True) for place, image, _ in own]
    hooks = [
        Hook(name, at, _signature(name, at, image, symbol), image) for at, image, symbol in own
    ]
    clones = [] if own and is_sparing else [one for one in found if one not in own]
    hooks += _declared(name, clones, False) if name == text else []
    if not hooks:
        raise _unknown_clone(found[0][2])
    return hooks


def _declared(name: str, found: list[tuple[Place, Image, str]], is_sparing: bool) -> list[Hook]:
    """With their types from DWARF, if it has them for all."""
    own = [one for one in found if not _CLONE.search(one[2])]
    hooks = []
    for place, image, symbol in own if own and is_sparing else found:
        if not (types := _from_dwarf(place, image, symbol)):
            return []
        hooks.append(Hook(name, place, types, image))
    return hooks


def _source_name(symbol: str) -> str:
    return demangle(without_clone_marks(symbol))


def _tight(text: str) -> str:
    return "".join(text.split())


def _signature(name: str, place: Place, image: Image, symbol: str) -> Signature:
    file = Path(image.path).name
    standard = dict(map(spec.parse, _STANDARD.split(";"))).get(name.partition("@")[0])
    if standard and file.startswith(("libc.", "libc-", "ld-musl", "libpthread")):
        return standard
    if found := _from_dwarf(place, image, symbol):
        return found
    if standard and _is_standard(place, image):
        return standard
    if _CLONE.search(symbol):
        raise _unknown_clone(symbol)
    raise UsageError(
        f"{file} has no DWARF that tells how {name} takes its arguments",
        remedy=f"build it with -g, or give the types, like '{name}(str, int) -> long'",
    )


def _is_standard(place: Place, image: Image) -> bool:
    """A static C library, or a sanitizer, also gives the function a name that is reserved."""
    address = image.elf.address_of(place.offset)
    return any(one.address == address and one.name[:2] == "__" for one in image.elf.functions())


def _unknown_clone(symbol: str) -> UsageError:
    return UsageError(
        f"the compiler made {symbol}, which may not take the arguments of its source",
        remedy=f"build with -g and give no types, or give the copy's: '{symbol}(long) -> long'",
    )


def _from_dwarf(place: Place, image: Image, symbol: str) -> Signature | None:
    from ptcap.capture.values.dwarf_types import signature_at

    marks, address = set(_CLONE.findall(symbol)), image.elf.address_of(place.offset) or 0
    if marks & {"part", "cold"}:
        return None
    return signature_at(image, address, is_clone=bool(marks))
