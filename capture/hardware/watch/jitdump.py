"""The jitdump files in which compilers log their code: see perf's jitdump-specification.txt."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator

from ptcap.capture.target.procfs import Area

_FILE_HEADER = struct.Struct("<4s4xI")  # magic, total_size
_RECORD = struct.Struct("<II8x")  # id, total_size
_CODE_LOAD = struct.Struct("<16xQQ8x")  # code_addr, code_size. A name and the code follow.
_MAGIC, _JIT_CODE_LOAD = b"DTiJ", 0


def is_marker(area: Area) -> bool:
    """A compiler maps the start of its log as code, only so that recorders learn of it."""
    return bool(re.search(rb"/jit-\d+\.dump$", area.name))


def code_loads(dump: bytes) -> Iterator[tuple[int, bytes]]:
    """The address and code of each function, up to where the log is cut or damaged."""
    if len(dump) < _FILE_HEADER.size or not dump.startswith(_MAGIC):
        return
    at = _FILE_HEADER.unpack_from(dump)[1]
    while at + _RECORD.size <= len(dump):
        kind, size = _RECORD.unpack_from(dump, at)
        body, at = dump[at + _RECORD.size : at + size], at + size
        if size < _RECORD.size or at > len(dump):
            return
        if kind == _JIT_CODE_LOAD and len(body) > _CODE_LOAD.size:
            address, code_size = _CODE_LOAD.unpack_from(body)
            yield address, body[_CODE_LOAD.size :].partition(b"\0")[2][:code_size]
