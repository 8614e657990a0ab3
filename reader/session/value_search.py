"""Finds the recorded calls that took or returned a value, without reading all the others."""

from __future__ import annotations

import contextlib
import os
import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from ptcap.reader._native import index_values
from ptcap.reader.session.values import (
    HEAD,
    RESULT,
    SAME_FRAME,
    STRING_RESULT,
    TYPES,
    Place,
    ThreadValues,
    Value,
    Values,
    Watched,
)

Sought = int | float | str


class Found(NamedTuple):
    function: int
    place: Place
    key: int
    values: Values
    took: bool
    returned: bool


class ValueSearch:
    def __init__(self, recorded: ThreadValues, watched: Sequence[Watched], value: Sought) -> None:
        self._recorded, self._watched, self._value = recorded, watched, value
        self._starts = lru_cache(2)(self._find_starts)
        types = {name for each in watched for name in (*each.arguments, each.result) if name}
        self._forms = {name: form for name in types if (form := _form(name, value)) is not None}

    def newest_first(self) -> Iterator[Found]:
        """In order of the record that holds the value."""
        seen: set[Place] = set()
        for holder in self._holders():
            is_result = self._head(holder)[3] >= RESULT
            for call in self._calls_ending_at(holder) if is_result else [holder]:
                if call not in seen and (found := self._check(call)):
                    seen.add(call)
                    yield found

    def _holders(self) -> Iterator[Place]:
        """The records among whose bytes the value's are."""
        for block in reversed(range(self._recorded.blocks)):
            records = bytes(self._recorded.records(block))
            forms = [form for form in set(self._forms.values()) if form in records]
            starts = self._starts(block) if forms else []
            last = {form: records.rfind(form) for form in forms}
            while starts and (at := max(last.values())) >= 0:
                start = starts[max(bisect_right(starts, at) - 1, 0)]
                yield Place(block, start)
                for form in (form for form in forms if last[form] >= min(start, at)):
                    last[form] = records.rfind(form, 0, min(start, at))

    def _find_starts(self, block: int) -> list[int]:
        records = self._recorded.records(block)
        ids = [*range(len(self._watched)), RESULT, STRING_RESULT]
        each = (memoryview(index_values(records, n)).cast("Q")[1::2] for n in ids)
        return sorted(start for starts in each for start in starts)

    def _calls_ending_at(self, result: Place) -> Iterator[Place]:
        """The last call in its frame, and those that only jumped to that one."""
        frame = self._head(result)[4]
        word = struct.pack("<I", frame)
        for block in reversed(range(result.block + 1)):
            records = self._recorded.records(block)
            end = result.offset if block == result.block else len(records)
            for at in self._with_frame(block, word, end):
                _, flags, _, number, _ = self._head(place := Place(block, at))
                if number >= RESULT:
                    return
                yield place
                if not flags & SAME_FRAME:
                    return

    def _with_frame(self, block: int, word: bytes, end: int) -> Iterator[int]:
        records, starts = self._recorded.records(block), self._starts(block)
        for index in reversed(range(bisect_right(starts, end - 1))):
            if records[starts[index] + HEAD.size - len(word) : starts[index] + HEAD.size] == word:
                yield starts[index]

    def _check(self, call: Place) -> Found | None:
        key, _, _, number, _ = self._head(call)
        if not (values := self._recorded.values(number, call)):
            return None
        watched = self._watched[number]
        types, held = [*watched.arguments, watched.result], [*values.arguments, values.result]
        # A string stands in the place of its address, which only the word has.
        words = self._recorded.words(number, call)
        *taken, returned = (
            self._is_it(name, value) or (name == "str" and word == self._value)
            for name, value, word in zip(types, held, words, strict=True)
        )
        took = any(taken)
        return Found(number, call, key, values, took, returned) if took or returned else None

    def _is_it(self, name: str | None, value: Value) -> bool:
        if name not in self._forms or value is None:
            return False
        is_same_kind = isinstance(value, str) == isinstance(self._value, str)
        return is_same_kind and _form(name, value) == self._forms[name]

    def _head(self, place: Place) -> tuple[int, ...]:
        return HEAD.unpack_from(self._recorded.records(place.block), place.offset)


def _form(name: str, value: Sought) -> bytes | None:
    """The bytes of a value of that type, if it can be one."""
    if isinstance(value, str):
        return os.fsencode(value) or b"\0" if name == "str" else None
    if name == "bool" and value not in (0, 1):
        return None
    if isinstance(value, int) and name in ("i64", "ptr", "str"):
        return struct.pack("<Q", value % 2**64) if -(2**63) <= value < 2**64 else None
    with contextlib.suppress(struct.error, OverflowError, KeyError):
        return struct.pack(TYPES[name], value)
    return None
