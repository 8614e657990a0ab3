"""The socket between a caller and its supervisor, and the messages that cross it.

`socket` and `pickle` add nothing that is needed to their C modules, and 5 ms to every recording.
"""

from __future__ import annotations

import _pickle as pickle
import _socket as socket
import array
import os
import select
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ptcap.capture.options import Mode, Options
    from ptcap.capture.target.launch import Command

_HEADER = struct.Struct("<II")  # the size of the message, and the number of descriptors
_BATCH = 250  # descriptors in one sendmsg; the kernel takes 253


class Record(NamedTuple):
    """Asks for one recording. The command's descriptors travel with it."""

    mode: Mode
    options: Options
    output: str | None  # absolute; None for a temporary session, unless `directory` is set
    force: bool = False
    directory: str | None = None  # where to create ptcap-NAME-N
    command: Command | None = None
    tid: int = 0  # whom to record, without a command
    timeout: float | None = None
    dry_run: bool = False
    verbose: bool = False
    progress: bool = False
    repeated: bool = False  # whether more recordings are likely to follow


class Control(NamedTuple):
    """Steers the recording: `snapshot`, `pause`, `resume`, `stop`, or `signal` with a number.

    After `stop-waiting`, it ends with the target, whatever `wait_all` says.
    """

    action: str
    number: int = 0


class Plan(NamedTuple):
    """What the backend is about to do. It is the last word of a dry run."""

    description: str


class Live(NamedTuple):
    """Recording has begun, or has been paused or resumed as asked."""

    pid: int
    backend: str
    size: int
    folder: str  # where it is being written


class Rescued(NamedTuple):
    """An earlier recording was found cut off, and is now in this folder."""

    folder: str


class Leaving(NamedTuple):
    """The next message is the supervisor's last: after a failure, it trusts itself no more."""


class Progress(NamedTuple):
    size: int


class Saved(NamedTuple):
    """The session is whole. Unless this is `final`, the target is still running."""

    path: str
    final: bool
    returncode: int | None = None
    timed_out: bool = False


def connected_pair() -> tuple[int, int]:
    first, second = socket.socketpair()
    return first.detach(), second.detach()


class Channel:
    """One end of the socket."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object, descriptors: Sequence[int] = (), if_room: bool = False) -> None:
        """Send, unless the other end is gone, which `receive` tells, or it is not reading."""
        if if_room:
            poll = select.poll()
            poll.register(self._socket, select.POLLOUT)
            if not poll.poll(0):
                return
        body = pickle.dumps(message)
        try:
            header = _HEADER.pack(len(body), len(descriptors))
            self._socket.sendall(header + body, socket.MSG_NOSIGNAL)
            for start in range(0, len(descriptors), _BATCH):
                batch = array.array("i", descriptors[start : start + _BATCH])
                rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, batch)
                self._socket.sendmsg([b"!"], [rights], socket.MSG_NOSIGNAL)
        except ConnectionError:
            pass

    def receive(self) -> tuple[object, list[int]]:
        """The next message and its descriptors. The message is None once the other end is gone."""
        descriptors = array.array("i")
        try:
            size, count = _HEADER.unpack(self._read(_HEADER.size))
            message = pickle.loads(self._read(size))
            for _ in range(0, count, _BATCH):
                room = socket.CMSG_SPACE(_BATCH * descriptors.itemsize)
                for _, _, batch in self._socket.recvmsg(1, room, socket.MSG_CMSG_CLOEXEC)[1]:
                    descriptors.frombytes(batch)
        except (EOFError, ConnectionError):
            message, count = None, 0
        if len(descriptors) != count:
            while descriptors:
                os.close(descriptors.pop())
            message = None
        return message, list(descriptors)

    def close(self) -> None:
        self._socket.close()

    def say_no_more(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    def hang_up(self) -> None:
        """Close for the other end, even where a forked child has a copy of this one."""
        self._socket.shutdown(socket.SHUT_RDWR)
        self.close()

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._socket.recv(size - len(data))):
                raise EOFError
            data += more
        return data
