"""What tells one file of code from all others, under any name and at any address."""

import os
import zlib
from pathlib import Path

from ptcap.elf.file import build_id_of
from ptcap.reader.files import Checksum, checksum_of, open_regular


def identity_of(build_id: str | None, checksum: Checksum) -> str:
    return f"{build_id}-{checksum.size}-{checksum.crc32}"


def identity_of_file(path: Path) -> str:
    """That which a session's copy of this ELF file would have."""
    with open_regular(path) as file:
        return identity_of(build_id_of(file.fileno()), checksum_of(path))


def salt_of(identity: str) -> int:
    """The 32 bits that stand for a file in the hash of an edge (decode/native/edge_hash.h)."""
    return zlib.crc32(os.fsencode(identity))
