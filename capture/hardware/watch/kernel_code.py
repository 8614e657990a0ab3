"""--kernel: where the kernel's code is, and a copy of it as it runs, patches included."""

from __future__ import annotations

import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ptcap.capture.backend import Findings
from ptcap.capture.host import machine
from ptcap.elf.file import ET_CORE, PF_R, PF_X, PT_LOAD, loaded_segments
from ptcap.elf.headers import HEADER, SEGMENT, file_header
from ptcap.reader.files import blocks_of
from ptcap.reader.problems import Problem
from ptcap.reader.session import layout

_MODULE_SYMBOL = re.compile(rb"^([0-9a-f]+) (.) \S+\t(\[.*\])$", re.MULTILINE)


class Text(NamedTuple):
    name: bytes  # as perf names the mapping
    start: int
    size: int


class Kernel:
    """The running kernel. `texts` is empty where its addresses are hidden from this user."""

    def __init__(self) -> None:
        self._symbols = _read("proc/kallsyms")
        start, end = self._address(b"_text"), self._address(b"_etext")
        self.texts = [Text(b"[kernel.kallsyms]_text", start, end - start)] if start < end else []
        if self.texts:
            self.texts += _module_texts(_read("proc/modules"), self._symbols)

    def save(self, directory: Path) -> Findings:
        """Copy its symbols and code into the session, or say why not."""
        if not self.texts:
            message = "the kernel hides its addresses from this user, so its code was not saved"
            return Findings([Problem("missing-kernel", message, remedy="record with sudo")])
        found = Findings()
        symbols, core = directory / layout.KALLSYMS, directory / layout.IMAGES / "kcore"
        try:
            core.parent.mkdir(exist_ok=True)
            with open(symbols, "wb", opener=_private) as file:
                file.write(self._symbols)
            found = Findings(kallsyms=symbols)
            self._copy_code(core)
            return found._replace(kcore=core)
        except OSError as error:
            core.unlink(missing_ok=True)
            message = f"the kernel's code could not be copied from /proc/kcore ({error.strerror})"
            remedy = "record with sudo, on a kernel with CONFIG_PROC_KCORE that is not locked down"
            return found._replace(problems=[Problem("missing-kernel", message, remedy=remedy)])

    def _address(self, name: bytes) -> int:
        line = re.search(rb"^([0-9a-f]+) \w %s$" % name, self._symbols, re.MULTILINE)
        return int(line[1], 16) if line else 0

    def _copy_code(self, path: Path) -> None:
        """Write a core file with one segment for each text that /proc/kcore has."""
        with open(os.path.join(machine.ROOT, "proc/kcore"), "rb", buffering=0) as kcore:
            parts = [
                (text, segment.offset + text.start - segment.vaddr)
                for segment in loaded_segments(kcore.fileno())
                for text in self.texts
                if 0 <= text.start - segment.vaddr <= segment.filesz - text.size
            ]
            with open(path, "wb", opener=_private) as file:
                file.write(_headers([text for text, _ in parts]))
                for text, offset in parts:
                    file.writelines(blocks_of(kcore.fileno(), offset, offset + text.size))


def _module_texts(modules: bytes, symbols: bytes) -> Iterator[Text]:
    """/proc/modules gives where a module's text starts, but the size of all its parts.

    From Linux 6.4 those lie apart. So a text ends where anything else begins.
    """
    rows = [line.split() for line in modules.splitlines()]
    claims = [Text(b"[%s]" % row[0], int(row[5], 16), int(row[1])) for row in rows]
    named = sorted((int(at, 16), kind, name) for at, kind, name in _MODULE_SYMBOL.findall(symbols))
    starts = sorted(claim.start for claim in claims)
    for name, start, size in claims:
        end = min([start + size, *starts[bisect_right(starts, start) :][:1]])
        within = named[bisect_left(named, (start,)) : bisect_left(named, (end,))]
        code = [at for at, kind, owner in within if owner == name and kind in b"tTwW"]
        end = next((at for at, _, _ in within if at > max(code[-1:] or [start])), end)
        yield Text(name, start, end - start)


def _headers(texts: list[Text]) -> bytes:
    headers = file_header(ET_CORE, segments=(HEADER.size, len(texts)))
    offset = HEADER.size + len(texts) * SEGMENT.size
    for _, start, size in texts:
        headers += SEGMENT.pack(PT_LOAD, PF_R | PF_X, offset, start, 0, size, size, 1)
        offset += size
    return headers


def _read(name: str) -> bytes:
    try:
        return Path(machine.ROOT, name).read_bytes()
    except OSError:
        return b""


def _private(path: str, flags: int) -> int:
    """Kernel addresses are for root's eyes."""
    return os.open(path, flags, 0o600)
