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


def plan(specs: Sequence[str], scope: Scope) -> list[Hook]:
    """Raises UsageError for a function that is not there, or whose types are not known."""
    hooks: dict[tuple[str, int], Hook] = {}
    for text in specs:
        name, given = spec.parse(text)
        for place, image in _functions(name, scope, has_types=bool(given)):
            hook = Hook(name, place, given or _signature(name, place, image), image)
            signature = hook.signature
            if hooks.setdefault((place.path, place.offset), hook).signature != signature:
                raise UsageError(
                    f"--values names {name} twice, with different types", remedy="give it once"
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
        )._asdict()
        for hook in hooks
    ]
    (directory / layout.WATCHED).write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


def _functions(name: str, scope: Scope, *, has_types: bool) -> list[tuple[Place, Image]]:
    """A compiler's copy of a function may take other arguments, so it has to be asked for."""
    found = resolve_functions(name, scope)
    wants_clone = has_types and _CLONE.search(name)
    kept = [(at, image) for at, image, symbol in found if wants_clone or not _CLONE.search(symbol)]
    if not kept:
        raise UsageError(
            f"the compiler has made {found[0][2]} of that function, perhaps with other arguments",
            remedy=f"mark it noipa, or give the copy's own types: '{found[0][2]}(long) -> long'",
        )
    return kept


def _signature(name: str, place: Place, image: Image) -> Signature:
    path = image.path
    standard = dict(map(spec.parse, _STANDARD.split(";"))).get(name.partition("@")[0])
    is_libc = Path(path).name.startswith(("libc.", "libc-", "ld-musl", "libpthread"))
    if standard and is_libc:
        return standard
    from ptcap.capture.values.dwarf_types import Types

    if found := Types(image).signature_at(image.elf.address_of(place.offset) or 0):
        return found
    raise UsageError(
        f"{Path(path).name} has no DWARF that tells how {name} takes its arguments",
        remedy=f"build it with -g, or give the types, like '{name}(str, int) -> long'",
    )
