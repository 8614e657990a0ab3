"""What /proc says of a process. Each function raises OSError once the process is gone."""

import contextlib
import functools
import io
import mmap
import os
import re
import stat
from typing import NamedTuple

from ptcap.reader.model import is_generated

_EXITING = 0x4  # PF_EXITING
_DUMPS_CORE = 0x200  # PF_DUMPCORE
_KERNEL_WORKER = 0x10 | 0x4000 | 0x200000  # PF_IO_WORKER, PF_USER_WORKER and PF_KTHREAD

_EXECUTABLE_LINES = re.compile(rb"(?m)^[^ ]* ..x.*")


class Area(NamedTuple):
    """A line of /proc/PID/maps. `name` is empty for anonymous memory."""

    start: int
    end: int
    prot: int
    shared: bool
    offset: int
    device: int
    inode: int
    name: bytes

    @property
    def is_generated(self) -> bool:
        return is_generated(os.fsdecode(self.name))

    @property
    def is_file(self) -> bool:
        """Whether the bytes come from an ordinary file, which may since have been deleted."""
        return self.name.startswith(b"/") and not self.is_generated

    @property
    def is_memfd(self) -> bool:
        return self.name.startswith(b"/memfd:")

    @property
    def flags(self) -> int:
        return mmap.MAP_SHARED if self.shared else mmap.MAP_PRIVATE


def read(pid: int, name: str) -> bytes:
    with io.FileIO(f"/proc/{pid}/{name}") as file:
        return file.readall()


def read_memory(tid: int, address: int, size: int) -> bytes:
    """As much of it as is mapped, whatever its protection."""
    with io.FileIO(f"/proc/{tid}/mem") as memory:
        return os.pread(memory.fileno(), size, address)


def executable_areas(pid: int) -> list[Area]:
    """The process's code, in order of address."""
    return parse_executable_areas(read(pid, "maps"))


def parse_executable_areas(maps: bytes) -> list[Area]:
    return [parse_area(line) for line in _EXECUTABLE_LINES.findall(maps)]


@functools.lru_cache(maxsize=256)  # a tracer reads the same lines again at each new mapping
def parse_area(line: bytes) -> Area:
    span, mode, offset, device, inode, *name = line.split(None, 5)
    start, end = (int(address, 16) for address in span.split(b"-"))
    prot = mmap.PROT_READ * (b"r" in mode) | mmap.PROT_WRITE * (b"w" in mode)
    prot |= mmap.PROT_EXEC * (b"x" in mode)
    file = os.makedev(*(int(part, 16) for part in device.split(b":"))), int(inode)
    path = b"".join(name).replace(b"\\012", b"\n")
    return Area(start, end, prot, b"s" in mode, int(offset, 16), *file, path)


def open_area(pid: int, area: Area) -> int | None:
    """A descriptor for the very file that is mapped, in a container or deleted too, or None."""
    routes = [
        f"/proc/{pid}/map_files/{area.start:x}-{area.end:x}".encode(),  # needs privilege
        f"/proc/{pid}/root".encode() + area.name,
        area.name,
        f"/proc/{pid}/exe".encode(),
    ]
    if area.is_memfd:  # which has no path but the target's own descriptor
        with contextlib.suppress(OSError):
            routes += [entry.path for entry in os.scandir(f"/proc/{pid}/fd".encode())]
    for route in routes:
        with contextlib.suppress(OSError):
            if maps_file(area, route):
                return os.open(route, os.O_RDONLY | os.O_NONBLOCK)
    return None


def maps_file(area: Area, path: str | bytes) -> bool:
    """Whether the area maps the file at `path`. Another file system's may have the same inode."""
    found = os.stat(path)
    if not stat.S_ISREG(found.st_mode) or found.st_ino != area.inode:
        return False
    if found.st_dev == area.device:
        return True
    from ptcap.reader.build.image_search import is_also_on

    with open(path, "rb", buffering=0) as file:
        return is_also_on(file.fileno(), os.major(area.device), os.minor(area.device))


def threads(pid: int) -> list[int]:
    """Those that run the program's code. The kernel adds others, as for io_uring and vhost."""
    found = []
    for tid in sorted(map(int, os.listdir(f"/proc/{pid}/task"))):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if not _flags(tid) & _KERNEL_WORKER:
                found.append(tid)
    return found


def children(pid: int) -> list[int]:
    """Those of its first thread. A kernel can be built without this list."""
    return [int(child) for child in read(pid, f"task/{pid}/children").split()]


def is_running(tid: int) -> bool:
    """Whether a thread is there, and has not begun to exit. It does not raise."""
    try:
        return not _flags(tid) & _EXITING
    except OSError:
        return False


def dumps_core(tid: int) -> bool:
    """Whether this is the thread that took a signal that dumps core, even if none is written."""
    return bool(_flags(tid) & _DUMPS_CORE)


def is_alive(pid: int) -> bool:
    """Whether any thread of a process is running. The first can exit before the others."""
    try:
        return is_running(pid) or any(map(is_running, threads(pid)))
    except OSError:
        return False


def status(pid: int) -> dict[str, str]:
    """The fields of /proc/PID/status. A sandbox such as gVisor leaves many out."""
    return parse_fields(os.fsdecode(read(pid, "status")))


def parse_fields(text: str) -> dict[str, str]:
    """Lines of `name: value`."""
    pairs = (line.partition(":") for line in text.split("\n") if line)
    return {name.strip(): value.strip() for name, _, value in pairs}


def comm(tid: int) -> bytes:
    return read(tid, "comm")[:-1]


def current_cpu(tid: int) -> int:
    """The CPU that the scheduler last chose for the thread."""
    return _stat(tid, 39)


def _flags(tid: int) -> int:
    return _stat(tid, 9)


def _stat(tid: int, field: int) -> int:
    """A field of the thread's `stat` file, as proc(5) numbers them."""
    return int(read(tid, f"task/{tid}/stat").rpartition(b")")[2].split()[field - 3])
