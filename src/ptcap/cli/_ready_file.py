"""--ready-file: tells a script that recording is live, or that it never will be."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from pathlib import Path

import click

from ptcap.errors import UsageError

_PATIENCE = 5  # seconds for which a FIFO's reader is waited for, once all else is done


class ReadyFile:
    """A FIFO is opened at once, so that its reader sees the end of it however ptcap ends."""

    def __init__(self, name: str) -> None:
        self._path = path = Path(name)
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise UsageError(f"cannot write {name}", remedy="name another --ready-file")
        self._line = ""
        self._is_known = threading.Event()
        self._writer = threading.Thread(target=self._feed_fifo, daemon=True)
        if path.is_fifo():  # opening it blocks until there is a reader
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            self._writer.start()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def announce(self, pid: int) -> None:
        self._line = f"{pid}\n"
        self._is_known.set()
        if not self._writer.ident:
            from ptcap.reader.session.staging import for_sudo_user

            with for_sudo_user(self._path):
                self._path.write_text(self._line)

    def close(self) -> None:
        self._is_known.set()
        if self._writer.ident:
            self._writer.join(_PATIENCE)

    def _feed_fifo(self) -> None:
        with contextlib.suppress(OSError), self._path.open("w") as fifo:
            self._is_known.wait()
            fifo.write(self._line)


class RecordingCommand(click.Command):
    """Lets the FIFO's reader go when the command line itself is wrong."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = [part for word in args for part in word.split("=", 1)]
        try:
            return super().parse_args(ctx, args)
        except click.UsageError:
            ours = words[: words.index("--")] if "--" in words else words
            if "--ready-file" in ours[:-1]:
                with contextlib.suppress(UsageError):
                    ReadyFile(ours[ours.index("--ready-file") + 1]).close()
            raise
