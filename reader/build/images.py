"""Saving the code that was mapped into a session's images/."""

from __future__ import annotations

import contextlib
import io
import os
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ptcap.elf.debug_files import DebugSearch, Folders, has_symbols, lacks_symbols
from ptcap.elf.file import (
    ProgramHeader,
    build_id_of,
    elf_in,
    loaded_segments,
    offset_of,
    same_build,
)
from ptcap.elf.jit_logs import is_jitdump
from ptcap.elf.symbol_file import symbols_only
from ptcap.reader.build.image_search import DELETED, Rejected, Search, Wanted, own_vdso, within
from ptcap.reader.files import (
    DISK_FULL,
    Checksum,
    NewFile,
    blocks_of,
    checksum_of,
    copy_regular,
    open_regular,
)
from ptcap.reader.model import KERNEL_PID, Mapping, is_generated
from ptcap.reader.problems import FREE_SPACE, Problem
from ptcap.reader.session import layout
from ptcap.reader.session.staging import plain_name
from ptcap.text import plural

if TYPE_CHECKING:
    from ptcap.reader.build.disk_full import Room
    from ptcap.reader.build.origin import SavedCode

VDSO = "[vdso]"
MAX_FILES_SEARCHED = 500  # in each folder of PTCAP_DEBUG_PATH, as a recording waits for that
_SELDOM_RUN = ("[heap", "[stack")  # executable in many programs that run nothing there
_PERF_MAP_SLACK = 60 * 10**9  # ns; when a process started is known only roughly
_FOREIGN = "pass the recording machine's files with --sysroot, or its `perf archive` with --archive"
_LEAVE_UNCHANGED = "write a new file and rename it, or leave the old one alone while recording"
_OURS = "leave the file in place, and readable, until the recording has ended"


class _Image(NamedTuple):
    path: Path  # within the session
    build_id: str | None = None


class Images:
    """Finds, checks and saves each image once.

    `room` is None unless the disk is full. Then it says whether an image fits.
    """

    def __init__(
        self,
        directory: Path,
        search: Search,
        saved_code: Iterable[SavedCode] = (),
        store: Path | None = None,
        room: Room | None = None,
    ) -> None:
        self.checksums: dict[str, Checksum] = {}
        self._directory = directory
        self._search = search
        self._store = store
        self._room = room
        self._images: dict[Wanted, _Image | Rejected] = {}
        self._by_file: dict[str, _Image] = {}
        self._missing: dict[str, Rejected] = {}
        self._doubtful: set[str] = set()
        self._unsaved: Counter[str] = Counter()
        self._started: dict[int, int | None] = {}  # None once its perf map has been looked for
        self._debug_folders = Folders(limit=MAX_FILES_SEARCHED)
        self._kcore: list[ProgramHeader] = []
        self._exact: dict[tuple[int, int, int], SavedCode] = {}
        self._ranges: dict[int, list[SavedCode]] = {}
        self._adopted: dict[str | Path, Path] = {}
        (directory / layout.IMAGES).mkdir(exist_ok=True)
        for code in saved_code:
            if code.time is None:
                self._ranges.setdefault(code.pid, []).append(code)
            else:
                self._exact[code.pid, code.addr, code.time] = code

    def problems(self) -> list[Problem]:
        remedy = _OURS if self._search.ours else _FOREIGN
        full = os.strerror(DISK_FULL[0])
        problems = [
            Problem(
                "changed-image" if changed else "missing-image",
                f"{name} {reason}",
                remedy=FREE_SPACE if full in reason else remedy,
            )
            for name, (reason, changed) in self._missing.items()
        ]
        for name in sorted(self._doubtful):
            message = f"{name} may have been rewritten after it was mapped, with the same build-id"
            problems.append(Problem("doubtful-image", message, remedy=_LEAVE_UNCHANGED))
        if self._unsaved:
            message = (
                f"the generated code in {plural(self._unsaved.total(), 'mapping')} was not saved "
                f"({', '.join(name or 'unnamed' for name, _ in self._unsaved.most_common(3))})"
            )
            remedy = "record with `ptcap run --backend software`, which saves each version of it"
            problems.append(Problem("missing-image", message, remedy=remedy))
        return problems + (self._room.problems() if self._room else [])

    def add_kernel(self, kcore: Path, kallsyms: Path) -> None:
        """Save those copies of /proc's files that exist. kcore serves the kernel's mappings."""
        sources = (kcore, kallsyms, kallsyms.with_name("modules"))
        for source, name in zip(sources, layout.KERNEL_FILES, strict=True):
            if not os.path.isfile(source):
                continue
            if source == self._directory / name:
                self.checksums[name] = checksum_of(source)
            else:
                with open_regular(source) as file:
                    if failure := self._write(name, blocks_of(file.fileno()), 0o600):
                        self._missing[source.name] = failure
        if layout.KCORE in self.checksums:
            with open_regular(self._directory / layout.KCORE) as file:
                self._kcore = loaded_segments(file.fileno())

    def attach(self, mapping: Mapping, inode: bytes | None, mapped_by: int | None) -> Mapping:
        """`mapping` with its image, whose path is relative to the session."""
        name = mapping.filename
        if self._search.given:
            return self._given(mapping, mapping.image) if mapping.image else mapping
        if not mapping.executable:
            return mapping
        if mapping.pid == KERNEL_PID:
            return self._in_kcore(mapping)
        generated = is_generated(name) or is_jitdump(name)
        is_file = name.startswith("/") and not generated
        if self._search.ours:
            self._keep_perf_map(mapping, mapped_by, generated)
        if not is_file and (code := self._saved(mapping)):
            offset = code.offset + mapping.addr - code.addr
            return mapping._replace(image=self._adopt(code.file), image_offset=offset)
        if is_jitdump(name):  # it never runs, and goes on growing after it was mapped
            return mapping._replace(image=self._keep_jitdump(name), image_offset=0)
        if generated and name not in self._search.open_files and not name.startswith(_SELDOM_RUN):
            self._unsaved[name] += 1
            return mapping
        if name.startswith("[") and name != VDSO:  # the stack, the heap, and emulated pages
            return mapping
        wanted = Wanted(name, mapping.build_id, inode)
        image = self._vdso(mapping) if name == VDSO else None
        image = image or self._images.get(wanted)
        # A file that changed after one mapping may still be the file of the next.
        if not image or (isinstance(image, Rejected) and image.changed and not wanted.build_id):
            image = self._images[wanted] = self._find(wanted, mapped_by)
        if isinstance(image, Rejected):
            self._missing.setdefault(name, image)
            return mapping
        offset = 0 if name == VDSO else mapping.pgoff
        build_id = image.build_id or mapping.build_id
        return mapping._replace(build_id=build_id, image=image.path, image_offset=offset)

    def _given(self, mapping: Mapping, source: Path) -> Mapping:
        if (key := str(source)) not in self._by_file:
            name = self._new_name(mapping.filename)
            copy_regular(source, self._directory / name)
            self.checksums[name] = checksum_of(self._directory / name)
            self._by_file[key] = _Image(Path(name))
            if not mapping.filename.startswith("//"):  # memory, which may begin like an ELF file
                with open_regular(self._directory / name) as file:
                    self._by_file[key] = _Image(Path(name), build_id_of(file.fileno()))
                    self._keep_symbols(file, _identity(file), mapping.filename, name)
        image = self._by_file[key]
        return mapping._replace(build_id=mapping.build_id or image.build_id, image=image.path)

    def _keep_perf_map(self, mapping: Mapping, mapped_by: int | None, generated: bool) -> None:
        """Save the names that a compiler gave its code, unless an earlier process left them."""
        started = self._started.setdefault(mapping.pid, mapped_by or 0 if mapping.time else 0)
        if generated and started is not None:
            self._started[mapping.pid] = None
            name = f"perf-{mapping.pid}.map"
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # anyone can write to /tmp
            with contextlib.suppress(OSError), io.FileIO(os.open(f"/tmp/{name}", flags)) as file:
                if os.fstat(file.fileno()).st_mtime_ns >= started - _PERF_MAP_SLACK:
                    self._write(f"{layout.IMAGES}/{name}", blocks_of(file.fileno()))
            if (self._directory / (sizes := f"{layout.IMAGES}/perf-{mapping.pid}.sizes")).exists():
                self._adopt(sizes)

    def _keep_jitdump(self, filename: str) -> Path | None:
        descriptor = next(iter(self._search.open_files.get(filename, ())), None)
        if filename not in self._by_file and descriptor is not None:
            name = self._new_name(filename)
            mode = os.fstat(descriptor).st_mode & 0o666 | 0o600
            if not self._write(name, blocks_of(descriptor), mode):
                self._by_file[filename] = _Image(Path(name))
        return self._by_file[filename].path if filename in self._by_file else None

    def _in_kcore(self, mapping: Mapping) -> Mapping:
        offset = offset_of(self._kcore, mapping.addr)
        if offset is None:
            return mapping
        if not mapping.filename.startswith("[kernel."):  # perf gives a module's size with its data
            ends = (s.vaddr + s.filesz for s in self._kcore if s.vaddr <= mapping.addr)
            end = min(end for end in ends if end > mapping.addr)
            mapping = mapping._replace(len=min(mapping.len, end - mapping.addr))
        return mapping._replace(image=Path(layout.KCORE), image_offset=offset)

    def _saved(self, mapping: Mapping) -> SavedCode | None:
        if exact := self._exact.get((mapping.pid, mapping.addr, mapping.time)):
            return exact
        for pid in (mapping.pid, -1):
            for code in reversed(self._ranges.get(pid, [])):
                if code.addr <= mapping.addr and mapping.end <= code.addr + code.len:
                    return code
        return None

    def _adopt(self, file: str | Path) -> Path:
        """Take a file that capture wrote into the session."""
        if file not in self._adopted:
            path = self._directory / file
            if not path.exists():
                path = self._directory / layout.IMAGES / file
            self._adopted[file] = name = path.resolve().relative_to(self._directory.resolve())
            self.checksums[str(name)] = checksum_of(path)
        return self._adopted[file]

    def _vdso(self, mapping: Mapping) -> _Image | Rejected | None:
        """This machine's vdso, if it is the one that was mapped."""
        local = self._search.ours or self._search.same_kernel
        code = own_vdso() if local or mapping.build_id else b""
        if len(code) != mapping.len or mapping.addr < 1 << 32:
            return None
        build_id = build_id_of(code)
        if mapping.build_id and not same_build(build_id, mapping.build_id):
            return None
        if VDSO not in self._by_file:
            name = self._new_name("vdso.so")
            if failure := self._write(name, [code]):
                return failure
            self._by_file[VDSO] = _Image(Path(name), build_id)
        return self._by_file[VDSO]

    def _new_name(self, filename: str) -> str:
        return f"{layout.IMAGES}/{len(self._by_file) + 1}-{plain_name(filename)}"

    def _find(self, wanted: Wanted, mapped_by: int | None) -> _Image | Rejected:
        file = self._search.find(wanted, mapped_by)
        if isinstance(file, Rejected):
            return file
        with file:
            identity = _identity(file)
            if self._search.ours and _may_be_rewritten(file, wanted.filename, mapped_by):
                self._doubtful.add(wanted.filename)
            if identity not in self._by_file:
                name = self._new_name(wanted.filename.removesuffix(" (deleted)"))
                if failure := self._save(file, identity, name):
                    return failure
                self._by_file[identity] = _Image(Path(name), build_id_of(file.fileno()))
                self._keep_symbols(file, identity, wanted.filename, name)
            return self._by_file[identity]

    def _keep_symbols(self, file: io.FileIO, identity: str, filename: str, image: str) -> None:
        """Save the names that were split off into a debug file, which an upgrade may remove."""
        key, name = f"{identity}.symbols", f"{layout.debug_prefix(image)}symbols"
        if self._store and not self._room and os.path.exists(f"{self._store}/{key}"):
            (self._directory / layout.DEBUG).mkdir(exist_ok=True)
            if self._take_stored(key, name):
                return
        if self._room or not (elf := elf_in(file.fileno())) or not lacks_symbols(elf):
            return
        in_root = partial(within, root) if (root := self._search.root_of(filename)) else None
        search = DebugSearch(
            filename.removesuffix(DELETED), folders=self._debug_folders, in_root=in_root
        )
        if (debug := search.debug_file(elf, has_symbols)) and debug.path:
            (self._directory / layout.DEBUG).mkdir(exist_ok=True)
            mode = debug.path.stat().st_mode & 0o666 | 0o600
            if not self._write(name, symbols_only(debug), mode):
                self._keep_stored(key, name)

    def _save(self, file: io.FileIO, identity: str, name: str) -> Rejected | None:
        """Copy a file, or link to the store's copy. A link to the original could be overwritten."""
        if self._take_stored(identity, name):
            return None
        status = os.fstat(file.fileno())
        if self._room and not self._room.make(status.st_size):
            return Rejected(f"could not be saved ({os.strerror(DISK_FULL[0])})")
        if failure := self._write(name, blocks_of(file.fileno()), status.st_mode & 0o666 | 0o600):
            return failure
        if _identity(file) != identity:
            (self._directory / name).unlink()
            del self.checksums[name]
            return Rejected("was changed while it was being saved", changed=True)
        self._keep_stored(identity, name)
        return None

    def _take_stored(self, key: str, name: str) -> bool:
        if self._store:
            with contextlib.suppress(OSError):
                checksum = Checksum(*map(int, os.readlink(self._store / f"{key}.checksum").split()))
                os.link(self._store / key, self._directory / name)
                self.checksums[name] = checksum
        return name in self.checksums

    def _keep_stored(self, key: str, name: str) -> None:
        if self._store:
            with contextlib.suppress(OSError):
                os.link(self._directory / name, self._store / key)
                os.symlink("{} {}".format(*self.checksums[name]), self._store / f"{key}.checksum")

    def _write(self, name: str, blocks: Iterable[bytes], mode: int = 0o666) -> Rejected | None:
        path = self._directory / name
        try:
            with NewFile(path, mode) as copy:
                for block in blocks:
                    if self._room and not self._room.make(len(block)):
                        raise OSError(DISK_FULL[0], os.strerror(DISK_FULL[0]))
                    copy.write(block)
        except OSError as error:
            path.unlink(missing_ok=True)
            if error.errno in DISK_FULL and self._room is None:
                raise
            return Rejected(f"could not be saved ({error.strerror})")
        self.checksums[name] = copy.checksum
        return None


def _identity(file: io.FileIO) -> str:
    status = os.fstat(file.fileno())
    times = f"{status.st_mtime_ns}-{status.st_ctime_ns}"
    return f"{status.st_dev}-{status.st_ino}-{status.st_size}-{times}"


def _may_be_rewritten(file: io.FileIO, name: str, mapped_by: int | None) -> bool:
    """A modification time can be set back. A change time cannot, but a rename moves it too."""
    status = os.fstat(file.fileno())
    if mapped_by is None or status.st_ctime_ns <= mapped_by:
        return False
    with contextlib.suppress(OSError):
        return status.st_mtime_ns > mapped_by or os.path.samestat(status, os.stat(name))
    return status.st_mtime_ns > mapped_by
