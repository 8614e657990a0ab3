"""Keeps shared units between recordings. Whatever goes wrong here only makes a run slower.

A file's name comes from a sample of the code, and is only a way to find it. It holds, in order: a
header, the key, the offsets of the pages that were translated, those pages, the unit's two tables
and its memory. It is used only if its checksum and its key are right and those pages are the same.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import stat
import struct
from array import array
from collections.abc import Iterator
from itertools import chain

from zlib_ng import zlib_ng

from ptcap import __version__
from ptcap.capture.host import cache_folder
from ptcap.capture.software.code.address_space import PAGE
from ptcap.capture.software.output.worker import Meanwhile
from ptcap.capture.software.translator import _native
from ptcap.capture.software.translator.shared_unit import Read, Shape, SharedUnit
from ptcap.reader.files import BLOCK, blocks_of

# The CRC-32 of all that follows it; the sizes of the key, the offsets, the tables and the memory.
_HEADER = struct.Struct("<6I")
_SAMPLES, _SAMPLE_SIZE = 64, 16 << 10
_BYTES_WORTH_A_TRAP = 256 << 10  # that can be saved in the time of one
_FIRST_TRAP = 60  # traps' worth: it imports the decoder of instructions
_SPARE_ROOM = 20  # times a file's size that its disk must have free


class DiskCache:
    def name_for(self, shape: Shape, read: Read) -> str:
        sample = 0
        for offset in range(0, shape.size, max(_SAMPLE_SIZE, shape.size // _SAMPLES)):
            sample = zlib_ng.crc32(read(min(_SAMPLE_SIZE, shape.size - offset), offset), sample)
        return f"{zlib_ng.crc32(_key(shape)):08x}-{sample:08x}"

    def load(self, name: str, shape: Shape, meanwhile: Meanwhile) -> SharedUnit | None:
        """Another CPU loads half of it. The caller must still see whether it `matches` its code."""
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with (
            contextlib.suppress(OSError, ValueError, MemoryError, struct.error),
            _folder(create=False) as folder,
            io.FileIO(os.open(name, flags, dir_fd=folder)) as file,
        ):
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode) and cache_folder.is_private(status):
                with contextlib.suppress(OSError):
                    os.utime(file.fileno())
                return _read(file, status.st_size, shape, meanwhile)
        return None

    def save(self, name: str, unit: SharedUnit) -> None:
        """Replace the file, if enough has been added for that to pay."""
        if not unit.traps or (unit.traps + _FIRST_TRAP) * _BYTES_WORTH_A_TRAP < unit.used:
            return
        unit.traps = 0
        with contextlib.suppress(OSError, MemoryError), _folder(create=True) as folder:
            disk = os.fstatvfs(folder)
            if disk.f_bavail * disk.f_frsize > _SPARE_ROOM * unit.used:
                _replace(folder, name, unit)
                _trim(folder)


@contextlib.contextmanager
def _folder(*, create: bool) -> Iterator[int]:
    folder = cache_folder.open_folder(create=create)
    try:
        yield folder
    finally:
        os.close(folder)


@functools.cache
def _maker() -> str:
    """This ptcap and this CPU. The checksums tell two builds of one version apart."""
    from importlib.util import find_spec

    sums = []
    for module in (_native.__name__, "ptcap.capture.software.code.instructions"):
        spec = find_spec(module)
        with contextlib.suppress(OSError), open((spec and spec.origin) or "", "rb") as file:
            sums.append(zlib_ng.crc32(file.read()))
    return f"ptcap {__version__} {sums} {_native.cpu_features().hex()}"


def _key(shape: Shape) -> bytes:
    return f"{_maker()} {tuple(shape)}".encode()


def _read(file: io.FileIO, size: int, shape: Shape, meanwhile: Meanwhile) -> SharedUnit | None:
    header = file.read(_HEADER.size)
    expected, key_size, offsets_size, blocks_size, pieces_size, used = _HEADER.unpack(header)
    crc32, unit = zlib_ng.crc32(header[4:]), SharedUnit(shape)
    tables_size = offsets_size // 4 * (4 + PAGE) + blocks_size + pieces_size
    if size != _HEADER.size + key_size + tables_size + used or used > unit.size:
        return None

    def take(count: int) -> bytearray:
        nonlocal crc32
        file.readinto(part := bytearray(count))
        crc32 = zlib_ng.crc32(part, crc32)
        return part

    if take(key_size) != _key(shape):
        return None
    of_memory = None

    def copy_memory() -> None:
        nonlocal of_memory
        with contextlib.suppress(OSError, ValueError, MemoryError):
            of_memory = _copy(file.fileno(), size - used, size, unit.descriptor)

    with meanwhile(copy_memory):
        for offset in array("I", take(offsets_size)):
            unit.pages[offset] = page = file.read(PAGE)
            crc32 = zlib_ng.crc32(page, crc32)
        unit.tables = (unit.tables[0], take(blocks_size), take(pieces_size))
    is_whole = of_memory is not None and zlib_ng.crc32_combine(crc32, of_memory, used) == expected
    return unit if is_whole else None


def _copy(source: int, start: int, end: int, target: int) -> int | None:
    """Copy a part of a file to the start of another, and return its CRC unless it falls short."""
    crc32, buffer = 0, memoryview(bytearray(min(BLOCK, end - start)))
    for offset in range(start, end, BLOCK):
        block = buffer[: end - offset]
        os.preadv(source, [block], offset)
        if os.pwrite(target, block, offset - start) != len(block):
            return None
        crc32 = zlib_ng.crc32(block, crc32)
    return crc32


def _replace(folder: int, name: str, unit: SharedUnit) -> None:
    """Others may be reading or replacing it meanwhile, so it is written under another name."""
    key, offsets = _key(unit.shape), array("I", unit.pages).tobytes()
    _, blocks, pieces = unit.tables
    header = _HEADER.pack(0, len(key), len(offsets), len(blocks), len(pieces), unit.used)
    fresh = f"{name}.{os.urandom(6).hex()}"
    descriptor = os.open(fresh, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    try:
        with open(descriptor, "wb", buffering=BLOCK) as file:
            file.seek(4)
            crc32 = 0
            tables: list[bytes | bytearray] = [header[4:], key, offsets, *unit.pages.values()]
            tables += [blocks, pieces]
            for part in chain(tables, blocks_of(unit.descriptor, 0, unit.used)):
                file.write(part)
                crc32 = zlib_ng.crc32(part, crc32)
            file.seek(0)
            file.write(crc32.to_bytes(4, "little"))
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)  # or ext4 would write the new one to disk at once
        os.rename(fresh, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        os.unlink(fresh, dir_fd=folder)
        raise


def _trim(folder: int) -> None:
    files = cache_folder.files(folder)
    size = sum(status.st_size for _, status in files)
    for name, status in files:
        if size <= cache_folder.LIMIT:
            return
        size -= status.st_size
        with contextlib.suppress(OSError):
            os.unlink(name, dir_fd=folder)
