"""Forks the child that becomes the target, in the state that the caller would have given it."""

import _socket as socket  # as in channel.py
import errno
import fcntl
import functools
import os
import resource
import signal
from collections.abc import Iterable
from contextlib import closing, nullcontext
from typing import Any, NamedTuple, NoReturn

from ptcap.capture.target import repeatable
from ptcap.errors import LaunchError

_SIGNALS = frozenset(range(1, 65)) - {signal.SIGKILL, signal.SIGSTOP}
RT_SIGACTION = 13


class Command(NamedTuple):
    """A command, and all that it inherits from the caller rather than from the supervisor."""

    argv: list[str]
    env: dict[bytes, bytes]
    cwd: str
    descriptors: dict[int, int]  # the target's number -> ours
    process_group: int
    umask: int
    affinity: set[int]
    blocked_signals: set[int]
    ignored_signals: set[int]
    open_file_limit: tuple[int, int]
    is_repeatable: bool = False


class Launch:
    """A child that is ready to exec `command`, and waits for `proceed`."""

    def __init__(self, command: Command) -> None:
        self._command = command
        self._socket, theirs = socket.socketpair()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        _set_mask(_SIGNALS)
        try:
            with repeatable.fixed_addresses() if command.is_repeatable else nullcontext():
                self.pid = os.fork()
                if not self.pid:
                    self._socket.close()
                    _become(command, theirs.fileno())
        finally:
            _set_mask(mask)
            theirs.close()

    def proceed(self) -> None:
        self._socket.send(b"!", socket.MSG_NOSIGNAL)

    def check(self) -> None:
        """Wait for the exec, and raise LaunchError if it failed."""
        with closing(self._socket):
            report = self._socket.recv(16)
        if report:
            raise _explain(self._command, int(report))

    def close(self) -> None:
        self._socket.close()


def find_executable(command: Command) -> str | None:
    """The file that the command names, as a shell would find it."""
    name = command.argv[0]
    if "/" in name:
        return os.path.join(command.cwd, name)
    import shutil

    path = os.get_exec_path({"PATH": os.fsdecode(command.env.get(b"PATH", os.defpath.encode()))})
    return shutil.which(name, path=":".join(os.path.join(command.cwd, part) for part in path))


def _become(command: Command, channel: int) -> NoReturn:
    try:
        if not os.read(channel, 1):
            os._exit(1)
        floor = max([2, *command.descriptors]) + 1
        channel = fcntl.fcntl(channel, fcntl.F_DUPFD_CLOEXEC, floor)
        _install(command.descriptors, floor)
        os.chdir(command.cwd)
        os.umask(command.umask)
        resource.setrlimit(resource.RLIMIT_NOFILE, command.open_file_limit)
        for number in _SIGNALS:
            # SIG_IGN is 1 and SIG_DFL 0. glibc's wrapper would refuse its own two signals.
            action = bytes([number in command.ignored_signals]) + bytes(31)
            _libc().syscall(RT_SIGACTION, number, action, None, 8)
        if command.process_group:
            os.setpgid(0, command.process_group)
        _set_mask(command.blocked_signals)
        _exec(command)
    except OSError as error:
        os.write(channel, str(error.errno).encode())
    finally:
        os._exit(127)


@functools.cache
def _libc() -> Any:
    """The signal module makes an enum of each number that it returns, which costs a launch 2 ms."""
    import ctypes

    return ctypes.CDLL(None)


def _set_mask(blocked: Iterable[int]) -> None:
    mask = sum(1 << number - 1 for number in blocked).to_bytes(128, "little")
    _libc().pthread_sigmask(int(signal.SIG_SETMASK), mask, None)


def _install(descriptors: dict[int, int], floor: int) -> None:
    """Renumber `descriptors`. All our others, but the first three, close on exec."""
    moved = {to: fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, floor) for to, fd in descriptors.items()}
    os.closerange(0, 3)
    for to, fd in moved.items():
        os.dup2(fd, to)


def _exec(command: Command) -> None:
    name = command.argv[0]
    try:
        if command.is_repeatable and (path := name if "/" in name else find_executable(command)):
            path = repeatable.padded_path(path)
            argv = [path if "/" in name else name, *command.argv[1:]]
            command = command._replace(env=repeatable.environment(command.env, path, argv))
            os.execve(path, argv, command.env)
        os.execvpe(name, command.argv, command.env)
    except OSError as error:
        script = find_executable(command)
        if error.errno != errno.ENOEXEC or not script:
            raise
        with open(script, "rb") as file:
            if b"\0" in file.readline(256):
                raise
        # Like a shell, take text with no #! line for a shell script.
        os.execve("/bin/sh", ["/bin/sh", script, *command.argv[1:]], command.env)


def _explain(command: Command, code: int) -> LaunchError:
    name, path = command.argv[0], find_executable(command)
    cause, remedy = os.strerror(code).lower(), None
    if code == errno.ENOENT and path and os.path.exists(path):
        cause = "its interpreter or dynamic loader is missing"
        remedy = "check its #! line, or what `file` says of it"
    elif code == errno.ENOENT:
        here = "/" not in name and os.path.isfile(os.path.join(command.cwd, name))
        cause = "no such file" if "/" in name else "command not found"
        remedy = f"write ./{name} to run the file in this directory" if here else "check the name"
    elif code == errno.EACCES and path and os.path.isdir(path):
        cause = "it is a directory"
    elif code == errno.EACCES:
        remedy = "make it executable with chmod +x"
    elif code == errno.ENOEXEC:
        remedy = "check that it was built for x86-64 Linux"
    return LaunchError(f"cannot run {name}: {cause}", remedy=remedy, errno=code)
