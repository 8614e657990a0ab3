"""Writing a file-mode perf.data from records, attrs and features that are bytes already."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

from ptcap.reader.attrs import ATTR_SIZE_VER0, Attr
from ptcap.reader.features import Feature
from ptcap.reader.files import Bytes
from ptcap.reader.perfdata import FILE_HEADER, MAGIC, SECTION

# These describe the container that the records came in.
_NOT_CARRIED = (Feature.AUXTRACE, Feature.DIR_FORMAT, Feature.COMPRESSED)


class SidebandWriter:
    """The attrs go last, since a pipe stream need not give them first."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("xb")
        self._file.seek(FILE_HEADER.size)

    def write(self, records: Bytes) -> None:
        self._file.write(records)

    def finish(self, attrs: Sequence[Attr], features: Mapping[int, bytes]) -> None:
        file = self._file
        data_size = file.tell() - FILE_HEADER.size
        kept = sorted(bit for bit in features if bit < 256 and bit not in _NOT_CARRIED)
        at = file.tell() + SECTION.size * len(kept)
        for bit in kept:
            file.write(SECTION.pack(at, len(features[bit])))
            at += len(features[bit])
        file.writelines(features[bit] for bit in kept)

        attr_size = max((len(attr.raw) for attr in attrs), default=ATTR_SIZE_VER0)
        entries = []
        for attr in attrs:
            ids = struct.pack(f"<{len(attr.ids)}Q", *attr.ids)
            entries.append((attr.raw, SECTION.pack(file.tell(), len(ids))))
            file.write(ids)
        attrs_at = file.tell()
        file.writelines(raw.ljust(attr_size, b"\0") + ids for raw, ids in entries)

        table = attr_size + SECTION.size, attrs_at, file.tell() - attrs_at
        bits = sum(1 << bit for bit in kept).to_bytes(32, "little")
        file.seek(0)
        file.write(
            FILE_HEADER.pack(MAGIC, FILE_HEADER.size, *table, FILE_HEADER.size, data_size, bits)
        )
        file.close()

    def close(self) -> None:
        """Give up an unfinished file."""
        with contextlib.suppress(OSError):
            self._file.close()
