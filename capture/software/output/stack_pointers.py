"""The files of stack pointers that go beside the streams. native/stacks.h says what is in them."""

from __future__ import annotations

from array import array
from pathlib import Path

from ptcap.reader.session import layout

_HEAD = 1 << 63


class PointerFiles:
    """A thread has one only if it took an irregular branch."""

    def __init__(self, directory: Path) -> None:
        self.size = 0
        self._directory = directory

    def append(self, tid: int, records: bytes) -> None:
        if not records:
            return
        path = self._directory / layout.TRACE / f"tid{tid}{layout.POINTERS}"
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(records)
        self.size += len(records)


def moved(records: bytes, start: int, place: int) -> bytes:
    """Those from the offset `start` on, for a file that has that byte at `place`."""
    words = array("Q", records)
    heads = [index for index, word in enumerate(words) if word >= _HEAD + start]
    for index in heads:
        words[index] += place - start
    return words[heads[0] :].tobytes() if heads else b""
