"""Where the file behind a mapping may be found, and whether it is the one that was mapped."""

import contextlib
import errno
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from ptcap.elf.file import build_id_of, same_build
from ptcap.reader.files import open_regular
from ptcap.reader.perfdata.records import INODE
from ptcap.units import format_size

DELETED = " (deleted)"
MAX_LINKS = 40
MAX_IMAGE = 16 << 30
_OVERLAYFS = 0x794C7630


class Wanted(NamedTuple):
    """What a recording says about a mapped file."""

    filename: str
    build_id: str | None
    inode: bytes | None


class Rejected(NamedTuple):
    """Why a file was not found. `changed` means that another one is in its place."""

    reason: str
    changed: bool = False


class Search(NamedTuple):
    """The places to look in."""

    ours: bool = False  # ptcap made the recording, here and just now
    given: bool = False  # each mapping names its file already, or has none
    same_host: bool = False
    same_kernel: bool = False  # on the same host
    root: Path | None = None
    vouched: bool = False  # the user says that `root` has the recording machine's files
    roots: Mapping[str, int] = MappingProxyType({})
    open_files: Mapping[str, Sequence[int]] = MappingProxyType({})
    caches: tuple[Path, ...] = ()  # laid out as perf's ~/.debug

    def find(self, wanted: Wanted, mapped_by: int | None) -> io.FileIO | Rejected:
        """Open the file, which was mapped no later than `mapped_by`, in ns since 1970."""
        rejected: list[Rejected] = []
        for place, vouched in self._places(wanted):
            try:
                held = isinstance(place, int)
                file = open_regular(f"/proc/self/fd/{place}" if isinstance(place, int) else place)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                rejected.append(Rejected(f"cannot be read ({error.strerror})"))
                continue
            reason = self._check(file, wanted, mapped_by, held, vouched)
            if not reason:
                return file
            file.close()
            rejected.append(reason)
        absent = "was deleted before it could be saved" if self.ours else "is not on this machine"
        return rejected[0] if rejected else Rejected(absent)

    def root_of(self, filename: str) -> Path | None:
        """Where the file system that a file was mapped in is seen from here, if it is not ours."""
        held = self.roots.get(filename)
        return self.root if held is None else Path(f"/proc/self/fd/{held}")

    def _places(self, wanted: Wanted) -> Iterator[tuple[int | Path, bool]]:
        name = wanted.filename.removesuffix(DELETED)
        # perf spells a newline this way in the mappings that it takes from /proc.
        names = list(dict.fromkeys((wanted.filename, name, name.replace("\\012", "\n"))))
        for held_as in (*names, name + DELETED):
            yield from ((descriptor, False) for descriptor in self.open_files.get(held_as, ()))
        if not (wanted.build_id or wanted.inode):  # then nothing shows that it is not a successor
            names = [n for n in names if wanted.filename.endswith(DELETED) == n.endswith(DELETED)]
        if name.startswith("/"):
            if self.root:
                paths = (within(self.root, n) for n in names)
                yield from ((path, self.vouched) for path in paths if path)
            if wanted.build_id or wanted.inode or not self.root:
                yield from ((Path(n), False) for n in names)
        if build_id := wanted.build_id:
            for store in self.caches:
                for spelled in spellings(build_id):
                    entry = store / ".build-id" / spelled[:2] / spelled[2:]
                    leaf = "vdso" if name.startswith("[vdso") else "elf"
                    yield (entry / leaf if os.path.isdir(entry) else entry), False

    def _check(
        self, file: io.FileIO, wanted: Wanted, mapped_by: int | None, held: bool, vouched: bool
    ) -> Rejected | None:
        status = os.fstat(file.fileno())
        if status.st_size > MAX_IMAGE:
            return Rejected(f"is larger than the limit of {format_size(MAX_IMAGE)}")
        if wanted.build_id:
            found = build_id_of(file.fileno())
            if same_build(found, wanted.build_id):
                return None
            return Rejected(f"has build-id {found or 'none'}, not {wanted.build_id}", changed=True)
        if vouched:
            return None
        local = self.ours or self.same_host
        unchecked = Rejected("cannot be checked, as the recording gives no build-id for it")
        if wanted.inode:
            major, minor, inode, _ = INODE.unpack(wanted.inode)
            same_device = (major, minor) == (os.major(status.st_dev), os.minor(status.st_dev))
            if inode != status.st_ino or not (
                same_device or (local and is_also_on(file.fileno(), major, minor))
            ):
                return Rejected("was replaced after it was mapped", True) if local else unchecked
        elif not self.ours:
            return unchecked
        if mapped_by is None:
            return unchecked
        # Deleting or renaming a file changes its ctime too, but cannot touch one that is held.
        if (status.st_mtime_ns if held else status.st_ctime_ns) > mapped_by:
            return Rejected("was changed after it was mapped", changed=True)
        return None


def is_also_on(descriptor: int, major: int, minor: int) -> bool:
    """Whether a mapping of this file could name that device, though `stat` names another.

    So it is in a subvolume, which a mapping of our own shows. Of a file on an overlay, the kernel
    gives perf the device beneath, which nothing here can check.
    """
    import ctypes
    import mmap

    file_system = (ctypes.c_long * 32)()  # struct statfs, which begins with the type
    if not ctypes.CDLL(None).fstatfs(descriptor, file_system) and file_system[0] == _OVERLAYFS:
        return True
    with contextlib.suppress(OSError, ValueError):
        with mmap.mmap(descriptor, 1, access=mmap.ACCESS_COPY) as view:
            start = b"%08x-" % ctypes.addressof(ctypes.c_char.from_buffer(view))
            lines = Path("/proc/self/maps").read_bytes().split(b"\n")
        device = b"%02x:%02x" % (major, minor)
        return any(line.startswith(start) and line.split()[3] == device for line in lines)
    return False


def spellings(build_id: str) -> list[str]:
    """A build-id as given, and as the shorter ones that an older perf pads to 20 bytes."""
    shorter = [build_id[:n] for n in (32, 16) if n < len(build_id) and not build_id[n:].strip("0")]
    return [build_id, *shorter]


def within(root: Path, name: str) -> Path | None:
    """`name` as a process whose root directory is `root` would resolve it. None for a loop."""
    done: list[str] = []
    todo, links = name.split("/")[::-1], 0
    while todo:
        part = todo.pop()
        if part == "..":
            done = done[:-1]
        elif part not in ("", "."):
            done.append(part)
            try:
                target = os.readlink(root.joinpath(*done))
            except OSError as error:
                if error.errno != errno.EINVAL:  # which says that it exists and is no link
                    break
                continue
            links += 1
            if links > MAX_LINKS:
                return None
            done = [] if target.startswith("/") else done[:-1]
            todo += target.split("/")[::-1]
    return root.joinpath(*done)


def build_id_cache() -> Path:
    """Where perf keeps the files that it has recorded."""
    return Path(os.environ.get("PERF_BUILDID_DIR") or os.path.expanduser("~/.debug"))


@cache
def own_vdso() -> bytes:
    """The vdso that this kernel gives to 64-bit processes. Empty if there is none."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for line in maps:
            if line.split(maxsplit=5)[5:] == [b"[vdso]\n"]:
                start, end = (int(address, 16) for address in line.split()[0].split(b"-"))
                import ctypes  # /proc/self/mem is closed to a process that is not dumpable

                return ctypes.string_at(start, end - start)
    return b""
