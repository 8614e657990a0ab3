"""The caller's side of a fork server."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Iterator
from functools import partial

from ptcap.capture.caller.client import Client, Process
from ptcap.capture.forking import memory
from ptcap.capture.forking.messages import MEMORY, ORDERS, REPORTS, Held, Kill, Lost, Serve
from ptcap.errors import PtcapError

Start = Callable[..., Process]


class Connection:
    """Once it is made, the server is ready, and takes orders after `release`."""

    def __init__(self, request: Serve, orders: int, reports: int, start: Start) -> None:
        """The descriptors are the server's ends of the two pipes. `start` makes a supervisor."""
        self.client = Client(partial(start, module="ptcap.capture.forking.supervisor"))
        shared = memory.create()
        try:
            self.control = memory.control_of(shared)
            self.bitmap = mmap.mmap(shared, memory.BITMAP_SIZE, offset=memory.BITMAP)
            self.touched = mmap.mmap(shared, memory.BITMAP_SIZE, offset=memory.TOUCHED)
            self.input = mmap.mmap(shared, memory.INPUT_SIZE, offset=memory.INPUT)
            more = {ORDERS: orders, REPORTS: reports, MEMORY: shared}
            command = request.command._replace(descriptors=request.command.descriptors | more)
            self.client.send(request._replace(command=command))
            held = self.client.receive()
        except BaseException:
            self.client.close()
            raise
        finally:
            os.close(shared)
        assert isinstance(held, Held)
        self.held = held

    def put_input(self, data: bytes) -> None:
        """For a persistent function, after its size, as AFL has it."""
        self.input[: 4 + len(data)] = len(data).to_bytes(4, "little") + data

    def release(self) -> None:
        self.control.released = True
        memory.wake(self.control, "released")

    def kill_child(self) -> None:
        self.client.send(Kill())
        self.client.receive()

    def translating(self, most: float) -> float:
        """The seconds that the present run has waited for translations."""
        return min(float(self.control.helped_ns) / 1e9, most)

    def raise_any_failure(self) -> None:
        """Wait for the supervisor to go, as it does after its server. It may say why."""
        next(self.losses(), None)

    def losses(self) -> Iterator[int]:
        """Until the supervisor goes, the wait status of each run that is to be marked."""
        try:
            while isinstance(message := self.client.receive(), Lost):
                yield message.status
                self.release()
        except PtcapError as error:
            if error is self.client.last_error:
                raise
