"""The blocks that ran, in version 2 of DynamoRIO's drcov format.

It has one module for each ELF file that ran, over all processes and sessions, and each block once.
"""

from __future__ import annotations

import os
import re
import struct
from collections import Counter, defaultdict
from typing import NamedTuple

from ptcap import decode
from ptcap.decode import Coverage, Image, ImageFile, Span
from ptcap.errors import SessionError
from ptcap.export._exporter import Request
from ptcap.export.decoded import decoding
from ptcap.reader.session.directory import Session
from ptcap.text import printable

PAGE = 4096

_BLOCK = struct.Struct("<IHH")  # bb_entry_t: start, size, mod_id
# Readers split a row at a comma and a space, and take a backslash for a slash.
_SEPARATOR = re.compile(r",(?= )|\\")


class _Module(NamedTuple):
    """`blocks` are offsets from `base`, with sizes."""

    base: int
    end: int
    entry: int
    path: str
    blocks: list[tuple[int, int]]


def write(request: Request) -> str:
    spans: dict[Image, set[Span]] = defaultdict(set)
    homes: dict[Image, Session] = {}
    total = Coverage()
    for session in request.sessions:
        coverage = decoding.coverage_of(request, session)
        total.update(coverage)
        for span in coverage.blocks:
            spans[span.image].add(span)
            homes.setdefault(span.image, session)
    files = {image: decode.open_image(session, image) for image, session in homes.items()}
    modules = sorted(_module(homes[i], file, spans[i]) for i, file in files.items() if file)
    if not modules:
        where = decoding.listed(str(session.path) for session in request.sessions)
        raise SessionError(
            f"none of the code that ran in {where} is from an ELF file",
            remedy="`ptcap info` says what was not saved",
        )

    header = [
        "DRCOV VERSION: 2",
        "DRCOV FLAVOR: ptcap",
        f"Module Table: version 2, count {len(modules)}",
        "Columns: id, base, end, entry, path",
        *(
            f"{number:3}, {m.base:#018x}, {m.end:#018x}, {m.entry:#018x}, {m.path}"
            for number, m in enumerate(modules)
        ),
        f"BB Table: {sum(len(module.blocks) for module in modules)} bbs",
    ]
    with request.path.open("wb") as output:
        output.writelines(f"{line}\n".encode() for line in header)
        for number, module in enumerate(modules):
            output.writelines(_BLOCK.pack(*block, number) for block in module.blocks)

    if others := [image.filename for image, file in files.items() if not file]:
        request.notes.append(f"code that is in no ELF file is left out: {decoding.listed(others)}")
    names = Counter(os.path.basename(module.path) for module in modules)
    if shared := [name for name, count in names.items() if count > 1]:
        request.notes.append(
            f"different files ran under one name, and Lighthouse mixes them up: "
            f"{decoding.listed(shared)}"
        )
    decoding.note_unseen(request, total.gaps)
    return f"# in IDA or Binary Ninja, with Lighthouse: Code coverage file, {request.quoted()}"


def _module(session: Session, file: ImageFile, spans: set[Span]) -> _Module:
    """Its addresses are those of the first process to map it."""
    elf = file.elf
    first = min((segment.vaddr for segment in elf.segments), default=0) // PAGE * PAGE
    end = max((segment.vaddr + segment.memsz for segment in elf.segments), default=0)
    bias = next(
        (
            mapping.addr - mapping.image_offset - (segment.vaddr - segment.offset)
            for mapping in session.mappings
            if mapping.image == file.path and mapping.executable
            for segment in elf.segments
            if -mapping.len < mapping.image_offset - segment.offset < segment.filesz
        ),
        0,
    )
    blocks = {
        (address - first, span.size)
        for span in spans
        if (address := file.address_of(span.offset)) is not None and address - first < 1 << 32
    }
    path = _SEPARATOR.sub(lambda match: f"%{ord(match[0]):02X}", printable(file.image.filename))
    return _Module(first + bias, end + bias, elf.entry and elf.entry + bias, path, sorted(blocks))
