"""Turns the state of a thread that has stopped in the cache back into the program's own."""

from __future__ import annotations

import struct

from iced_x86 import Decoder

from ptcap.capture.software.code.address_space import LONGEST_INSTRUCTION
from ptcap.capture.software.thread import NO_SYSCALL, Thread
from ptcap.capture.software.tracing.interruptions import WAITS
from ptcap.capture.software.translator import layout
from ptcap.capture.software.translator.code_cache import Piece
from ptcap.capture.software.translator.templates import ALL, TRAP_ROUTINE, At
from ptcap.capture.target import ptrace

_SAVED, _BLOCKED, _SENT = (
    layout.TRAP + TRAP_ROUTINE.offsets[label] for label in ("saved", "blocked", "sent")
)
_TRAP_END = layout.TRAP + len(TRAP_ROUTINE.code)
_TRAP_SLOTS = slice(layout.TRAP_SAVED["rax"] // 8, layout.OLD_MASK // 8 + 1)
_LONG_ENTRY = struct.Struct("<IQ")
_USER_LIMIT = 1 << 47
_WORTH_LENDING = 1 << 16


def is_trapping(thread: Thread) -> bool:
    """Whether the thread has blocked its signals in the trap routine, and is about to stop."""
    assert thread.process.cache
    return _BLOCKED <= thread.regs.rip - thread.process.cache.address < _TRAP_END


def has_trapped(thread: Thread) -> bool:
    assert thread.process.cache
    return thread.regs.rip - thread.process.cache.address == _SENT


def recover(thread: Thread) -> At:
    """Correct the loaded registers, and move the thread's entries to its log.

    The result tells how the thread came to be there.
    """
    cache, area, regs = thread.process.cache, thread.area, thread.regs
    assert cache
    assert area
    slots, offset = area.slots, regs.rip - cache.address
    thread.in_cache, thread.changed, regs.gs_base = False, True, thread.gs_base
    if layout.TRAP <= offset < _SAVED:
        offset = regs.rcx
    elif _SAVED <= offset < _TRAP_END:
        saved = slots[_TRAP_SLOTS]
        if offset >= _BLOCKED:
            ptrace.set_sigmask(thread.tid, saved[7])
        regs.rax, regs.rdx, regs.rsi, regs.rdi, regs.r10, regs.r11, offset, _ = saved
        regs.orig_rax = NO_SYSCALL

    piece = cache.piece_at(offset)
    ip = piece.ip
    (at, restored, unlog), past = ALL[piece.template].mark(offset - piece.offset)
    target = regs.rax if at is At.JUMPED else slots[layout.TARGET // 8]
    for name in restored:
        setattr(regs, name, slots[layout.SAVED[name] // 8])

    entries = area.entries()
    if at in (At.JUMPED, At.LANDING) and target >= _USER_LIMIT:
        if at is At.LANDING:
            piece = cache.dispatch_of(_LONG_ENTRY.unpack(entries[-_LONG_ENTRY.size :])[0])
            entries = entries[: -_LONG_ENTRY.size]
        take_entries(thread, entries)
        _undo_wild_branch(thread, piece)
        thread.step_at = regs.rip
        return At.GATED
    take_entries(thread, entries[:-unlog] if unlog else entries)

    if at is At.ARRIVED:
        regs.rip = ip
    elif at is At.LANDING:
        regs.rip = target
        cache.add_landing(target)
    elif at is At.BRANCHED:
        regs.rip = ip
        thread.log.took(cache.path_of(piece))
    elif at is At.JUMPED:
        regs.rip = target
        thread.log.took(cache.path_of(piece), target)
    elif at is At.RETURNED or at is At.WOKEN:
        regs.rip = regs.rcx = ip
        thread.log.running = False
        if at is At.WOKEN and (number := slots[layout.SAVED["rax"] // 8]) in WAITS:
            regs.rip, regs.rax = ip - 2, number  # another thread has taken the signal
    else:
        regs.rip = ip + past if at is At.COPY else ip
        thread.log.reached(regs.rip, piece.born, piece.branches)
        if at is At.GATED:
            thread.step_at = ip
        elif at is At.STALE:
            cache.retire(ip - piece.into_block)
    return at


def take_entries(thread: Thread, entries: memoryview) -> None:
    """Move entries from the thread's area to its log."""
    if len(entries) < _WORTH_LENDING:
        thread.log.extend(entries)
        return
    assert thread.process.cache
    assert thread.area
    thread.log.lend(entries, thread.process.cache.areas.release(thread.area))
    thread.area = None


def _undo_wild_branch(thread: Thread, piece: Piece) -> None:
    """A branch to a non-canonical address faults at the branch, so it has to run in place."""
    instruction = Decoder(64, thread.process.space.read(piece.ip, LONGEST_INSTRUCTION)).decode()
    thread.regs.rip = piece.ip
    thread.regs.rsp -= instruction.stack_pointer_increment
    thread.log.reached(piece.ip, piece.born, piece.branches)
