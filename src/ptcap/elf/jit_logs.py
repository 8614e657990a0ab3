"""The logs in which compilers name the code that they generate: perf maps and jitdump files.

perf's jit-interface.txt and jitdump-specification.txt define them.
"""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

_MAP_LINE = rb"(?m)^(?:0x)?([0-9a-fA-F]{1,16}) +(?:0x)?([0-9a-fA-F]{1,16}) +(.+)$"
_FILE_HEADER = struct.Struct("<4s4xI")  # magic, total_size
_RECORD = struct.Struct("<II8x")  # id, total_size
_CODE_LOAD = struct.Struct("<16xQQQ")  # code_addr, code_size, code_index. A name and code follow.
_CODE_MOVE = struct.Struct("<24xQ8xQ")  # new_code_addr, code_index
_MAGIC, _JIT_CODE_LOAD, _JIT_CODE_MOVE = b"DTiJ", 0, 1


class Logged(NamedTuple):
    """A function. `position` is how long the log was once it had been written."""

    position: int
    address: int
    size: int
    name: str
    code: bytes = b""  # which only a jitdump has

    @property
    def end(self) -> int:
        return self.address + self.size


def is_jitdump(filename: str) -> bool:
    """A compiler maps the start of its jitdump as code, only so that recorders learn of it."""
    return "/jit-" in filename and bool(re.search(r"/jit-\d+\.dump( \(deleted\))?$", filename))


def read_perf_map(text: bytes) -> Iterator[Logged]:
    for line in re.finditer(_MAP_LINE, text):
        if size := int(line[2], 16):
            yield Logged(line.end(), int(line[1], 16), size, os.fsdecode(line[3]))


def read_jitdump(dump: bytes) -> Iterator[Logged]:
    """Each function as it was loaded or moved, up to where the log is cut or damaged."""
    if len(dump) < _FILE_HEADER.size or not dump.startswith(_MAGIC):
        return
    at, loaded = _FILE_HEADER.unpack_from(dump)[1], {}
    while at + _RECORD.size <= len(dump):
        kind, size = _RECORD.unpack_from(dump, at)
        body, at = dump[at + _RECORD.size : at + size], at + size
        if size < _RECORD.size or at > len(dump):
            return
        if kind == _JIT_CODE_LOAD and len(body) > _CODE_LOAD.size:
            address, size, index = _CODE_LOAD.unpack_from(body)
            name, _, code = body[_CODE_LOAD.size :].partition(b"\0")
            if code := code[:size]:
                loaded[index] = Logged(at, address, len(code), os.fsdecode(name), code)
                yield loaded[index]
        elif kind == _JIT_CODE_MOVE and len(body) >= _CODE_MOVE.size:
            address, index = _CODE_MOVE.unpack_from(body)
            if index in loaded:
                yield loaded[index]._replace(position=at, address=address)
