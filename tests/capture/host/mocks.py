"""Other machines, as files; and this one, with a system call taken away."""

import errno
from pathlib import Path

from tests.support import build

PERF_EVENT_OPEN, PTRACE = 298, 101


def denying(call, code=errno.EPERM):
    """A command prefix under which system call number `call` fails."""
    return [str(build("hardware/deny.c")), str(call), str(code)]


def mock_machine(monkeypatch, root, files):
    """Make ptcap read /proc and /sys from `files`, as a user with no capabilities."""
    defaults = {"proc/self/status": "Uid:\t1000\t1000\t1000\t1000\nCapEff:\t0\nSeccomp:\t0\n"}
    for name, text in (defaults | files).items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_text(f"{text}\n")
    monkeypatch.setattr("ptcap.capture.host.machine.ROOT", str(root))
    monkeypatch.delenv("SYSFS_PATH", raising=False)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
