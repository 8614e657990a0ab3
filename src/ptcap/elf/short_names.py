"""Long C++ and Rust names, shortened for people."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

WIDTH = 80
CUT = "..."
MAX_DEPTH = 4  # of the brackets whose contents may be kept

_NOISE = (
    (re.compile(r"\[abi:\w+\]|(?<=std::)__(?:cxx11|1)::"), ""),
    (re.compile(r"basic_string<char, std::char_traits<char>, std::allocator<char> ?>"), "string"),
)
_OPERATOR = r"\boperator ?(?:\(\)|\[\]|<=>|<<=?(?=[<(]|$| <)|>>=?|->\*?|[<>]=?|[\w ]+(?:\[\])?)"
_TOKEN = re.compile(rf"{_OPERATOR}|\(anonymous namespace\)|->|::|\w+|.", re.DOTALL)
_CLOSERS = {"<": ">", "(": ")", "[": "]", "{": "}"}
_PATH = re.compile(r"(?:\w+::)+(?=\w)")
_NAMELESS = re.compile(r"\{|'lambda|'unnamed|\$_\d|operator\(\)")  # a closure, or its body


class _Piece(NamedTuple):
    text: str
    depth: int  # how many brackets are around it; a bracket itself is outside


@lru_cache(1 << 14)
def shorten(name: str, width: int = WIDTH) -> str:
    """`name`, with as little left out as makes it fit.

    First goes the return type, then arguments from the innermost outwards, then the leading
    scopes. The function's own name always stays, so the result may still be wider than `width`.
    """
    if len(name) <= width or not ("::" in name or name.endswith((")", ">"))):
        return name
    if "::" not in name and ".<" in name:  # Python's f.<locals>.<lambda>, which has no arguments
        return name.replace(".<locals>", "")
    return next((form for form in _forms(name) if len(form) <= width), None) or [*_forms(name)][-1]


def _forms(name: str) -> Iterator[str]:
    """Ever shorter ones."""
    for pattern, replacement in _NOISE:
        name = pattern.sub(replacement, name)
    yield name
    pieces = _without_return_type(list(_pieces(name)))
    for depth in range(MAX_DEPTH, 0, -1):
        yield _spell(pieces, depth)
    scopes = [_bare(scope) for scope in _scopes(pieces)]
    yield "::".join(scopes)
    named = [index for index, scope in enumerate(scopes) if not _NAMELESS.match(scope)]
    for first in range(1, max(named, default=0) + 1):
        yield CUT + "::".join(scopes[first:])


def _pieces(name: str) -> Iterator[_Piece]:
    awaited: list[str] = []
    for token in _TOKEN.findall(name):
        if token in (")", "]", "}") and token in awaited:  # a < within was a comparison
            while awaited.pop() != token:
                pass
        elif awaited and token == awaited[-1]:
            awaited.pop()
        yield _Piece(token, len(awaited))
        if token in _CLOSERS:
            awaited.append(_CLOSERS[token])


def _without_return_type(pieces: list[_Piece]) -> list[_Piece]:
    """Only a template has one. It ends at the last space before the first parameters."""
    start, previous = 0, ""
    for index, (text, depth) in enumerate(pieces):
        if depth:
            continue
        if text == "(" and previous not in ("decltype", " "):
            return pieces[start:] if previous == ">" else pieces
        if text == " " and previous != "decltype" and not previous.startswith("operator"):
            start = index + 1
        previous = text if text != " " or previous != "decltype" else previous
    return pieces


def _spell(pieces: list[_Piece], depth: int) -> str:
    """With a mark in place of what lies deeper than `depth`. Braces hold a closure's name."""
    parts: list[str] = []
    is_name = False
    for piece in pieces:
        is_name = piece.text == "{" if not piece.depth else is_name
        if piece.depth <= depth or (is_name and piece.depth <= 2):
            parts.append(piece.text)
        elif parts[-1:] != [CUT]:
            parts.append(CUT)
    return "".join(parts)


def _scopes(pieces: list[_Piece]) -> list[list[_Piece]]:
    scopes: list[list[_Piece]] = [[]]
    for piece, following in zip(pieces, [*pieces[1:], None], strict=True):
        is_turbofish = following == ("<", 0)  # Rust's f::<T>
        if piece == ("::", 0) and not is_turbofish:
            scopes.append([])
        else:
            scopes[-1].append(piece)
    return scopes


def _bare(scope: list[_Piece]) -> str:
    """Rust's `<a::Type as b::Trait>` is a scope, and not a list of arguments."""
    if scope[:1] == [("<", 0)]:
        return _PATH.sub("", _spell(scope, 1))
    return _spell(scope, 0)
