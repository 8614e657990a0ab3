"""Where the System V ABI puts each value, in the form that the backends follow.

A recipe is bytes: its id, the number of the result's recipe or 0, and a source for each value.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ptcap.reader.session.values import FLOATS, RESULT, STRING_RESULT

REGISTERS = ("rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", "r8", "r9")
FIRST_XMM, FIRST_ON_STACK, IS_STRING = 16, 32, 0x80
MOST_ARGUMENTS = 16

_RAX = 0
_INTEGERS = tuple(map(REGISTERS.index, ("rdi", "rsi", "rdx", "rcx", "r8", "r9")))
_AWAITS_WORDS, _AWAITS_STRING = 1, 2


class Parameter(NamedTuple):
    """`type` is None for one that is not recorded. It takes so many registers of each kind."""

    type: str | None
    integers: int = 1
    floats: int = 0
    words: int = 1  # that it takes of the stack, if they are not all free, or if it takes none
    source: int | None = None  # where it is known, and the ABI has no say

    @classmethod
    def of(cls, name: str) -> Parameter:
        return cls(name, 0, 1) if name in FLOATS else cls(name)


class Signature(NamedTuple):
    parameters: Sequence[Parameter | None]  # None where its place, and any later one, is unknown
    result: str | None
    returns_in_memory: bool = False


def locate(signature: Signature) -> list[tuple[str, int] | None]:
    """The type and source of each argument that can be recorded."""
    integers = list(_INTEGERS[signature.returns_in_memory :])
    floats, stack = list(range(FIRST_XMM, FIRST_XMM + 8)), FIRST_ON_STACK
    found: list[tuple[str, int] | None] = [None] * len(signature.parameters)
    for index, parameter in enumerate(signature.parameters[:MOST_ARGUMENTS]):
        if parameter is None:
            break
        fits = parameter.integers <= len(integers) and parameter.floats <= len(floats)
        if parameter.source is not None:
            source = parameter.source
        elif fits and (parameter.integers or parameter.floats):
            source = (integers if parameter.integers else floats)[0]
            del integers[: parameter.integers], floats[: parameter.floats]
        else:
            source, stack = stack, stack + parameter.words
        if parameter.type and source < IS_STRING:
            found[index] = parameter.type, source
    return found


def name_of(source: int) -> str:
    """As a function starts."""
    if source >= FIRST_ON_STACK:
        return f"rsp+{8 * (source - FIRST_ON_STACK + 1)}"
    return f"xmm{source - FIRST_XMM}" if source >= FIRST_XMM else REGISTERS[source]


def for_arguments(number: int, signature: Signature) -> bytes:
    awaits = {None: 0, "str": _AWAITS_STRING}.get(signature.result, _AWAITS_WORDS)
    located = filter(None, locate(signature))
    return bytes([number, awaits, *(at | IS_STRING * (name == "str") for name, at in located)])


def for_results(types: Iterable[str | None]) -> tuple[bytes, ...]:
    """The first that a return matches is kept, and it serves any of these types."""
    wanted = set(filter(None, types))
    floats = [FIRST_XMM] if wanted & set(FLOATS) else []
    string = bytes([STRING_RESULT, _AWAITS_STRING, _RAX | IS_STRING, *floats])
    words = bytes([RESULT, _AWAITS_WORDS, _RAX, *floats])
    return (string,) * ("str" in wanted) + (words,) * bool(wanted - {"str"})
