"""Tells what kind of trace an input is, without using up a stream."""

from __future__ import annotations

import contextlib
import io
import mmap
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from ptcap.errors import FormatError, UsageError
from ptcap.reader.files import BLOCK, view_of
from ptcap.reader.model import PSB, Cpu
from ptcap.reader.perfdata.byte_source import (
    ByteSource,
    FileSource,
    StreamSource,
    UnpackedSource,
    unpacked,
)
from ptcap.reader.perfdata.file import FILE_HEADER, MAGIC, PIPE_HEADER, Input, other_format
from ptcap.reader.session import layout
from ptcap.units import format_size

MOST_BEFORE_PSB = 32 << 20
DESCRIPTION = "trace.json"  # as lldb names that of a bundle


class Recording(NamedTuple):
    """A perf.data, or something of which its reader will say what is wrong."""

    source: Input | ByteSource


class Bare(NamedTuple):
    name: str
    data: memoryview
    is_cut: bool = False


class Described(NamedTuple):
    """A JSON file that names traces and code."""

    path: Path


def named(argument: str) -> Input:
    """What a command's argument stands for."""
    if argument != "-":
        return argument
    if not sys.stdin or sys.stdin.isatty():
        raise UsageError("nothing is piped to standard input", remedy="name a file")
    return sys.stdin.buffer


def parse_cpu(model: str | None) -> Cpu | None:
    """As ptxed's --cpu."""
    if model is None:
        return None
    number = r"(0x[0-9a-f]{1,3}|[0-9]{1,3})"
    if not (match := re.fullmatch(rf"{number}/{number}(?:/{number})?", str(model).lower())):
        raise UsageError(
            f"{model!r} is not a CPU model",
            remedy="write FAMILY/MODEL, or FAMILY/MODEL/STEPPING, from /proc/cpuinfo: 6/85/4",
        )
    return Cpu("GenuineIntel", *(int(n, 16 if "x" in n else 10) for n in match.groups("0")))


def identify(
    source: Input, files: contextlib.ExitStack, is_meant_as_bare: bool = False
) -> Recording | Bare | Described:
    """`files` closes what is opened."""
    name, path = "the input", None
    packed: ByteSource
    if isinstance(source, str | os.PathLike):
        name, path = os.fspath(source), Path(source)
        for description in (path / DESCRIPTION, path / layout.EXPORTED):
            if os.path.isfile(description):
                return Described(description)
        try:
            file = files.enter_context(io.FileIO(path))
        except OSError:
            return Recording(source)
        packed = FileSource(file.fileno()) if path.is_file() else StreamSource(file.read)
    elif isinstance(source, bytes | bytearray | memoryview | mmap.mmap):
        packed = ByteSource(memoryview(source).cast("B"))
    elif isinstance(source, io.TextIOBase):
        return Recording(source)
    else:
        packed = StreamSource(source.read)

    data = unpacked(packed)
    start = bytes(data.read(0, FILE_HEADER.size))
    if not _is_perf_data(start) and not other_format(data):
        if _has_psb(data):
            return _bare(name, data, files)
        if path and data.size and start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{"):
            return Described(path)
        if is_meant_as_bare:
            raise FormatError(
                f"{name} is no Intel PT that can be read: it has no PSB packet"
                + f" in its first {format_size(MOST_BEFORE_PSB)}"
                * bool(data.read(MOST_BEFORE_PSB, 1)),
                remedy="give a longer piece of the trace; decoding can only begin at a PSB",
            )
    return Recording(data if packed.size is None else source)


def _is_perf_data(start: bytes) -> bool:
    """Also one whose magic is damaged, as its trace would pass for a bare one."""
    sizes = (size.to_bytes(8, "little") for size in (PIPE_HEADER.size, FILE_HEADER.size))
    return start[:4] == MAGIC[:4] or start[8:16] in sizes


def _has_psb(data: ByteSource) -> bool:
    for at in range(0, MOST_BEFORE_PSB, BLOCK):
        block = bytes(data.read(at, BLOCK + len(PSB)))
        if PSB in block or not block:
            return bool(block)
    return False


def _bare(name: str, data: ByteSource, files: contextlib.ExitStack) -> Bare:
    if data.size is not None:
        return Bare(name, data.view())
    import tempfile

    copy = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    data.begin_records()
    while block := data.read(copy.tell(), BLOCK):
        copy.write(block)
    copy.flush()
    return Bare(name, view_of(copy.fileno()), isinstance(data, UnpackedSource) and data.was_cut)
