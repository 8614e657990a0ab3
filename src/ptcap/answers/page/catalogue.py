"""The functions that a page names, each by a number."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ptcap.elf.short_names import CUT, shorten
from ptcap.text import printable

if TYPE_CHECKING:
    from ptcap.decode.model import Function, Image

NAME_WIDTH, BRIEF_WIDTH, FULL_WIDTH = 100, 28, 4000


class Catalogue:
    """Number 0 is the root of every tree."""

    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}
        self._images: dict[str, int] = {}
        self._rows: list[list[object]] = []
        self.number("all")

    def number(self, function: Function | str) -> int:
        """A name alone stands for what is no function, such as a stay in the kernel."""
        if isinstance(function, str):
            return self._add(function, function, "", "other")
        # Each process has a stub of its own for a Python function.
        key = function.kind, function[:2] if function.kind == "python" else function
        return self._add(key, function.name, function.image.filename, function.kind)

    def add(self, name: str, image: Image, kind: str) -> int:
        """A function that is known by its name, wherever it lies."""
        return self._add((name, image), name, image.filename, kind)

    def to_json(self) -> dict[str, object]:
        return {"images": [*map(printable, self._images)], "functions": self._rows}

    def _add(self, key: object, name: str, image: str, kind: str) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self._rows)
            mark = " (inlined)" * (kind == "inline")
            label, *others = (
                printable(shorten(name, width).removeprefix(CUT)[:FULL_WIDTH]) + mark
                for width in (NAME_WIDTH, BRIEF_WIDTH, FULL_WIDTH)
            )
            row = [self._images.setdefault(image, len(self._images)), kind, label]
            self._rows.append(row + [*others] * (others != [label, label]))
        return self._numbers[key]
