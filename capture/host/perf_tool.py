"""Finds a perf that runs, and learns what it can do by asking it."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
from typing import NamedTuple

from ptcap.errors import UnavailableError

_PATIENCE = 60  # seconds
_INSTALL = "install it (Debian: linux-perf; Ubuntu: linux-tools-$(uname -r); Fedora: perf)"


class Perf(NamedTuple):
    path: str
    options: frozenset[str]  # of `perf record`. Builds leave some out, so a version says little.

    def version(self) -> str:
        return _ask(self.path, "version").strip()


def environment() -> dict[str, str]:
    """Ours, less anything that would change what perf records or how it words its errors."""
    return {**os.environ, "PERF_CONFIG": os.devnull, "LC_ALL": "C", "DEBUGINFOD_URLS": ""}


def find_perf(name: str | None = None) -> Perf:
    """The perf at `name`, or on the PATH. Raises UnavailableError unless it can record."""
    path = shutil.which(name or "perf")
    if not path and name:
        raise UnavailableError(f"{name} is not a program", remedy="give --perf the path of perf")
    if not path:
        raise UnavailableError(
            "perf is not installed", remedy=f"{_INSTALL}, or pass --backend direct"
        )
    return _probe(os.path.abspath(path))


@functools.cache
def _probe(path: str) -> Perf:
    options = frozenset(_ask(path, "record", "--list-opts").split())
    if "--event" not in options:
        raise UnavailableError(f"{path} is not perf", remedy="give --perf the path of perf")
    if "--control" not in options:
        raise UnavailableError(
            f"{path} is too old: its `record` has no --control",
            remedy="install perf 5.10 or later, or pass --backend direct",
        )
    return Perf(path, options)


def _ask(path: str, *arguments: str) -> str:
    try:
        done = subprocess.run(
            [path, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment(),
            timeout=_PATIENCE,
            check=False,
        )
    except subprocess.TimeoutExpired:
        complaint = "it does not answer"
    except OSError as error:
        complaint = error.strerror or str(error)
    else:
        if "--event" in done.stdout or not done.returncode:  # --list-opts exits with 129
            return done.stdout
        lines = (done.stderr + done.stdout).strip().splitlines()
        complaint = lines[0].strip() if lines else f"exit status {done.returncode}"
    if _is_script(path):
        raise UnavailableError(
            f"{path} is a wrapper script that cannot run perf ({complaint})",
            remedy=f"install the perf for kernel {os.uname().release}, name any real one with "
            "--perf (look in /usr/lib/linux-tools*/), or pass --backend direct",
        )
    raise UnavailableError(
        f"{path} does not run ({complaint})", remedy="reinstall perf, or pass --backend direct"
    )


def _is_script(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(2) == b"#!"
    except OSError:
        return False
