"""Logs values for an instruction that runs in place, as translated code does for the others."""

from __future__ import annotations

import ctypes
import errno
import struct

from ptcap.capture.software.code.address_space import PAGE
from ptcap.capture.software.thread import Thread
from ptcap.capture.target import ptrace
from ptcap.capture.values import recipes
from ptcap.reader.session import values

_RETURNS = (b"\xc3", b"\xc2")
_PREFIXES = b"\xf2\xf3\x2e\x3e" + bytes(range(0x40, 0x50))
_LIBC = ctypes.CDLL(None, use_errno=True)
_Vector = ctypes.c_uint64 * 2


def log_values(thread: Thread) -> None:
    regs, space = thread.regs, thread.process.space
    if recipe := space.hooks.entries.get(regs.rip):
        thread.log.extend(_entry(thread, recipe))
        if recipe[1] and (cache := thread.process.cache):
            cache.home.await_return(recipe[1], int.from_bytes(space.read(regs.rsp, 8), "little"))
    if space.hooks.results and space.read(regs.rip, 4).lstrip(_PREFIXES).startswith(_RETURNS):
        thread.log.extend(_entry(thread, space.hooks.results[0]))


def _entry(thread: Thread, recipe: bytes) -> bytes:
    """Empty if the stack does not hold all the arguments."""
    body = b""
    for source in recipe[2:]:
        word = _word(thread, source & ~recipes.IS_STRING)
        if len(word) < 8:
            return b""
        body += word
        if source & recipes.IS_STRING:
            address = int.from_bytes(word, "little")
            body += values.pack_string(_read(thread, address, values.LONGEST_STRING + 1))
    return values.pack_entry(recipe[0], thread.regs.rsp, body)


def _word(thread: Thread, source: int) -> bytes:
    if source < recipes.FIRST_XMM:
        return struct.pack("<Q", getattr(thread.regs, recipes.REGISTERS[source]))
    if source < recipes.FIRST_ON_STACK:
        return ptrace.get_xmm(thread.tid, source - recipes.FIRST_XMM)[:8]
    return _read(thread, thread.regs.rsp + 8 * (1 + source - recipes.FIRST_ON_STACK), 8)


def _read(thread: Thread, address: int, size: int) -> bytes:
    """As much as the program could read itself. /proc/PID/mem would ignore protection."""
    first = min(size, PAGE - address % PAGE)
    buffer = ctypes.create_string_buffer(size)
    ours = _Vector(ctypes.addressof(buffer), size)
    theirs = (_Vector * 2)(_Vector(address, first), _Vector(address + first, size - first))
    one, two, none = map(ctypes.c_ulong, (1, 2, 0))
    count = _LIBC.process_vm_readv(thread.tid, ours, one, theirs, two, none)
    if count < 0 and ctypes.get_errno() in (errno.EPERM, errno.ENOSYS):
        return thread.process.space.read(address, size)
    return buffer.raw[: max(count, 0)]
