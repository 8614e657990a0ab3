"""What a caller and a fork server's supervisor say to each other."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ptcap.capture.options import Cpus
    from ptcap.capture.target.code_places import Place
    from ptcap.capture.target.launch import Command

# Three more descriptors travel among the command's, under numbers that no program has.
ORDERS, REPORTS, MEMORY = -1, -2, -3


class Serve(NamedTuple):
    """Asks for a fork server. The answer is `Held`."""

    command: Command
    fork_at: str
    filter: tuple[str, ...]
    persistent: str | None
    calls_per_child: int
    cpu: Cpus = "all"
    is_native: bool = False  # whether children run the program's own code, for the hardware to see
    is_for_afl: bool = False  # whether AFL itself is at the other end of the pipes
    asks_for_marks: bool = False  # whether to send `Lost` before AFL hears of such a run
    bitmap_id: int | None = None  # System V segments that take the place of our own memory
    input_id: int | None = None
    folder: str | None = None  # to be removed at the end


class Held(NamedTuple):
    """The server is ready. It has made no child yet, and waits to be released."""

    pid: int  # of the server
    places: list[Place]  # the code that is covered
    fork_point: int  # the address at which children start, or that of the persistent function


class Lost(NamedTuple):
    """A run has ended with edges uncounted. The server waits to be released."""

    status: int


class Kill(NamedTuple):
    """Asks for the end of the present child. It is sent back once that has been signalled."""
