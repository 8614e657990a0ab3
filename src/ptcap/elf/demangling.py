"""C++ and Rust names, as their authors wrote them."""

from __future__ import annotations

import re

# Longer names stay mangled: the demangler recurses once for each level of nesting.
MAX_MANGLED_LENGTH = 4096

_RUST_HASH = re.compile(r"::h[0-9a-f]{16}( \(\.llvm\.\d+\))?$")
_RUST_ESCAPE = re.compile(r"(?:(?<=::)_|^_)?\$(SP|BP|RF|LT|GT|LP|RP|C|u[0-7][0-9a-f])\$")
_RUST_SIGNS = dict(zip(["SP", "BP", "RF", "LT", "GT", "LP", "RP", "C"], "@*&<>(),", strict=True))


def demangle(name: str) -> str:
    """The source spelling of a symbol's name. Other names come back as they are."""
    if not name.startswith(("_Z", "_R")) or len(name) > MAX_MANGLED_LENGTH:
        return name
    import pycxxfilt

    mangled, at, suffix = name.partition("@")
    try:
        plain = pycxxfilt.demangle(mangled) or mangled
    except ValueError:
        return name
    if _RUST_HASH.search(plain):  # Rust's older scheme, which poses as C++
        plain = _RUST_ESCAPE.sub(_rust_sign, _RUST_HASH.sub("", plain).replace("..", "::"))
    return plain + at + suffix


def without_parameters(name: str) -> str:
    """`ns::f` for `ns::f(int) const`."""
    depth = 0
    for position in range(name.rfind(")"), 0, -1):
        depth += {")": 1, "(": -1}.get(name[position], 0)
        if not depth:
            return name[:position]
    return name


def _rust_sign(escape: re.Match[str]) -> str:
    return _RUST_SIGNS.get(escape[1]) or chr(int(escape[1][1:], 16))
