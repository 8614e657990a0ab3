"""What a command inherits from the calling process, less what Python's start-up has changed."""

from __future__ import annotations

import os
import resource
import signal
from collections.abc import Iterable, Mapping

from ptcap.capture.target import procfs
from ptcap.capture.target.launch import RT_SIGACTION, Command
from ptcap.errors import UsageError

Text = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_COERCED_LOCALES = (b"C.UTF-8", b"C.utf8", b"UTF-8")  # PEP 538
_IGNORED_BY_PYTHON = {signal.SIGPIPE, signal.SIGXFSZ}


def command(
    argv: Text | Iterable[Text],
    descriptors: dict[int, int],
    env: Mapping[str, str] | Mapping[bytes, bytes] | None = None,
    cwd: Text | None = None,
) -> Command:
    """Describe `argv` as the calling thread would start it."""
    parts = [argv] if isinstance(argv, str | bytes | os.PathLike) else argv
    arguments = [os.fsdecode(part) for part in parts]
    if not arguments or not arguments[0]:
        raise UsageError("there is no command to run", remedy="name one: ptcap run -- ./target")
    variables = _environment() if env is None else _encoded(env)
    if any("\0" in part for part in arguments):
        raise UsageError("an argument of the command holds a NUL character")
    directory = os.path.abspath(os.fsdecode(cwd or "."))
    if not os.path.isdir(directory):
        raise UsageError(f"the working directory {directory} does not exist")
    status = procfs.status(os.getpid())
    ignored = int(status["SigIgn"], 16) if "SigIgn" in status else _ask_for_ignored()
    return Command(
        argv=arguments,
        env=variables,
        cwd=directory,
        descriptors=descriptors,
        process_group=os.getpgrp(),
        umask=int(status["Umask"], 8) if "Umask" in status else _ask_for_umask(),
        affinity=os.sched_getaffinity(0),
        blocked_signals=set(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, ()))),
        ignored_signals={n for n in range(1, 65) if ignored >> n - 1 & 1} - _IGNORED_BY_PYTHON,
        open_file_limit=resource.getrlimit(resource.RLIMIT_NOFILE),
    )


def inheritable_descriptors(among: Iterable[int] | None = None) -> dict[int, int]:
    """The descriptors that an exec would pass on, each under its own number."""
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")) if among is None else among:
        try:
            if os.get_inheritable(descriptor):
                found[descriptor] = descriptor
        except OSError:
            continue
    return found


def _ask_for_ignored() -> int:
    """As SigIgn, which gVisor's /proc lacks. Python knows only what it has set itself."""
    import ctypes

    libc, action, ignored = ctypes.CDLL(None), (ctypes.c_ulong * 4)(), 0
    for number in range(1, 65):
        if not libc.syscall(RT_SIGACTION, number, None, action, 8) and action[0] == signal.SIG_IGN:
            ignored |= 1 << number - 1
    return ignored


def _ask_for_umask() -> int:
    """Reading it sets it, so a file that another thread makes meanwhile is private."""
    umask = os.umask(0o077)
    os.umask(umask)
    return umask


def _encoded(env: Mapping[str, str] | Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    variables = {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
    for name, value in variables.items():
        if not name or b"=" in name or b"\0" in name + value:
            raise UsageError(f"{os.fsdecode(name)!r} cannot be set as an environment variable")
    return variables


def _environment() -> dict[bytes, bytes]:
    variables = dict(os.environb)
    if variables.get(b"LC_CTYPE") in _COERCED_LOCALES:
        entries = procfs.read(os.getpid(), "environ").split(b"\0")
        original = {name: value for name, _, value in (entry.partition(b"=") for entry in entries)}
        if b"LC_CTYPE" in original:
            variables[b"LC_CTYPE"] = original[b"LC_CTYPE"]
        else:
            del variables[b"LC_CTYPE"]
    return variables
