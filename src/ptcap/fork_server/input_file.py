"""The file through which a fork server's children get their input."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator

from ptcap.capture.forking.messages import Serve
from ptcap.errors import RecordingError

_IN_MEMORY = "/dev/shm"
_NAME = "input"


class InputFile:
    """Alone in a folder. What a child does to either is undone before the next input."""

    def __init__(self) -> None:
        parent = _IN_MEMORY if os.access(_IN_MEMORY, os.W_OK) else None
        self.folder = tempfile.mkdtemp(prefix="ptcap-", dir=parent)
        self.path = os.path.join(self.folder, _NAME)
        self._create()

    def close(self) -> None:
        self.file.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def put_for_stdin(self, data: bytes) -> None:
        """Children share the file's offset and flags with us."""
        fcntl.fcntl(self.file, fcntl.F_SETFL, 0)
        self._fill(data)
        self.file.seek(0)

    def put_by_name(self, data: bytes) -> None:
        if not self._is_as_made():
            self._restore()
        self._fill(data)

    def _create(self) -> None:
        self.file = open(self.path, "x+b", 0)  # noqa: SIM115
        self._made = os.fstat(self.file.fileno())

    def _is_as_made(self) -> bool:
        try:
            # These are the mode, inode, device and number of links.
            return os.lstat(self.path)[:4] == self._made[:4] and len(os.listdir(self.folder)) == 1
        except OSError:
            return False

    def _restore(self) -> None:
        """The file itself stays if it can, since the program may have opened it before the fork."""
        os.makedirs(self.folder, 0o700, exist_ok=True)
        os.chmod(self.folder, 0o700)
        os.fchmod(self.file.fileno(), stat.S_IMODE(self._made.st_mode))
        for entry in list(os.scandir(self.folder)):
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry, ignore_errors=True)
            elif entry.name != _NAME or entry.inode() != self._made.st_ino:
                os.unlink(entry)
        if not self._is_as_made():
            with contextlib.suppress(FileNotFoundError):  # or else it has a link elsewhere
                os.unlink(self.path)
            self.file.close()
            self._create()

    def _fill(self, data: bytes) -> None:
        descriptor = self.file.fileno()
        done = os.pwrite(descriptor, data, 0)
        while done < len(data):
            done += os.pwrite(descriptor, data[done:], done)
        os.ftruncate(descriptor, done)


@contextlib.contextmanager
def unread(descriptor: int, request: Serve) -> Iterator[None]:
    """Refuses a program that reads this input as it starts: every run would see the same.

    The file is empty, so only its time of access can tell.
    """
    is_watched = False
    with contextlib.suppress(OSError):
        if not request.persistent and stat.S_ISREG((file := os.fstat(descriptor)).st_mode):
            os.utime(descriptor, ns=(0, file.st_mtime_ns))
            is_watched = True
    yield
    if is_watched and os.fstat(descriptor).st_atime_ns:
        raise RecordingError(
            f"{request.command.argv[0]} has read its input before {request.fork_at}, "
            "so no run would see its own",
            remedy="give --fork-at a function that runs before it opens the input",
        )
