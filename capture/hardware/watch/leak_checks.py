"""LeakSanitizer traces its own process as that exits, and fails if we already do."""

from __future__ import annotations

import contextlib
import os
import re

from ptcap.capture.target import procfs
from ptcap.elf.file import Elf
from ptcap.errors import FormatError

_RUNTIMES = (b"libasan.", b"liblsan.", b"libclang_rt.")
_TURNED_OFF = re.compile(rb"(?:^|\0)[AL]SAN_OPTIONS=[^\0]*\bdetect_leaks=(?:0|false|no)\b")
_PRELOADED = re.compile(rb"(?:^|\0)LD_PRELOAD=([^\0]*)")


def checks_for_leaks(pid: int) -> bool:
    """It can tell straight after an exec too, before any library is loaded."""
    with contextlib.suppress(OSError, FormatError):
        environment = procfs.read(pid, "environ")
        if _TURNED_OFF.search(environment):
            return False
        names = [os.path.basename(area.name) for area in procfs.executable_areas(pid)]
        if any(
            runtime in name
            for name in names + _PRELOADED.findall(environment)
            for runtime in _RUNTIMES
        ):
            return True
        program = Elf.open(f"/proc/{pid}/exe")
        exported = program.section(".dynstr")
        strings = bytes(program.contents(exported)) if exported else b""
        return any(sign in strings for sign in (b"__lsan_", *_RUNTIMES))
    return False
