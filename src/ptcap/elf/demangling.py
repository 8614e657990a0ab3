"""Names as their authors wrote them, in the languages that gcc and LLVM compile."""

from __future__ import annotations

import re
from collections.abc import Callable

# Longer names stay mangled: the demanglers recurse once for each level of nesting.
MAX_MANGLED_LENGTH = 4096
PART = re.compile(r"\.(cold|part)\b")  # the mark of what a compiler split off a function

_RUST_HASH = re.compile(r"::h[0-9a-f]{16}( \(\.llvm\.\d+\))?$")
_RUST_ESCAPE = re.compile(r"(?:(?<=::)_|^_)?\$(SP|BP|RF|LT|GT|LP|RP|C|u[0-7][0-9a-f])\$")
_RUST_SIGNS = dict(zip(["SP", "BP", "RF", "LT", "GT", "LP", "RP", "C"], "@*&<>(),", strict=True))
_CLONE = re.compile(r"(\.(cold|part|isra|constprop|lto_priv|localalias|llvm)(\.\d+)*|\.\d+)+$")
_GFORTRAN = re.compile(r"__([a-z][a-z0-9_.]*)_MOD_(\w+)")
_FLANG = re.compile(r"_Q((?:[MSF][a-z0-9_]*)*P[a-z][a-z0-9_]*)")
_GCCGO_ESCAPE = re.compile(r"_(?:([_0-9a-c])|x([0-9a-f]{2})|u([0-9a-f]{4})|U(000[0-9a-f]{5}))")
_GCCGO_SIGNS = dict(zip("_0123456789abc", '_./*,{}[]()" ;', strict=True))


def demangle(name: str, language: str = "") -> str:
    """The source spelling of a symbol's name. Other names come back as they are.

    Some schemes make names that C could have too. Those are read only in an image whose
    `language`, as `language_of` finds it, has that scheme.
    """
    if len(name) > MAX_MANGLED_LENGTH or not (language or name.startswith(("_", "$"))):
        return name
    mangled, at, suffix = name.partition("@")
    if mangled.startswith(("_Z", "_R", "___Z")):
        return _cpp_or_rust(mangled) + at + suffix
    clone = _CLONE.search(mangled)
    whole = mangled[: clone.start()] if clone else mangled
    for pattern, only_in, read in _SCHEMES:
        if only_in in ("", language) and pattern.match(whole) and (plain := read(whole)) != whole:
            return plain + (f" ({clone[0]})" if clone else "") + at + suffix
    return name


def language_of(names: bytes) -> str:
    """The language whose run-time library a table of symbols' names shows, if `demangle` asks."""
    marks = {"ada": b"\0__gnat_", "go": b"\0__go_"}
    return next((language for language, mark in marks.items() if mark in names), "")


def without_clone_marks(name: str) -> str:
    """`f` for `f.constprop.0`, a copy that the compiler made of it."""
    return _CLONE.sub("", name)


def without_parameters(name: str) -> str:
    """`ns::f` for `ns::f(int) const`."""
    depth = 0
    for position in range(name.rfind(")"), 0, -1):
        depth += {")": 1, "(": -1}.get(name[position], 0)
        if not depth:
            return name[:position]
    return name


def _cpp_or_rust(mangled: str) -> str:
    import pycxxfilt

    try:
        plain = pycxxfilt.demangle(mangled)
    except ValueError:
        plain = None
    if not plain:  # LLVM's, which is the faster, does not know all that gcc writes
        return _by_library("itanium")(mangled) if mangled.startswith("_Z") else mangled
    if _RUST_HASH.search(plain):  # Rust's older scheme, which poses as C++
        plain = _RUST_ESCAPE.sub(_rust_sign, _RUST_HASH.sub("", plain).replace("..", "::"))
    return plain


def _rust_sign(escape: re.Match[str]) -> str:
    return _RUST_SIGNS.get(escape[1]) or chr(int(escape[1][1:], 16))


def _by_library(language: str) -> Callable[[str], str]:
    def read(mangled: str) -> str:
        import demangle as library

        return library.demangle(mangled, language=language)

    return read


def _gfortran(mangled: str) -> str:
    parts = _GFORTRAN.fullmatch(mangled)
    return f"{parts[1].replace('.', '::')}::{parts[2]}" if parts else mangled


def _flang(mangled: str) -> str:
    """A capital starts each module, submodule and host, and then the procedure."""
    return "::".join(filter(None, re.split("[MSFP]", mangled[2:])))


def _gccgo(mangled: str) -> str:
    def sign(escape: re.Match[str]) -> str:
        return _GCCGO_SIGNS.get(escape[1]) or chr(int(escape[0][2:], 16))

    return _GCCGO_ESCAPE.sub(sign, mangled)


# Ada and gccgo make names that C could have too, so those need the language's runtime in the image.
_SCHEMES: tuple[tuple[re.Pattern[str], str, Callable[[str], str]], ...] = (
    (re.compile(r"_D(\d|main$|T[hi]n?\d)"), "", _by_library("d")),
    (re.compile(r"_?\$[sSe]|_T0"), "", _by_library("swift")),
    (re.compile(r"_[ic]_[A-Z][A-Za-z0-9]*_[A-Za-z0-9]*_\w"), "", _by_library("objc")),
    (_GFORTRAN, "", _gfortran),
    (re.compile(_FLANG.pattern + "$"), "", _flang),
    (re.compile(r"_ada_|[a-z][a-z0-9_]*__"), "ada", _by_library("ada")),
    (re.compile(r"\w+\.\w"), "go", _gccgo),
)
