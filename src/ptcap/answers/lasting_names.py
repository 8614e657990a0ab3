"""The name that a function keeps from build to build, and the short one that people use."""

from __future__ import annotations

import re

from ptcap.elf.demangling import PART

_CLONE = (
    r"\.(?:cold|localalias|(?:part|isra|constprop|lto_priv|llvm|specialized|__uniq)\.\w+)(?:\.\w+)*"
)
_SUFFIXES = re.compile(
    rf" \[clone [^]]*\]| \({_CLONE}\)$|{_CLONE}$|\.\d+$|::h[0-9a-f]{{16}}\b|@@.*"
)
_CRATE_HASH = re.compile(r"(?<=\w)\[[0-9a-f]{8,16}\]")
_OPERATOR = re.compile(r"\boperator\s*(\(\)|[<>=-]+\*?| [\w ]+)")
_BRACKETED = re.compile(r"<[^<>]*>|\([^()]*\)|\[abi:\w+\]")
_QUALIFIERS = re.compile(r"( (const|volatile|&&?))+$")


def lasting_name(name: str) -> str:
    """Without what a compiler adds to a copy or a part of a function, and without Rust's hashes."""
    while (shorter := _SUFFIXES.sub("", name)) != name and shorter:
        name = shorter
    return _CRATE_HASH.sub("", name)


def is_part(name: str) -> bool:
    """Whether the compiler split this off a function, so that to enter it is no new call."""
    return bool(PART.search(name)) and lasting_name(name) != name


def bare_name(name: str) -> str:
    """With its scopes, but no return type, parameters or template arguments."""
    name = re.sub(
        r"^<(?:&|mut |dyn )*([^<> ]+)(?:<.*>)?(?: as .*)?>::", r"\1::", lasting_name(name)
    )
    name = re.sub(r"\.\(\*(\w+)\)", r".\1", name)  # a Go method
    operator = _OPERATOR.search(name)
    name = _OPERATOR.sub("\0", name, count=1)
    while (shorter := _BRACKETED.sub("", name)) != name:
        name = shorter
    name = _QUALIFIERS.sub("", name).strip().rpartition(" ")[2].replace("::::", "::").strip(":")
    return name.replace("\0", operator[0]) if operator else name
