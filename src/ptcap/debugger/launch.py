"""Becomes the user's gdb, with the extension loaded."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ptcap.errors import PtcapError

OLDEST_GDB = 12

_INSTALL = "install gdb with its Python support, as by `apt install gdb`, or name one with --gdb"
_PROBE = "python import gdb.unwinder; print('ptcap', gdb.VERSION)"
# gdb may have any Python, so it is given one file, which imports nothing of ptcap's.
_LOAD = (
    "python import json, os, sys, types; exec(compile("
    "open(json.loads(os.environ['PTCAP_GDB'])['extension'], 'rb').read(), 'ptcap', 'exec'), "
    "vars(sys.modules.setdefault('ptcap_gdb', types.ModuleType('ptcap_gdb'))))"
)
# These come after the user's own ~/.gdbinit, and before anything of the session is read.
_GUARDS = (
    "set auto-load off",
    "set auto-connect-native-target off",  # or `run` would run a saved image
)


def find_gdb(name: str) -> str:
    """Its path. Raises PtcapError unless it can run the extension."""
    if not (path := shutil.which(name)):
        raise PtcapError(f"{name} was not found", remedy=_INSTALL)
    probe = [path, "-nx", "-batch", "-ex", _PROBE]
    done = subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    _, found, version = os.fsdecode(done.stdout).partition("ptcap ")
    if not found:
        reason = "".join(f": {line}" for line in os.fsdecode(done.stderr).splitlines()[-1:])
        raise PtcapError(f"{path} cannot run Python{reason}", remedy=_INSTALL)
    major = version.partition(".")[0].rpartition(" ")[2]
    if major.isdigit() and int(major) < OLDEST_GDB:
        raise PtcapError(
            f"{path} is version {version.strip()}, and ptcap needs {OLDEST_GDB} or newer",
            remedy="install a newer one, as conda-forge has, and name it with --gdb",
        )
    return path


def become_gdb(gdb: str, session: Path, start: dict[str, int], extra: Sequence[str]) -> NoReturn:
    """`start` chooses the process or the thread."""
    settings = {
        "extension": str(Path(__file__).with_name("extension.py")),
        "python": sys.executable,
        "session": str(session),
        "start": start,
    }
    guards = [word for command in _GUARDS for word in ("-iex", command)]
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    environment = {**os.environ, "PTCAP_GDB": json.dumps(settings)}
    os.execve(gdb, [gdb, "-q", *guards, "-ex", _LOAD, *extra], environment)
