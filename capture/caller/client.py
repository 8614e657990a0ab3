"""The caller's handle on a supervisor process."""

from __future__ import annotations

import functools
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from ptcap.capture.caller.fork import SUPERVISOR, ForkedSupervisor
from ptcap.capture.supervisor.channel import (
    Channel,
    Control,
    Leaving,
    Live,
    Record,
    Saved,
    connected_pair,
)
from ptcap.errors import PtcapError, RecordingError

if TYPE_CHECKING:
    from ptcap.capture.forking.messages import Kill, Serve

_TGKILL = 234
# The supervisor finds ptcap wherever the caller did, but is not misled by the caller's scripts.
_BOOTSTRAP = (
    "import gc, sys; gc.disable(); sys.path += sys.argv[2:]; "
    "from {} import main; main(int(sys.argv[1]))"
)


class Process(Protocol):
    """The part of a Popen that a client needs."""

    pid: int
    returncode: int | None

    def wait(self) -> int: ...


def spawn(descriptor: int, module: str = SUPERVISOR) -> Process:
    import subprocess

    arguments = [str(descriptor), *filter(None, map(str, sys.path))]
    # In a group of its own, it outlives whatever is sent to the caller's. The target rejoins the
    # caller's group, which it cannot if that lies outside this pid namespace.
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _BOOTSTRAP.format(module), *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=[descriptor],
        process_group=0 if os.getpgrp() else None,
    )


class Client:
    """Starts a supervisor, which lives until `close`, or until this process dies."""

    def __init__(self, start: Callable[[int], Process] = spawn) -> None:
        """`start` is given the supervisor's end of the socket."""
        ours, theirs = connected_pair()
        self._channel = Channel(ours)
        try:
            self._process = start(theirs)
        finally:
            os.close(theirs)
        self.pid = self._process.pid
        self.last_error: PtcapError | None = None  # after which the supervisor is ready for more
        self._folder: str | None = None  # of the recording under way
        self._sending = threading.Lock()
        self._owner = os.getpid()
        self._closer = weakref.finalize(self, _close, self._channel, self._process, self._owner)

    @property
    def closed(self) -> bool:
        """Also true in a fork of the caller, which must start a supervisor of its own."""
        return not self._closer.alive or os.getpid() != self._owner

    def fileno(self) -> int:
        return self._channel.fileno()

    def send(self, message: Record | Control | Serve | Kill) -> None:
        command = getattr(message, "command", None)
        with self._sending:
            if not self.closed:
                self._channel.send(message, list(command.descriptors.values()) if command else ())

    def receive(self) -> object:
        """The supervisor's next message. An error of its own is raised here."""
        message, _ = self._channel.receive()
        if isinstance(message, Leaving):
            message, _ = self._channel.receive()
            self.close()
        if message is None:
            self.close()
            raise self._explain_end()
        if isinstance(message, Live):
            self._folder = message.folder
        elif isinstance(message, Saved | PtcapError):
            self._folder = None
        if isinstance(message, PtcapError):
            self.last_error = message
            raise message
        return message

    def hurry(self) -> None:
        """From now on, have the supervisor give up the recording rather than stay blocked."""
        import ctypes

        if self._process.returncode is None:  # to its main thread, which is to be interrupted
            ctypes.CDLL(None).syscall(_TGKILL, self.pid, self.pid, signal.SIGURG)

    def _explain_end(self) -> RecordingError:
        from pathlib import Path

        from ptcap.reader.session.unfinished import how_to_recover, rescue

        remedy = "if it was killed, check the kernel's log for a lack of memory"
        if kept := self._folder and rescue(Path(self._folder)):
            remedy = f"{how_to_recover(kept)}; {remedy}"
        status = self._process.returncode
        return RecordingError(
            f"ptcap's supervisor process ended with status {status}", remedy=remedy
        )

    def dismiss(self) -> None:
        """Let the supervisor exit meanwhile, so that `close` has less to wait for."""
        with self._sending:
            if not self.closed:
                self._channel.say_no_more()

    def close(self) -> None:
        """Have the supervisor finish what it is recording, and wait for it to exit."""
        with self._sending:
            self._closer()


@functools.cache
def command_line_client() -> Client:
    """The command's one client. No socket of its own takes the place of a closed 0, 1 or 2."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass  # it closes on exec, so the target still finds it closed
    os.close(descriptor)
    return Client(ForkedSupervisor)


def _close(channel: Channel, process: Process, owner: int) -> None:
    if os.getpid() == owner:
        channel.hang_up()
        process.wait()
    else:
        channel.close()
