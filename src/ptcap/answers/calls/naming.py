"""Which function a person means by a name."""

from __future__ import annotations

import difflib
import re
import shlex
from collections.abc import Iterable

from ptcap.answers.lasting_names import bare_name, is_part, lasting_name
from ptcap.decode.model import Function
from ptcap.errors import UsageError

LISTED_CHOICES = 12


class UnknownFunctionError(UsageError):
    """No function of that name ran."""


class Wanted:
    """A short or a full name, `IMAGE:NAME`, or `IMAGE:0xOFFSET`."""

    def __init__(self, text: str) -> None:
        if not text.strip():
            raise UsageError("the function's name is empty", remedy="give a name such as main")
        self._text = text
        placed = re.fullmatch(r"([^:<( ]+):(?!:)(.+)", text)
        self._image: str | None = placed[1] if placed else None
        self._name: str = placed[2] if placed else text
        self._word = max(re.findall(r"\w+", self._name), key=len, default="")

    def fits(self, function: Function) -> bool:
        return self._closeness(function) > 0

    def choose(self, functions: list[Function]) -> set[Function]:
        """The one that fits best, with its clones and its inlined copies."""
        closeness = {function: self._closeness(function) for function in functions}
        best = max(closeness.values(), default=0)
        if not best:
            raise self._unknown(functions)
        found = {function for function in functions if closeness[function] == best}
        own = {f for f in found if f.kind != "inline"}
        inlined = {(bare_name(f.name), f.image) for f in found - own}
        distinct = {(lasting_name(f.name), f.image) for f in own or found}
        has_twins = len({(f.name, f.image, f.offset * (f.kind == "native")) for f in own}) > len(
            {(f.name, f.image) for f in own}
        )
        if (
            len(distinct) > 1
            or has_twins
            or len(inlined | {(bare_name(n), i) for n, i in distinct}) > 1
        ):
            raise UsageError(
                f"{self._text!r} could be several functions",
                remedy=f"give one of {_listed(_unique_names(found))}",
            )
        return found

    def _closeness(self, function: Function) -> int:
        if function.name == self._text:
            return 4 if is_part(function.name) or lasting_name(function.name) != self._text else 3
        if self._image and self._image not in (function.image.name, function.image.filename):
            return 0
        if self._image and self._name == f"{function.offset:#x}" and function.kind != "inline":
            return 4
        if self._word not in function.name:
            return 0
        if function.name == self._name:
            return 3
        bare = bare_name(function.name)
        name, full = _tight(self._name), _tight(lasting_name(function.name))
        if self._name == bare or name == full:
            closeness = 3
        elif bare.endswith((f"::{self._name}", f".{self._name}", f"/{self._name}")) or (
            "(" in name and full.endswith(f"::{name}") and bare.endswith(bare_name(self._name))
        ):
            closeness = 2
        else:
            return 0
        return 1 if is_part(function.name) else closeness

    def _unknown(self, functions: list[Function]) -> UsageError:
        names = {bare_name(function.name): None for function in functions}
        by_last = {re.split(r"::|\.", name)[-1]: name for name in names} | {n: n for n in names}
        own = bare_name(self._name) or self._name
        near = [by_last[name] for name in difflib.get_close_matches(own, by_last, 5)]
        near += [name for name in names if own.lower() in name.lower()][:5]
        remedy = "`ptcap report --inline --limit 0` lists those that did"
        return UnknownFunctionError(
            f"no function named {self._text!r} ran",
            remedy=f"the nearest are {_listed(dict.fromkeys(near))}" if near else remedy,
        )


def _tight(name: str) -> str:
    return "".join(name.split())


def _unique_names(functions: set[Function]) -> list[str]:
    names = set()
    for function in functions:
        twins = [other for other in functions if other.name == function.name]
        at_home = [o for o in twins if o.image.name == function.image.name]
        if len({other.image for other in at_home}) > 1:
            names.add(f"{function.image.filename}:{function.name}")
        elif sum(other.kind == "native" for other in at_home) > 1 and function.kind == "native":
            names.add(f"{function.image.name}:{function.offset:#x}")
        else:
            names.add(f"{function.image.name}:" * (len(twins) > len(at_home)) + function.name)
    return sorted(names)


def _listed(names: Iterable[str]) -> str:
    quoted = [*map(shlex.quote, names)]
    rest = len(quoted) - LISTED_CHOICES
    return ", ".join(quoted[:LISTED_CHOICES]) + f", and {rest:,} more" * (rest > 0)
