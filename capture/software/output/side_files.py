"""The files that go beside the streams: stack pointers (native/stacks.h) and values (values.h)."""

from __future__ import annotations

import io
from array import array
from pathlib import Path
from typing import NamedTuple

from ptcap.reader.session import layout

_HEAD = 1 << 63


class Beside(NamedTuple):
    """The records that go with some packets. They name offsets in the stream."""

    pointers: bytes
    values: bytes

    def moved(self, start: int, place: int) -> Beside:
        """Those from the PSB at `start` on, for a file that has that byte at `place`."""
        words = array("Q", self.pointers)
        heads = [index for index, word in enumerate(words) if word >= _HEAD + start]
        for index in heads:
            words[index] += place - start
        pointers = words[heads[0] :].tobytes() if heads else b""
        return Beside(pointers, self.values and _moved_values(self.values, start, place))


class SideFiles:
    """A thread has one only if there is something to put in it."""

    def __init__(self, directory: Path) -> None:
        self.size = 0
        self._directory = directory

    def append(self, tid: int, records: Beside) -> None:
        if records.pointers:
            self._append(f"tid{tid}{layout.POINTERS}", records.pointers)
        if records.values:
            self._append(f"tid{tid}{layout.PACKED_VALUES}", records.values)

    def _append(self, name: str, records: bytes) -> None:
        path = self._directory / layout.TRACE / name
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(records)
        self.size += len(records)


def _moved_values(blocks: bytes, start: int, place: int) -> bytes:
    from ptcap.reader.session.values import BLOCK, blocks_in

    moved, shift = bytearray(), place - start
    for at, size, plain_size, base, least, most in blocks_in(io.BytesIO(blocks)):
        if most > start:
            keys = base + shift, max(least, start + 1) + shift, most + shift
            moved += BLOCK.pack(size, plain_size, *keys) + blocks[at : at + size]
    return bytes(moved)
