"""The stub's ways to gdb: packets on standard input and output, and FIFOs for the extension.

The extension cannot use packets, since gdb forgets its frames whenever Python sends one.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import select
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ptcap.errors import PtcapError
from ptcap.text import printable

Json = dict[str, Any]

_GDB = 0
_INTERRUPT = b"\x03"


class InterruptError(Exception):
    """The user has pressed Ctrl-C."""


def refusal(error: PtcapError) -> Json:
    return {"error": printable("; ".join(filter(None, [error.problem, error.remedy])))}


class Pipes:
    """A request is a line of JSON, as is its reply. Each starts with the request's number."""

    def __init__(self, folder: Path) -> None:
        self._requests = os.open(folder / "requests", os.O_RDONLY)
        self._replies = os.open(folder / "replies", os.O_WRONLY)
        self._received = self._asked = b""
        self._acknowledges = True
        self.is_running = self.is_interrupted = self._is_answering = False

    def packets(self, answer: Callable[[str, Json], Json]) -> Iterator[str]:
        """Raises EOFError when gdb has gone."""
        while True:
            before, _, rest = self._received.partition(b"$")
            packet, _, after = rest.partition(b"#")
            if len(after) < 2:
                self._wait(answer)
                continue
            self._received = after[2:]
            self.is_interrupted |= _INTERRUPT in before
            if self._acknowledges:
                _write(1, b"+")
                self._acknowledges = packet != b"QStartNoAckMode"
            yield packet.decode("latin-1")

    def send(self, text: str) -> None:
        data = re.sub(rb"[$#}*]", lambda m: bytes([0x7D, m[0][0] ^ 0x20]), text.encode("latin-1"))
        _write(1, b"$%s#%02x" % (data, sum(data) % 256))

    def reply(self, number: int, reply: Json) -> None:
        _write(self._replies, json.dumps([number, reply]).encode() + b"\n")

    def pause(self) -> None:
        """Gives up a search, once the user has interrupted it or gdb has gone."""
        ready = select.select([_GDB, self._requests], [], [], 0)[0]
        if _GDB in ready:
            self._received += _read(_GDB)
        if ready and self._is_answering:  # so nobody is waiting for the reply
            raise InterruptError
        if self.is_running and (self.is_interrupted or _INTERRUPT in self._received):
            self._received, self.is_interrupted = self._received.replace(_INTERRUPT, b""), False
            raise InterruptError

    def _wait(self, answer: Callable[[str, Json], Json]) -> None:
        if _GDB in select.select([_GDB, self._requests], [], [])[0]:
            self._received += _read(_GDB)
            return
        *lines, self._asked = (self._asked + _read(self._requests)).split(b"\n")
        for number, name, arguments in map(json.loads, lines):
            self._is_answering = True
            with contextlib.suppress(InterruptError):
                self.reply(number, answer(name, arguments))
            self._is_answering = False


def _read(descriptor: int) -> bytes:
    if not (data := os.read(descriptor, 1 << 16)):
        raise EOFError
    return data


def _write(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]
