"""A running `perf record`, commanded through its standard input."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ptcap.capture.host import locked_memory, perf_tool

CONTROL = "--control=fd:0,1"
_PATIENCE = 60  # seconds for which perf may neither answer nor write
_PR_SET_PDEATHSIG = 1


class PerfProcess:
    def __init__(self, command: Sequence[str], output: Path) -> None:
        """`command` must have CONTROL among its options. Raises OSError."""
        self._output = output
        self._replies = b""
        self.hung = False
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as theirs:
            self._log = os.memfd_create("perf-log")  # readable when the disk is full
            undo.callback(os.close, self._log)
            their_commands, self._commands = os.pipe()
            undo.callback(os.close, self._commands)
            theirs.callback(os.close, their_commands)
            self.replies, their_replies = os.pipe()
            undo.callback(os.close, self.replies)
            theirs.callback(os.close, their_replies)
            with locked_memory.whole_budget():
                # perf holds our ends too: it ruins its file when either pipe closes.
                self._process = subprocess.Popen(
                    command,
                    stdin=their_commands,
                    stdout=their_replies,
                    stderr=self._log,
                    pass_fds=(self._commands, self.replies),
                    env=perf_tool.environment(),
                    start_new_session=True,
                    preexec_fn=_end_with_parent,
                )
            self._close = undo.pop_all().close

    @property
    def size(self) -> int:
        try:
            return os.stat(self._output).st_size
        except OSError:
            return 0

    def ask(self, command: str) -> bool:
        """Send a command and wait for its acknowledgement. False if perf has ended or hangs."""
        with contextlib.suppress(BrokenPipeError):
            os.write(self._commands, f"{command}\n".encode())
        while b"ack\n" not in self._replies:
            if not self._read():
                return False
        self._replies = self._replies.partition(b"ack\n")[2]
        return True

    def status(self) -> int | None:
        """As subprocess gives it; None while perf runs."""
        return self._process.poll()

    def reaped(self, pid: int, status: int) -> None:
        if pid == self._process.pid:
            self._process.returncode = os.waitstatus_to_exitcode(status)

    def stop(self) -> tuple[int, str]:
        """Have perf finish its file. Returns its status, and what it has printed."""
        self._process.send_signal(signal.SIGINT)
        self._process.send_signal(signal.SIGCONT)
        while not self.hung and self.status() is None and self._read():
            pass
        if self.hung:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        status = self._process.wait()
        log = os.pread(self._log, 1 << 16, 0).decode(errors="replace")
        self._close()
        return status, log

    def _read(self) -> bool:
        """Wait for more output, for as long as the file grows. False at its end."""
        poll, size = select.poll(), -1
        poll.register(self.replies, select.POLLIN)
        while size != (size := self.size):
            if poll.poll(_PATIENCE * 1000):
                reply = os.read(self.replies, 4096)
                self._replies += reply
                return bool(reply)
        self.hung = True
        return False


def _end_with_parent() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
