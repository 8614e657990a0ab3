"""The target's standard streams, given as for `subprocess.run`."""

from __future__ import annotations

import contextlib
import os
import select
import subprocess
import time
from typing import IO, Any

from ptcap.capture.caller.inherit import inheritable_descriptors
from ptcap.errors import UsageError

Redirect = int | IO[Any] | None


class Pipes(contextlib.AbstractContextManager["Pipes"]):
    """Opens the target's descriptors 0 to 2, then feeds and reads those that are pipes."""

    def __init__(
        self, stdin: Redirect, stdout: Redirect, stderr: Redirect, input: bytes | None
    ) -> None:
        if input is not None and stdin not in (None, subprocess.PIPE):
            raise UsageError("stdin and input are both given", remedy="leave out one of them")
        if isinstance(input, str):
            raise UsageError("input is text", remedy="encode it as bytes")
        self.descriptors = inheritable_descriptors(range(3))
        self._unsent = memoryview(input or b"").cast("B")
        self._theirs: list[int] = []
        self._ours: dict[int, int] = {}  # our end of a pipe -> the target's number for its end
        self._received: dict[int, bytearray] = {}
        try:
            self._redirect(0, stdin if input is None else subprocess.PIPE)
            self._redirect(1, stdout)
            self._redirect(2, stderr)
        except (OSError, ValueError) as error:
            self.__exit__()
            raise UsageError(f"cannot redirect the target's streams: {error}") from None

    def __exit__(self, *_: object) -> None:
        self.handed_over()
        while self._ours:
            os.close(self._ours.popitem()[0])

    def handed_over(self) -> None:
        """Close our copies of the target's ends."""
        while self._theirs:
            os.close(self._theirs.pop())

    def serve_until_readable(self, descriptor: int) -> None:
        while descriptor not in self._serve(descriptor):
            pass

    def drain(self, deadline: float | None) -> None:
        """Read to the end, which the target's children can put off until `deadline`."""
        while self._ours and (deadline is None or time.monotonic() < deadline):
            self._serve(seconds=None if deadline is None else max(0, deadline - time.monotonic()))
        self._serve(seconds=0)

    def output(self, number: int) -> bytes | None:
        """What the target wrote to a descriptor, if that was a pipe."""
        return bytes(self._received[number]) if number in self._received else None

    def _redirect(self, number: int, how: Redirect) -> None:
        if how is None:
            return
        if how == subprocess.PIPE:
            read, write = os.pipe()
            ours, theirs = (read, write) if number else (write, read)
            os.set_blocking(ours, False)
            self._ours[ours] = number
            self._received[number] = bytearray()
        elif how == subprocess.DEVNULL:
            theirs = os.open(os.devnull, os.O_RDWR)
        elif how == subprocess.STDOUT and number == 2:
            theirs = os.dup(self.descriptors.get(1, 1))
        else:
            theirs = os.dup(how if isinstance(how, int) else how.fileno())
        self._theirs.append(theirs)
        self.descriptors[number] = theirs

    def _serve(self, *others: int, seconds: float | None = None) -> set[int]:
        poll = select.poll()
        for descriptor in (*others, *self._ours):
            writing = self._ours.get(descriptor) == 0
            poll.register(descriptor, select.POLLOUT if writing else select.POLLIN)
        ready = {fd for fd, _ in poll.poll(None if seconds is None else seconds * 1000)}
        for descriptor in ready.intersection(self._ours):
            if not self._transfer(descriptor):
                os.close(descriptor)
                del self._ours[descriptor]
        return ready

    def _transfer(self, descriptor: int) -> bool:
        """Move some bytes, and say whether more can follow."""
        if number := self._ours[descriptor]:
            data = os.read(descriptor, 1 << 20)
            self._received[number] += data
            return bool(data)
        try:
            self._unsent = self._unsent[os.write(descriptor, self._unsent) :]
        except BrokenPipeError:
            return False
        return bool(self._unsent)
