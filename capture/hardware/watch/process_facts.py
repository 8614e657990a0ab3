"""Learns the arguments and statuses of processes that nothing stops, so some are missed."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct

from ptcap.capture.hardware.watch.process_watcher import Ended, Execed, Lost, News, Started
from ptcap.capture.target import procfs
from ptcap.capture.target.process_notes import ProcessNotes
from ptcap.reader.model import ProcessNote

_MOST_HELD = 200  # descriptors, which the images need more
_PIDFD_INFO = struct.Struct("<Q52xi")  # struct pidfd_info: its mask, and exit_code
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3  # the latter since Linux 6.15


class ProcessFacts(ProcessNotes):
    def __init__(self) -> None:
        super().__init__()
        # By pid, where the note of its last exec is.
        self._unread: dict[int, int] = {}
        self._fresh: dict[int, int] = {}  # read since the last news, so perhaps of a later exec
        self._held: dict[int, int] = {}  # pidfds
        self._ending: dict[int, int] = {}  # when each of those last lost a thread

    @property
    def is_waiting(self) -> bool:
        """Whether an exec is under way, whose arguments will be there in a moment."""
        return bool(self._unread) and self._room > 0

    def follow(self, batch: list[News]) -> None:
        fresh, self._fresh = self._fresh, {}
        for news in batch:
            match news:
                case Started(_, pid, tid) if pid == tid:
                    self._hold(pid)
                case Execed(time, pid):
                    self._doubt([fresh.pop(pid)] if pid in fresh else [])
                    self._unread[pid] = len(self.notes)
                    self.notes.append(ProcessNote("exec", time, pid))
                case Ended(time, pid) if pid in self._held:
                    self._ending[pid] = time
                case Lost():
                    self._doubt(list(fresh.values()))
                    self._unread.clear()
        for pid, index in list(self._unread.items()):
            if argv := self.arguments(pid):
                self.notes[index] = self.notes[index]._replace(argv=argv)
                self._fresh[pid] = self._unread.pop(pid)
            elif not procfs.is_running(pid):
                del self._unread[pid]
        for pid in list(self._ending):
            self._collect(pid)

    def close(self) -> None:
        self._ending.clear()
        while self._held:
            os.close(self._held.popitem()[1])

    def _doubt(self, indexes: list[int]) -> None:
        for index in indexes:
            self.notes[index] = self.notes[index]._replace(argv=None)

    def _hold(self, pid: int) -> None:
        """Through a pidfd, the status can still be had when the parent has taken it."""
        if pid in self._ending:  # the number of one that has gone
            self._collect(pid)
        if pid in self._held:  # and whose end we missed
            os.close(self._held.pop(pid))
            self._ending.pop(pid, None)
        if len(self._held) < _MOST_HELD:
            with contextlib.suppress(OSError):
                self._held[pid] = os.pidfd_open(pid)

    def _collect(self, pid: int) -> None:
        """Note the status and let go, unless the process has yet to be reaped."""
        descriptor = self._held[pid]
        with contextlib.suppress(OSError):  # an older kernel
            request = _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)
            mask, status = _PIDFD_INFO.unpack(fcntl.ioctl(descriptor, _PIDFD_GET_INFO, request))
            if not mask & _PIDFD_INFO_EXIT:
                return
            self.exited(self._ending[pid], pid, status)
        del self._ending[pid]
        os.close(self._held.pop(pid))
