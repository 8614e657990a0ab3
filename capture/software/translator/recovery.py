"""Turns the state of a thread that has stopped in the cache back into the program's own."""

import struct
from enum import IntEnum
from typing import NamedTuple

from ptcap.capture.software.output.log import without_last_branch
from ptcap.capture.software.thread import InCache, Thread
from ptcap.capture.software.translator import _native as layout
from ptcap.capture.software.translator.code_cache import CodeCache
from ptcap.capture.target import ptrace
from ptcap.capture.target.ptrace import NO_SYSCALL

TRAP_SIGNAL = layout.TRAP_SIGNAL

_REGISTERS = ("rax", "rcx", "rdx", "rbp", "rsi", "rdi", "r11")  # in the order of their slots
_TRAP_SLOTS = slice(layout.SLOT_TRAP // 8, layout.SLOT_OLD_MASK // 8 + 1)
_LAHF_FLAGS, _OVERFLOW_FLAG = 0xD5, 0x800
_ROUTINES_END = len(layout.ROUTINES)
_SYSCALL_SIZE = 2
_USER_LIMIT = 1 << 47
_WORTH_LENDING = 1 << 16


class At(IntEnum):
    """Where the program is, at a point of the translated code."""

    START = 0  # at `ip`, by a path that is not logged yet
    COPY = 1  # the same, among its own instructions
    CHECK = 2  # the same, comparing the code with its copy
    STALE = 3  # the same, and the code has changed
    CALLED = 4  # at `ip`, by a call whose `entry` is not logged yet. It may have faulted.
    ARRIVED = 5  # at `ip`
    JUMPED = 6  # at the address in rax, by a branch whose `entry` is not logged yet
    LANDING = 7  # at the address in the TARGET slot
    CALLING = 8  # at the system call that ends there
    GATED = 9  # the same, and the tracer wants to see that call
    RETURNED = 10  # at that address, just out of the kernel
    WOKEN = 11  # the same, perhaps too early, although no signal has come
    READING = 12  # like START, reading values or a stub's slot. It may have faulted, or called.


_AT = tuple(At)


class Point(NamedTuple):
    """What a template's mark and its piece say."""

    at: int
    unlog: int  # bytes to take back from the log
    saved: int  # a bit for each slot that holds its register's value
    ip: int = 0
    outcomes: int = 0  # of the path's conditional branches
    block: int = 0  # the address at which the block starts
    entry: bytes = b""  # that is due next, as far as it is known


def is_trapping(thread: Thread) -> bool:
    """Whether the thread has blocked its signals in the trap routine, and is about to stop."""
    assert thread.process.cache
    offset = thread.regs.rip - thread.process.cache.home.address
    return layout.ROUTINES_BLOCKED <= offset < _ROUTINES_END


def has_trapped(thread: Thread) -> bool:
    assert thread.process.cache
    return thread.regs.rip - thread.process.cache.home.address == layout.ROUTINES_SENT


def recover(thread: Thread, state: InCache) -> At:
    """Correct the loaded registers, and move the thread's entries to its log.

    The result tells how the thread came to be there.
    """
    cache, area, regs = thread.process.cache, thread.area, thread.regs
    assert cache
    assert area
    slots = area.slots
    point, base = _locate(cache, _leave_trap_routine(thread, cache.home.address, slots))
    at, ip = _AT[point.at], (base + point.ip) % 2**64
    target = regs.rax if at is At.JUMPED else slots[layout.SLOT_TARGET // 8]
    if point.saved:
        _restore(regs, slots, point.saved)
    regs.gs_base = state.gs_base
    thread.state, thread.changed = None, True

    entries, stack = area.entries(), regs.rsp & 0xFFFFFFFF
    rest = point.entry + struct.pack("<QI", target, stack) if at is At.JUMPED else b""
    is_wild = at in (At.JUMPED, At.LANDING) and target >= _USER_LIMIT
    if is_wild and _undo_wild_branch(thread, state, bytes(entries) + rest):
        return At.GATED
    take_entries(thread, state, entries[: -point.unlog] if point.unlog else entries)

    if at is At.ARRIVED:
        regs.rip = ip
    elif at is At.LANDING or at is At.JUMPED:
        regs.rip = cache.wanted_landing = target
        cache.home.forget_landing(target)  # it may be that of a block that has been retired
        thread.log.extend(rest)
    elif at is At.CALLED:
        regs.rip = ip
        thread.log.extend(point.entry + struct.pack("<I", stack))
    elif at is At.RETURNED or at is At.WOKEN:
        regs.rip = regs.rcx = target
        thread.log.running, thread.called_at = False, slots[layout.SLOT_CALLED // 8]
        if at is At.WOKEN:
            regs.orig_rax = slots[layout.SLOT_NUMBER // 8]
    elif at is At.CALLING or at is At.GATED:
        regs.rip = target - _SYSCALL_SIZE
        thread.log.reached(regs.rip, slots[layout.SLOT_WORD // 8] & 15)
        thread.step_at = regs.rip if at is At.GATED else None
    else:
        regs.rip = ip
        thread.log.extend(point.entry)
        thread.log.reached(ip, point.outcomes)
        if at is At.STALE:
            cache.private.retire(point.block)
        elif at is At.READING:
            regs.orig_rax = NO_SYSCALL
    return at


def take_entries(thread: Thread, state: InCache, entries: memoryview) -> None:
    """Move entries from the thread's area to its log."""
    log, done, is_lent = thread.log, 0, len(entries) >= _WORTH_LENDING
    take = log.lend if is_lent else log.extend
    for position, kind, tsc in state.notes:
        take(entries[done:position])
        log.note(kind, tsc)
        done = position
    take(entries[done:])
    if is_lent:
        assert thread.process.cache
        assert thread.area
        area, thread.area = thread.area, None
        log.once_encoded(thread.process.cache.home.areas.release(area))


def _leave_trap_routine(thread: Thread, home: int, slots: memoryview) -> int:
    """Undo as much of that routine as has run, and return the address that went there."""
    regs = thread.regs
    offset = regs.rip - home
    if not layout.ROUTINES_TRAP <= offset < _ROUTINES_END:
        return regs.rip
    if offset < layout.ROUTINES_SAVED:
        return int(regs.rcx)
    regs.rax, regs.rdx, regs.rsi, regs.rdi, regs.r10, regs.r11, origin, mask = slots[_TRAP_SLOTS]
    regs.orig_rax = NO_SYSCALL
    if offset >= layout.ROUTINES_BLOCKED:
        ptrace.set_sigmask(thread.tid, mask)
    return origin


def _locate(cache: CodeCache, address: int) -> tuple[Point, int]:
    """The point, and the base of its unit."""
    if 0 <= address - cache.home.address < _ROUTINES_END:
        return Point(*layout.locate_in_routines(address - cache.home.address)), 0
    unit, offset, base = cache.unit_at(address)
    return Point._make(layout.locate(unit.tables, offset)), base


def _restore(regs: ptrace.Registers, slots: memoryview, saved: int) -> None:
    if saved >> layout.RCX_IN_R11 // 8 & 1:
        regs.rcx = regs.r11
    for slot, name in enumerate(_REGISTERS):
        if saved >> slot & 1:
            setattr(regs, name, slots[slot])
    if saved >> layout.SLOT_R10 // 8 & 1:
        regs.r10 = slots[layout.SLOT_R10 // 8]
    if saved >> layout.SLOT_FLAGS // 8 & 1:
        flags = slots[layout.SLOT_FLAGS // 8]
        others = regs.eflags & ~(_LAHF_FLAGS | _OVERFLOW_FLAG)
        regs.eflags = others | flags >> 8 & _LAHF_FLAGS | _OVERFLOW_FLAG * (flags & 1)


def _undo_wild_branch(thread: Thread, state: InCache, entries: bytes) -> bool:
    """A branch to a non-canonical address faults at the branch, so it has to run in place."""
    from iced_x86 import Decoder

    if not (undone := without_last_branch(entries, state.entered_at)):
        return False
    before, ip, outcomes = undone
    instruction = Decoder(64, thread.process.space.read(ip, 15)).decode()
    take_entries(thread, state, memoryview(before))
    thread.log.reached(ip, outcomes)
    thread.step_at = thread.regs.rip = ip
    thread.regs.rsp -= instruction.stack_pointer_increment
    return True
