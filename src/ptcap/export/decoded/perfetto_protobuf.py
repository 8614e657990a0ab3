"""Writes Perfetto's protobuf trace format: tracks, and the slices on them.

Field numbers are those of perfetto_trace.proto. All packets are in one sequence, whose names are
sent once and then given by number.
"""

from __future__ import annotations

from typing import BinaryIO

# TracePacket
_TIMESTAMP, _SEQUENCE, _EVENT, _INTERNED, _FLAGS, _TRACK = 8, 10, 11, 12, 13, 60
_STATE_CLEARED, _NEEDS_STATE = 1, 2
# TrackDescriptor, ProcessDescriptor and ThreadDescriptor
_UUID, _TRACK_NAME, _PROCESS, _THREAD = 1, 2, 3, 4
_PID, _TID, _THREAD_NAME, _PROCESS_NAME = 1, 2, 5, 6
# TrackEvent
_CATEGORY_ID, _ANNOTATION, _TYPE, _NAME_ID, _TRACK_UUID = 3, 4, 9, 10, 11
_BEGIN, _END, _INSTANT = 1, 2, 3
# DebugAnnotation
_KEY_ID, _BOOL, _UINT, _STRING = 1, 2, 3, 6
# InternedData
_CATEGORIES, _NAMES, _KEYS = 1, 2, 3

_WORD = (1 << 64) - 1


def _varint(value: int) -> bytes:
    if value < 0x80:
        return bytes((value,))
    digits = bytearray()
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return bytes(digits)


def _number(field: int, value: int) -> bytes:
    return _varint(field << 3) + _varint(value & _WORD)


def _block(field: int, body: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(body)) + body


_IN_SEQUENCE = _number(_SEQUENCE, 1) + _number(_FLAGS, _NEEDS_STATE)
_TIMESTAMP_TAG = _varint(_TIMESTAMP << 3)


class TraceWriter:
    """Tracks are numbers from `track`, `process` and `thread`. Times are nanoseconds."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._tracks = 0
        self._ids: dict[tuple[int, str], int] = {}
        self._packet(_number(_SEQUENCE, 1) + _number(_FLAGS, _STATE_CLEARED))

    def track(self, name: str) -> int:
        return self._describe(_block(_TRACK_NAME, name.encode()))

    def process(self, pid: int, name: str) -> int:
        fields = _number(_PID, pid) + _block(_PROCESS_NAME, name.encode())
        return self._describe(_block(_PROCESS, fields))

    def thread(self, pid: int, tid: int, name: str) -> int:
        fields = _number(_PID, pid) + _number(_TID, tid) + _block(_THREAD_NAME, name.encode())
        return self._describe(_block(_THREAD, fields))

    def beginning(self, track: int, name: str, category: str, **details: int | str) -> bytes:
        """An event, to give to `write` any number of times. So are `ending` and `instant`."""
        return self._event(_BEGIN, track, details) + self._label(name, category)

    def ending(self, track: int, **details: int | str) -> bytes:
        return self._event(_END, track, details)

    def instant(self, track: int, name: str, category: str, **details: int | str) -> bytes:
        return self._event(_INSTANT, track, details) + self._label(name, category)

    def write(self, time: int, event: bytes) -> None:
        self._packet(_TIMESTAMP_TAG + _varint(time) + _IN_SEQUENCE + _block(_EVENT, event))

    def _event(self, kind: int, track: int, details: dict[str, int | str]) -> bytes:
        event = _number(_TYPE, kind) + _number(_TRACK_UUID, track)
        for key, value in details.items():
            if isinstance(value, str):
                field = _block(_STRING, value.encode())
            else:
                field = _number(_BOOL if isinstance(value, bool) else _UINT, value)
            event += _block(_ANNOTATION, _number(_KEY_ID, self._id(_KEYS, key)) + field)
        return event

    def _label(self, name: str, category: str) -> bytes:
        name_id, category_id = self._id(_NAMES, name), self._id(_CATEGORIES, category)
        return _number(_NAME_ID, name_id) + _number(_CATEGORY_ID, category_id)

    def _id(self, table: int, text: str) -> int:
        if (table, text) not in self._ids:
            self._ids[table, text] = len(self._ids) + 1
            entry = _number(1, len(self._ids)) + _block(2, text.encode())
            self._packet(_IN_SEQUENCE + _block(_INTERNED, _block(table, entry)))
        return self._ids[table, text]

    def _describe(self, fields: bytes) -> int:
        self._tracks += 1
        self._packet(_IN_SEQUENCE + _block(_TRACK, _number(_UUID, self._tracks) + fields))
        return self._tracks

    def _packet(self, body: bytes) -> None:
        self._file.write(b"\x0a" + _varint(len(body)) + body)  # Trace.packet
