"""The arguments and results that --values stored beside the trace. See docs/session-format.md."""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ptcap.reader._native import find_result, index_values
from ptcap.reader.files import open_regular, view_of
from ptcap.reader.session import layout

if TYPE_CHECKING:
    from pathlib import Path

    from ptcap.reader.session.directory import Session

FLOATS = {"f32": "<f", "f64": "<d"}
_SIGNED = {"i8": "<b", "i16": "<h", "i32": "<i", "i64": "<q"}
_UNSIGNED = {"u8": "<B", "u16": "<H", "u32": "<I", "u64": "<Q"}
TYPES = FLOATS | _SIGNED | _UNSIGNED | {"bool": "<?", "ptr": "<Q", "str": "<Q"}

RESULT, STRING_RESULT = 254, 255  # the ids of results. Lower ones are those of functions.
LONGEST_STRING = 255
KEY = struct.Struct("<Q")
HEAD = struct.Struct("<QBHBI")  # the key, flags, the size without the key, the id, and rsp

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


class Values(NamedTuple):
    """Those of one call. A string that could not be read is a Pointer, and the unknown is None."""

    arguments: list[Value]
    result: Value


class ThreadValues:
    """One thread's records."""

    def __init__(self, records: bytes | memoryview, watched: Sequence[Watched]) -> None:
        self._records, self._watched = records, watched
        pairs = [memoryview(index_values(records, n)).cast("Q") for n in range(len(self._watched))]
        self.keys = [own[::2] for own in pairs]  # of each function's entries, in order
        self._entries = [own[1::2] for own in pairs]

    def values(self, function: int, index: int) -> Values | None:
        """Of one of a function's entries. None if its record is damaged."""
        watched, at = self._watched[function], self._entries[function][index]
        try:
            body, arguments = self._body(at), []
            for name in watched.arguments:
                value, body = _take(name, body) if name else (None, body)
                arguments.append(value)
            return Values(arguments, self._result(watched.result, at))
        except (struct.error, KeyError):
            return None

    def _result(self, name: str | None, call: int) -> Value:
        """The record has rax, perhaps with its string, and then xmm0 if any result needs that."""
        if not name or (at := find_result(self._records, call)) < 0:
            return None
        has_string = HEAD.unpack_from(self._records, at)[3] == STRING_RESULT
        body = self._body(at)
        if name in FLOATS:
            body = _take("str" if has_string else "ptr", body)[1]
        return _take("ptr" if name == "str" and not has_string else name, body)[0]

    def _body(self, at: int) -> bytes:
        size = HEAD.unpack_from(self._records, at)[2]
        return bytes(self._records[at + HEAD.size : at + KEY.size + size])


def watched_in(session: Session) -> list[Watched]:
    """By their ids. Raises SessionError if the list is damaged."""
    path = _intact(session, layout.WATCHED)
    return layout.rows(Watched, layout.read_json(path), path)[:RESULT] if path else []


def thread_values(session: Session, tid: int, watched: Sequence[Watched]) -> ThreadValues:
    """Raises SessionError if its file is damaged."""
    if not (path := _intact(session, f"{layout.TRACE}/tid{tid}{layout.VALUES}")):
        return ThreadValues(b"", watched)
    try:
        with open_regular(path) as file:
            return ThreadValues(view_of(file.fileno()), watched)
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
