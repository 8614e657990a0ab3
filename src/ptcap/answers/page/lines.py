"""The instructions that each function ran on each line of its source, and those lines' text."""

from __future__ import annotations

import os
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from iced_x86 import Decoder

from ptcap.decode.model import Function, InlinedFunction
from ptcap.reader.files import open_regular
from ptcap.text import printable

if TYPE_CHECKING:
    from ptcap.answers.coverage import Coverage
    from ptcap.decode.image_files import ImageFile
    from ptcap.elf.source_lines import SourceLine

# Debug information can name any file, and the page is for sending, so only these are quoted.
SUFFIXES = {".c", ".h", ".cc", ".cpp", ".cxx", ".c++", ".hh", ".hpp", ".hxx", ".tcc", ".ipp"}
SUFFIXES |= {".inc", ".inl", ".def", ".s", ".asm", ".rs", ".go", ".zig", ".d", ".f", ".f90", ".y"}
LARGEST_SOURCE = 32 << 20
LINE_WIDTH = 300
CONTEXT = 2  # lines on each side of one that ran

Lines = dict[Function, Counter["SourceLine"]]


def count_lines(files: Iterable[ImageFile], functions: list[Function], ran: Coverage) -> Lines:
    """An inlined instruction also counts for each call around it, on the line of that call."""
    lines: Lines = defaultdict(Counter)
    for file in files:
        own = [f for f in functions if f.image == file.image and f.kind == "native" and f.size]
        own.sort(key=lambda function: function.offset)
        starts = [function.offset for function in own]
        for offset, count in _executions(file, ran):
            index, address = bisect_right(starts, offset) - 1, file.address_of(offset)
            if index < 0 or offset >= starts[index] + own[index].size or address is None:
                continue
            line = file.line_at(address)
            for call in reversed(file.inlined_at(address)[0]):
                if line:
                    lines[InlinedFunction(call.name, file.image, 0, 0)][line] += count
                line = call.call_site
            if line:
                lines[own[index]][line] += count
    return lines


def _executions(file: ImageFile, ran: Coverage) -> Iterator[tuple[int, int]]:
    """Each instruction's offset, and how often it ran."""
    counts: dict[int, int] = defaultdict(int)
    bits = 64 if file.elf.wide else 32
    for (image, offset, size, _), count in ran.blocks.items():
        if image == file.image:
            for instruction in Decoder(bits, file.elf.data[offset : offset + size], ip=offset):
                counts[instruction.ip] += count
    return iter(sorted(counts.items()))


def quote(path: str, numbers: set[int], recorded: float) -> dict[int, str] | str:
    """These lines of a source file and those around them, or else why they cannot be given."""
    if not os.path.isabs(path) or not os.path.isfile(path):
        return "the file was not found"
    suffix = os.path.splitext(real := os.path.realpath(path))[1].lower()
    if suffix not in SUFFIXES and (suffix or "/include/c++/" not in real):
        return "its name is not that of a source file"
    try:
        with open_regular(real) as file:
            if os.fstat(file.fileno()).st_mtime > recorded:
                return "the file has changed since the recording"
            text = file.read(LARGEST_SOURCE).decode(errors="surrogateescape").split("\n")
    except OSError as error:
        return f"the file could not be read: {error.strerror}"
    if max(numbers) > len(text):
        return "the file is too short to be the one that was compiled"
    wanted = {n + step for n in numbers for step in range(-CONTEXT, CONTEXT + 1)}
    return {
        n: printable(text[n - 1].rstrip().expandtabs(4)[:LINE_WIDTH])
        for n in wanted
        if 0 < n <= len(text)
    }
