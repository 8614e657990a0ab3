"""The arguments and results that --values stored beside the trace.

This is part of the session format. values.json lists the functions, each as a `Watched`, and may
add `places`: where each argument lay, such as `rdi` or `rsp+8`. A function's id is its index.

A thread's .values file has a record for each time that such a function's first instruction ran,
and for each result that was seen, in order. Its fields take these many bytes:

    8       in a software trace, the next packet's offset in the stream; on hardware, the time
    1       0xC0, and 1 if a jump led here from a recorded call, whose result this call gives too
    2       the size of the record, less 8
    1       the function's id; for a result 254, or 255 if rax is followed by its string
    4       the low 32 bits of rsp. A result belongs to the last call that had the same.
    8 each  the arguments that have a type; or rax, and then xmm0 if any result is floating point

A string's address is followed by 16 bits of length, 16 that say how it ends (0 whole, 1 longer,
2 unreadable), and its bytes, padded to a multiple of 4.

The software backend packs these records into the blocks of a .packed-values file. A block starts
with 32 bits each for its size after this head and for its records' plain size, and a signed 64 each
for a base, and the least and the most of its offsets. A record below the least does not count. A
packed record is its id; the step from the last offset, or from the base; and its other bytes as
64-bit words, each XORed with the last word in the block that had the same id modulo 16 and the same
index modulo 32. These numbers lose their high zero bytes, and before each two comes a byte with
their sizes, the first in its low half.
"""

from __future__ import annotations

import os
import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from ptcap.reader._native import find_result, index_values, unpack_values
from ptcap.reader.files import open_regular, view_of
from ptcap.reader.session import layout
from ptcap.text import printable

if TYPE_CHECKING:
    from pathlib import Path

    from ptcap.reader.session.directory import Session

FLOATS = {"f32": "<f", "f64": "<d"}
_SIGNED = {"i8": "<b", "i16": "<h", "i32": "<i", "i64": "<q"}
_UNSIGNED = {"u8": "<B", "u16": "<H", "u32": "<I", "u64": "<Q"}
TYPES = FLOATS | _SIGNED | _UNSIGNED | {"bool": "<?", "ptr": "<Q", "str": "<Q"}

RESULT, STRING_RESULT = 254, 255  # the ids of results. Lower ones are those of functions.
LONGEST_STRING = 255
SAME_FRAME = 1  # among the flags: a recorded call jumped to this one
KEY = struct.Struct("<Q")
HEAD = struct.Struct("<QBHBI")  # the key, flags, the size without the key, the id, and rsp
BLOCK = struct.Struct("<IIqqq")
LAST_KEY = 1 << 64

_REMEMBERED = 4  # blocks
_NOT_YET = -2
_KIND = 0xC0
_STRING = struct.Struct("<HH")
_WHOLE, _LONGER, _UNREADABLE = range(3)


class Watched(NamedTuple):
    """A function that starts at `offset` of `file`. What is not recorded has None for its type."""

    function: str
    file: str
    offset: int
    arguments: list[str | None]
    result: str | None
    places: list[str | None] | None = None  # of the arguments: a register, or like `rsp+8`


def pack_entry(number: int, rsp: int, body: bytes) -> bytes:
    """A record, but for its key."""
    size = HEAD.size - KEY.size + len(body)
    head = HEAD.pack(0, _KIND, size, number, rsp & 0xFFFFFFFF)
    return head[KEY.size :] + body


def pack_string(memory: bytes) -> bytes:
    """`memory` is what could be read there, of one byte more than the longest string."""
    text, end, _ = memory.partition(b"\0")
    ending = _WHOLE if end else _LONGER if len(text) > LONGEST_STRING else _UNREADABLE
    text = text[:LONGEST_STRING]
    return _STRING.pack(len(text), ending) + text + bytes(-len(text) % 4)


class Pointer(int):
    """An address."""

    def __repr__(self) -> str:
        return hex(self)


class CutString(str):
    """The start of a string that is longer, or whose rest could not be read."""

    __slots__ = ()


Value = int | float | bool | str | None


def value_text(value: object) -> str:
    """For people. A recorded string is only ever text."""
    if isinstance(value, str):
        text = printable(value.replace("\\", "\\\\").replace('"', '\\"'))
        return f'"{text}"' + "..." * isinstance(value, CutString)
    return "?" if value is None else repr(value).lower()


class Values(NamedTuple):
    """Those of one call. A string that could not be read is a Pointer, and the unknown is None."""

    arguments: list[Value]
    result: Value


class Place(NamedTuple):
    """Where a record lies."""

    block: int
    offset: int


class Block(NamedTuple):
    """struct block_head, of native/packed_values.h, after the offset of what follows it."""

    at: int
    size: int
    plain_size: int
    base: int
    least: int
    most: int


def blocks_in(file: BinaryIO) -> Iterator[Block]:
    """The file stands at the start of each one's records as it is given."""
    while len(head := file.read(BLOCK.size)) == BLOCK.size:
        yield (block := Block(file.tell(), *BLOCK.unpack(head)))
        file.seek(block.at + block.size)


class ThreadValues:
    """One thread's records. A packed file is read a block at a time, and a plain one is one."""

    def __init__(self, path: Path | None, watched: Sequence[Watched]) -> None:
        self._path, self._watched = path, watched
        self._blocks = [_PLAIN] if path else []
        if path and path.suffix == layout.PACKED_VALUES:
            with _opened(path) as file:
                self._blocks = [*blocks_in(file)]
        self.blocks = len(self._blocks)
        self.records = lru_cache(_REMEMBERED)(self._records)
        self._pairs = lru_cache(_REMEMBERED * len(watched))(self._keys_and_offsets)

    def calls(self, function: int, after: int = -1, until: int = LAST_KEY) -> list[Place]:
        """A function's entries whose keys are in that range, in order."""
        places: list[Place] = []
        for block in range(bisect_right(self._blocks, after, key=lambda b: b.most), self.blocks):
            if self._blocks[block].least > until:
                break
            keys, offsets = self._pairs(block, function)
            found = offsets[bisect_right(keys, after) : bisect_right(keys, until)]
            places += (Place(block, offset) for offset in found)
        return places

    def newest_calls(self, functions: Sequence[int]) -> Iterator[tuple[Place, int]]:
        """The entries of these functions, each with its function, from the last one back."""
        for block in reversed(range(self.blocks)):
            entries = [(at, number) for number in functions for at in self._pairs(block, number)[1]]
            yield from ((Place(block, at), number) for at, number in sorted(entries, reverse=True))

    def last_call(self, function: int) -> Place | None:
        for block in reversed(range(self.blocks)):
            if offsets := self._pairs(block, function)[1]:
                return Place(block, offsets[-1])
        return None

    def values(self, function: int, call: Place) -> Values | None:
        """Of one of a function's entries. None if its record is damaged."""
        watched = self._watched[function]
        try:
            body, arguments = self.body(call), []
            for name in watched.arguments:
                value, body = _take(name, body) if name else (None, body)
                arguments.append(value)
            return Values(arguments, self._result(watched.result, call))
        except (struct.error, KeyError):
            return None

    def words(self, function: int, call: Place) -> list[int | None]:
        """Of a sound entry: the whole word that held each argument, and then rax as it returned."""
        body, words = self.body(call), list[int | None]()
        for name in self._watched[function].arguments:
            words.append(KEY.unpack_from(body)[0] if name else None)
            body = _take(name, body)[1] if name else body
        result = self._place_of_result(call) if self._watched[function].result else None
        return [*words, result and KEY.unpack_from(self.body(result))[0]]

    def _result(self, name: str | None, call: Place) -> Value:
        """The record has rax, perhaps with its string, and then xmm0 if any result needs that."""
        if not name or not (place := self._place_of_result(call)):
            return None
        has_string = self._head(place)[3] == STRING_RESULT
        body = self.body(place)
        if name in FLOATS:
            body = _take("str" if has_string else "ptr", body)[1]
        return _take("ptr" if name == "str" and not has_string else name, body)[0]

    def _place_of_result(self, call: Place) -> Place | None:
        _, _, size, _, frame = self._head(call)
        start = call.offset + KEY.size + size
        for block in range(call.block, self.blocks):
            if (at := find_result(self.records(block), start, frame)) != _NOT_YET:
                return Place(block, at) if at >= 0 else None
            start = 0
        return None

    def _head(self, place: Place) -> tuple[int, ...]:
        return HEAD.unpack_from(self.records(place.block), place.offset)

    def body(self, place: Place) -> bytes:
        end = place.offset + KEY.size + self._head(place)[2]
        return bytes(self.records(place.block)[place.offset + HEAD.size : end])

    def _records(self, number: int) -> bytes | memoryview:
        assert self._path
        with _opened(self._path) as file:
            if (block := self._blocks[number]) is _PLAIN:
                return view_of(file.fileno())
            packed = bytes(view_of(file.fileno())[block.at : block.at + block.size])
        return unpack_values(packed, block.plain_size, block.base, block.least)

    def _keys_and_offsets(self, block: int, function: int) -> tuple[memoryview, memoryview]:
        pairs = memoryview(index_values(self.records(block), function)).cast("Q")
        return pairs[::2], pairs[1::2]


_PLAIN = Block(0, 0, 0, 0, 0, LAST_KEY)


def watched_in(session: Session) -> list[Watched]:
    """By their ids. Raises SessionError if the list is damaged."""
    path = _intact(session, layout.WATCHED)
    return layout.rows(Watched, layout.read_json(path), path)[:RESULT] if path else []


def thread_values(session: Session, tid: int, watched: Sequence[Watched]) -> ThreadValues:
    """Raises SessionError if its file is damaged."""
    stem = f"{layout.TRACE}/tid{tid}"
    path = _intact(session, stem + layout.PACKED_VALUES) or _intact(session, stem + layout.VALUES)
    return ThreadValues(path, watched)


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with open_regular(path) as file:
            yield file
    except OSError as error:
        raise layout.unreadable(path, error) from None


def _intact(session: Session, name: str) -> Path | None:
    if name not in session.checksums.names:
        return None
    if problem := session.checksums.damage_to(name):
        raise layout.damaged(session.path, problem.message)
    return session.file(name)


def _take(name: str, body: bytes) -> tuple[Value, bytes]:
    """The first value, and what follows it."""
    (value,) = struct.unpack_from(TYPES[name], body)
    if name != "str":
        return Pointer(value) if name == "ptr" else value, body[8:]
    length, ending = _STRING.unpack_from(body, 8)
    body = body[8 + _STRING.size :]
    text, rest = os.fsdecode(body[:length]), body[length + -length % 4 :]
    if ending == _WHOLE:
        return text, rest
    return CutString(text) if text else Pointer(value), rest
