"""The perf_event_open system call, its ioctls and its mappings."""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os

from ptcap.reader.perfdata.event_attr import EventAttr

SYS_PERF_EVENT_OPEN = 298
PERF_FLAG_FD_CLOEXEC = 8
PERF_TYPE_HARDWARE, PERF_TYPE_SOFTWARE, PERF_TYPE_RAW = 0, 1, 4
PERF_COUNT_SW_DUMMY = 9
FORMAT_TIMES, FORMAT_LOST = 1 << 0 | 1 << 1, 1 << 4  # the times are those enabled and running

IOC_ENABLE, IOC_DISABLE, IOC_SET_OUTPUT = 0x2400, 0x2401, 0x2405
IOC_SET_FILTER, IOC_ID = 0x40082406, 0x80082407

# The program's own symbols, not libc's by name, so that a preloaded library sees the calls.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = _libc.mmap.restype = ctypes.c_long


def open_event(attr: EventAttr, tid: int = 0, cpu: int = -1, group: int = -1) -> int:
    """A descriptor for a new event. Raises OSError."""
    packed = ctypes.create_string_buffer(attr.pack())  # the kernel writes to it on E2BIG
    return call(
        SYS_PERF_EVENT_OPEN, ctypes.addressof(packed), tid, cpu, group, PERF_FLAG_FD_CLOEXEC
    )


def call(number: int, *arguments: int) -> int:
    """Make a system call. Raises OSError."""
    return _checked(_libc.syscall(*map(ctypes.c_long, (number, *arguments))))


def event_id(event: int) -> int:
    return int.from_bytes(fcntl.ioctl(event, IOC_ID, bytes(8)), "little")


class Area:
    """A mapping of an event. Unlike `mmap.mmap`, it costs no descriptor."""

    def __init__(self, event: int, size: int, offset: int = 0, *, writable: bool = True) -> None:
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        arguments = (0, size, protection, mmap.MAP_SHARED, event, offset)
        self._address = _checked(_libc.mmap(*map(ctypes.c_long, arguments)))
        self._size = size
        self.view = memoryview((ctypes.c_char * size).from_address(self._address)).cast("B")

    def close(self) -> None:
        """Unmap it. No slice of `view` may be used afterwards."""
        _libc.munmap(ctypes.c_long(self._address), ctypes.c_long(self._size))


def _checked(result: int) -> int:
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
