"""The memory of agent/layout.h, as the supervisor and the caller see it."""

from __future__ import annotations

import ctypes
import mmap
import os
from ctypes import c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64
from enum import IntEnum

# Offsets from HOME, and in the file that holds the shared parts.
HOME = 0x7E70_0000_0000
BITMAP, BITMAP_SIZE = 0, 0x10000
CONTROL, CONTROL_SIZE = 0x10000, 0x4000
PRIVATE, PRIVATE_SIZE, AREA_STACK = 0x20000, 0x2000, 0x1600
AGENT = 0x30000
UNIT, UNIT_SIZE = 0x3F000, 128 << 20
TOUCHED = 0xF00_0000
INPUT, LARGEST_INPUT = 0x1000_0000, 16 << 20
INPUT_SIZE = LARGEST_INPUT + mmap.PAGESIZE
COPY_END = 0x3000_0000

MAILBOXES, MOST_TRUSTED, MOST_FILES = 128, 512, 64
FREE, ASKED, ANSWERED = 0, 2, 3

_FUTEX, _FUTEX_WAIT, _FUTEX_WAKE = 202, 0, 1
_system_call = ctypes.CDLL(None).syscall


class Question(IntEnum):
    """Each with a mailbox's two words."""

    TRANSLATE = 0  # an address -> an Answer, and the nanoseconds that it took
    LOCATE = 1  # an address in the unit -> the program's, and which slots hold its registers
    DISTRUST = 2  # the start and end of code that may change
    CONFINE = 3  # the address of a seccomp filter -> whether it forbids the agent's calls
    KILL = 4  # the server has children left
    TIDY = 5  # the server has none
    MARK = 6  # the wait status of a run that lost edges. The server then waits to be released.


class Answer(IntEnum):
    TRANSLATED = 0
    FAULTS = 1  # there is no code there
    UNTRANSLATABLE = 2


class Setup(ctypes.Structure):
    """struct setup."""

    _fields_ = (
        ("entry", c_uint64),  # the fork point
        ("function", c_uint64),  # the persistent one, or 0
        ("calls", c_uint64),  # of that, in each child
        ("tid_address", c_uint64),  # where the C library keeps the thread's id, or 0
        ("clears_tid", c_uint64),
        *((name, c_int32) for name in ("orders", "reports", "memory")),  # descriptors
        ("caller", c_int32),
        *((name, c_uint32) for name in ("is_native", "is_for_afl", "asks_for_marks")),
        *((name, c_uint32) for name in ("rewound_count", "covered_count")),
    )


class Mailbox(ctypes.Structure):
    """struct mailbox."""

    _fields_ = (
        ("state", c_uint32),
        ("question", c_uint16),
        ("tid", c_uint64),
        ("words", c_uint64 * 2),
    )


class Control(ctypes.Structure):
    """struct control."""

    _fields_ = (
        ("setup", Setup),
        ("doorbell", c_uint32),  # counts the questions
        ("released", c_uint32),
        ("is_lost", c_uint32),  # whether covered code may have run uncounted
        ("is_untidy", c_uint32),
        ("server", c_uint32),
        ("recorded", c_uint32),  # 1 asks for a child to record, which answers with its pid
        ("order", c_uint32),
        ("translating", c_uint32),  # how many threads wait for that
        *((name, c_uint64) for name in ("progress", "reported_to")),  # see agent/reporting.c
        *((name, c_uint32) for name in ("child", "zero")),
        ("helped_ns", c_uint64),  # time in translating, since the caller cleared it
        ("trusted_count", c_uint64),
        ("states", c_uint8 * MAILBOXES),
        ("mailboxes", Mailbox * MAILBOXES),
        ("trusted", c_uint64 * 2 * MOST_TRUSTED),  # the start and end of code that cannot change
        ("rewound", c_int64 * 2 * MOST_FILES),  # a descriptor, and its offset at the fork point
        ("covered", c_uint64 * 2 * MOST_FILES),  # a file's device and inode
    )


def create() -> int:
    """The file. Only the pages that are used take memory."""
    descriptor = os.memfd_create("ptcap-fork-server")
    os.ftruncate(descriptor, INPUT + INPUT_SIZE)
    return descriptor


def control_of(descriptor: int) -> Control:
    return Control.from_buffer(mmap.mmap(descriptor, CONTROL_SIZE, offset=CONTROL))


def wake(holder: ctypes.Structure, field: str) -> None:
    """Wake whoever waits for a 32-bit field to change."""
    _system_call(_FUTEX, _address(holder, field), _FUTEX_WAKE, 1)


def wait(holder: ctypes.Structure, field: str, value: int, seconds: float) -> None:
    """Sleep while the field has this value, but no longer than that."""
    timeout = (c_int64 * 2)(int(seconds), int(seconds % 1 * 1e9))
    _system_call(_FUTEX, _address(holder, field), _FUTEX_WAIT, c_uint32(value), timeout)


def _address(holder: ctypes.Structure, field: str) -> ctypes.c_void_p:
    return ctypes.c_void_p(ctypes.addressof(holder) + getattr(type(holder), field).offset)
