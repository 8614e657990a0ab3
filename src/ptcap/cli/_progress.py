"""Slow work: a line of progress on a terminal, and stopping cleanly."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator

from ptcap.units import format_size

DELAY = 0.2  # seconds before the line first appears
INTERVAL = 0.1
BAR = 24

Update = Callable[[int, int | None], None]


@contextlib.contextmanager
def progress(
    label: str, *, quiet: bool = False, describe: Callable[[int], str] = format_size
) -> Iterator[Update | None]:
    """Give a function to call with the amount done and the total, or None if nobody would see it.

    The total may be None. The line is erased at the end.
    """
    if quiet or not (sys.stderr and sys.stderr.isatty()) or os.environ.get("TERM") == "dumb":
        yield None
        return
    due, shown = time.monotonic() + DELAY, False

    def update(done: int, total: int | None = None) -> None:
        nonlocal due, shown
        if (now := time.monotonic()) >= due:
            due, shown = now + INTERVAL, True
            _draw(_render(label, done, total, describe))

    try:
        yield update
    finally:
        if shown:
            _draw("")


def erase() -> None:
    """Clear the line, for a message in the midst of the work."""
    if sys.stderr and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        _draw("")


def exit_on_termination() -> None:
    """Turn SIGTERM and SIGHUP into an exit, so that work in progress is removed."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))


def _render(label: str, done: int, total: int | None, describe: Callable[[int], str]) -> str:
    if not total:
        return f"{label}  {describe(done)}"
    share = min(done / total, 1)
    bar = "#" * int(share * BAR)
    return f"{label}  [{bar:-<{BAR}}] {share:4.0%}  {describe(done)} of {describe(total)}"


def _draw(line: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may be gone
        width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        sys.stderr.write(f"\r{line[: width - 1]}\x1b[K")
        sys.stderr.flush()
