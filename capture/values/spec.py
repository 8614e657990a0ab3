"""Reads the text of --values: `NAME`, or `NAME(TYPE, ...)`, with `-> TYPE` for a result."""

from __future__ import annotations

import re

from ptcap.capture.values.recipes import MOST_ARGUMENTS, Parameter, Signature
from ptcap.errors import UsageError
from ptcap.reader.session.values import TYPES

_ALIASES = {
    "char": "i8",
    "short": "i16",
    "int": "i32",
    "long": "i64",
    "long long": "i64",
    "ssize_t": "i64",
    "off_t": "i64",
    "uint": "u32",
    "unsigned": "u32",
    "unsigned char": "u8",
    "unsigned short": "u16",
    "unsigned int": "u32",
    "ulong": "u64",
    "unsigned long": "u64",
    "unsigned long long": "u64",
    "size_t": "u64",
    "float": "f32",
    "double": "f64",
    "pointer": "ptr",
    "string": "str",
    "char*": "str",
    **{f"int{bits}_t": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}_t": f"u{bits}" for bits in (8, 16, 32, 64)},
}
_TYPED = re.compile(r"(.+?)\s*\(([^()]*)\)\s*(?:->(.*))?", re.DOTALL)
_EXAMPLE = "write it like malloc, or like 'open(str, int) -> int'"


def name_in(spec: str) -> str:
    """The function, as for --trigger."""
    spec = spec.strip()
    if not (typed := _TYPED.fullmatch(spec)) or spec.endswith("operator()"):
        plain = re.sub(r"operator(\(\)|->)", "", spec)
        if not spec or "->" in plain or plain.count("(") != plain.count(")") or spec[0] == "(":
            raise UsageError(f"cannot make sense of {spec!r} in --values", remedy=_EXAMPLE)
        return spec
    return typed[1]


def parse(spec: str) -> tuple[str, Signature | None]:
    """The function, and its types if they are given."""
    spec, name = spec.strip(), name_in(spec)
    if name == spec or not (typed := _TYPED.fullmatch(spec)):
        return name, None
    arguments, result = typed[2].strip(), "void" if typed[3] is None else typed[3].strip()
    names = [] if arguments in ("", "void") else arguments.split(",")
    if len(names) > MOST_ARGUMENTS:
        raise UsageError(
            f"--values takes at most {MOST_ARGUMENTS} arguments of {name}",
            remedy="leave out the last ones",
        )
    parameters = [Parameter.of(_type(text, spec)) for text in names]
    return name, Signature(parameters, None if result == "void" else _type(result, spec))


def _type(text: str, spec: str) -> str:
    name = re.sub(r"\s*\*", "*", " ".join(word for word in text.split() if word != "const"))
    name = _ALIASES.get(name, "ptr" if name.endswith(("*", "&")) else name)
    if name not in TYPES:
        raise UsageError(
            f"--values knows no type {text.strip()!r}, in {spec!r}",
            remedy="choose from int, uint, long, i8 to u64, bool, float, double, ptr and str",
        )
    return name
