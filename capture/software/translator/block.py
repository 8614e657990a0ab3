"""Translates one block: the code from an address to its first branch that is always taken."""

from __future__ import annotations

from bisect import bisect_right
from typing import TYPE_CHECKING

from iced_x86 import Decoder, Instruction

from ptcap.capture.software import instructions as x86
from ptcap.capture.software import log
from ptcap.capture.software.space import LONGEST_INSTRUCTION, PAGE, Page, Space
from ptcap.capture.software.translator import operands
from ptcap.capture.software.translator import templates as t
from ptcap.capture.software.translator.templates import Template, i32, u32, u64

if TYPE_CHECKING:
    from ptcap.capture.software.translator.cache import CodeCache

_LONGEST_BLOCK = 512
_GS_PREFIX = 0x65
_STORE = -1  # in code that can change, the kind of an instruction that might change it
_TRANSLATED = frozenset(range(x86.SYSCALL + 1)) | {x86.PUSH_FLAGS}
_PUSH_RETURN_ADDRESS = {  # push qword [rip + distance], which lies just past the template
    template: b"\xff\x35" + u32(template.size) for template in (t.EXIT, t.DISPATCH)
}
_SKIP_EXIT = [bytes([0x70 | condition ^ 1, t.EXIT.size]) for condition in range(16)]


class Block:
    """`source` holds the program's bytes if they can change, and is empty if not."""

    __slots__ = ("born", "end", "offset", "source", "start")

    def __init__(self, start: int, end: int, offset: int, born: int, source: bytes) -> None:
        self.start, self.end, self.offset, self.born, self.source = start, end, offset, born, source


# (offset in the cache, template, ip, conditional branches passed in the block, block)
Piece = tuple[int, Template, int, int, Block | None]


class Translation:
    """The making of one block. `code` is empty if the first instruction has to be stepped."""

    def __init__(self, cache: CodeCache, space: Space, ip: int, tid: int | None) -> None:
        self.code = bytearray()
        self.likely: list[tuple[int, bool]] = []  # addresses, and whether a return leads there
        self._cache, self._origin, self._start, self._branches = cache, cache.used, ip, 0
        pages, self._source = _read(space, ip, tid)
        volatile = any(page.volatile for page in pages)
        self._select(space, volatile)
        if self._end > ip:
            size = self._end - ip
            born = space.publish_span(pages, ip, size) if volatile or pages[1:] else pages[0].born
            self.block = Block(ip, self._end, cache.used, born, self._source[:size] * volatile)
            self._emit(volatile)

    def _select(self, space: Space, volatile: bool) -> None:
        """Decide where the block ends, and note the instructions that are not simply copied."""
        start, kind_of, translated = self._start, x86.KINDS.get, self._cache.blocks
        limit = (start | PAGE - 1) + 1
        if (index := bisect_right(space.boundaries, start)) < len(space.boundaries):
            limit = min(limit, space.boundaries[index])
        may_use_gs = _GS_PREFIX in self._source
        special: list[tuple[int, Instruction]] = []
        end, branches = start, 0
        for instruction in Decoder(64, self._source, ip=start):
            kind = kind_of(instruction.code, x86.PLAIN)
            if kind not in _TRANSLATED or (may_use_gs and operands.uses_gs(instruction)):
                break
            if kind == x86.SYSCALL and instruction.len != 2:
                break
            end = instruction.next_ip
            if kind == x86.PLAIN or kind == x86.PUSH_FLAGS:
                if instruction.is_ip_rel_memory_operand:
                    special.append((x86.PLAIN, instruction))
                if volatile and operands.may_store(instruction):
                    special.append((_STORE, instruction))
            else:
                special.append((kind, instruction))
                branches += 1
                if kind > x86.COUNTED or branches == log.MOST_BRANCHES or end in translated:
                    break
            if end >= limit:
                break
        self._special, self._end = special, end

    def _emit(self, volatile: bool) -> None:
        self._done = self._start  # the first address that has no translation yet
        if volatile:
            stores = [found.next_ip for kind, found in self._special if kind == _STORE]
            stretches = iter([*stores, self._end])
            self._check(next(stretches))
        for kind, instruction in self._special:
            if kind == x86.CONDITIONAL:
                self._copy(instruction.ip, even_nothing=True)
                self.code += _SKIP_EXIT[instruction.condition_code - 1]
                self._side_exit(instruction)
            elif kind == _STORE:
                self._copy(instruction.next_ip)
                self._check(next(stretches))
            else:
                self._copy(instruction.ip)
                self._done = instruction.next_ip
                if kind == x86.PLAIN:
                    self._rip_relative(instruction)
                elif kind == x86.COUNTED:
                    self._counted(instruction)
                else:
                    self._final_branch(kind, instruction)
                    return
        self._copy(self._end)
        self._exit(self._end)
        self.likely.append((self._end, False))

    def _copy(self, end: int, *, even_nothing: bool = False) -> None:
        if self._done < end or even_nothing:
            self._piece(t.COPY, self._done)
            self.code += self._source[self._done - self._start : end - self._start]
            self._done = end

    def _check(self, end: int) -> None:
        """Compare the code up to `end`, where an instruction might write to what follows it."""
        start = self._done
        if start == end:
            return
        at = self._piece(t.CHECK, start)
        self.code += t.CHECK.code % t.CHECK.trap(at)
        size = next(size for size in t.COMPARE if size <= end - start)
        compare, stale = t.COMPARE[size], at + t.CHECK.offsets["stale"]
        for address in (*range(start, end - size, size), end - size):
            offset = address - self._start
            negated = -int.from_bytes(self._source[offset : offset + size], "little") % 2**64
            back = stale - (self._origin + len(self.code) + compare.size)
            self.code += compare.code % (u64(address), u64(negated), i32(back))
        self.code += t.CHECKED

    def _rip_relative(self, instruction: Instruction) -> None:
        if constant := operands.as_constant(instruction):
            self._piece(t.START, instruction.ip)
            self.code += constant
            return
        register, rewritten = operands.without_rip(instruction, self._raw(instruction))
        self._piece(t.BORROW[register], instruction.ip)
        self.code += t.BORROW[register].code % u64(self._done) + rewritten
        self._piece(t.GIVE_BACK[register], self._done)
        self.code += t.GIVE_BACK[register].code % ()

    def _counted(self, instruction: Instruction) -> None:
        self._piece(t.START, instruction.ip)
        self.code += self._raw(instruction)[:-1] + b"\x02"  # if taken, skip the next jump
        self._branches += 1
        self._piece(t.START, instruction.next_ip)
        self._branches -= 1
        self.code += bytes([0xEB, t.EXIT.size])
        self._side_exit(instruction)

    def _side_exit(self, instruction: Instruction) -> None:
        self._branches += 1
        self._done = instruction.next_ip
        self._exit(instruction.near_branch_target, taken=1)

    def _final_branch(self, kind: int, instruction: Instruction) -> None:
        ip, after = instruction.ip, instruction.next_ip
        if kind == x86.JUMP:
            self._exit(target := instruction.near_branch_target)
            self.likely.append((target, False))
        elif kind == x86.CALL:
            target = instruction.near_branch_target
            self._piece(t.START, ip)
            self.code += _PUSH_RETURN_ADDRESS[t.EXIT]
            self._exit(target, pushed=0 if target == after else after)
            self.code += u64(after)
            self.likely += [(target, False), (after, True)]
        elif kind == x86.SYSCALL:
            self._syscall(ip, after)
            self.likely.append((after, False))
        else:
            self._piece(t.FETCH, ip)
            self.code += t.FETCH.code % ()
            if kind == x86.RETURN:
                self.code += operands.pop_target(instruction)
                self._dispatch(ip, log.RETURN, 0)
                return
            self.code += operands.load_target(instruction, self._raw(instruction))
            if kind == x86.INDIRECT_JUMP:
                self._dispatch(ip, log.INDIRECT, 0)
                return
            self.code += _PUSH_RETURN_ADDRESS[t.DISPATCH]
            self._dispatch(ip, log.INDIRECT, after)
            self.code += u64(after)
            self.likely.append((after, True))

    def _exit(self, target: int, *, taken: int = 0, pushed: int = 0) -> None:
        cache = self._cache
        path = cache.paths.add(target, pushed, self.block.born, log.DIRECT, self._branches, taken)
        at = self._piece(t.EXIT, target)
        link = cache.link(at + t.EXIT.offsets["link"], target)
        self.code += t.EXIT.code % (u32(path), link, *t.EXIT.trap(at))

    def _dispatch(self, ip: int, kind: int, pushed: int) -> None:
        path = self._cache.paths.add(0, pushed, self.block.born, kind, self._branches, 0)
        at = self._piece(t.DISPATCH, ip)
        to_cache = i32(-(at + t.DISPATCH.offsets["cache"] + 4))
        self.code += t.DISPATCH.code % (u32(path), to_cache, *t.DISPATCH.trap(at))

    def _syscall(self, ip: int, after: int) -> None:
        paths, enter, leave = self._cache.paths, t.ENTER_KERNEL, t.LEAVE_KERNEL
        path = paths.add(0, 0, self.block.born, log.KERNEL, self._branches, 0)
        self.code += enter.code % (*enter.trap(self._piece(enter, ip)), u32(path))
        path = paths.add(after, 0, 0, log.RESUME, 0, 0)
        at = self._piece(leave, after)
        link = self._cache.link(at + leave.offsets["link"], after)
        self.code += leave.code % (u32(path), u64(after), link, *leave.trap(at))

    def _piece(self, template: Template, ip: int) -> int:
        at = self._origin + len(self.code)
        self._cache.pieces.append((at, template, ip, self._branches, self.block))
        return at

    def _raw(self, instruction: Instruction) -> bytes:
        return self._source[instruction.ip - self._start : instruction.next_ip - self._start]


def _read(space: Space, ip: int, tid: int | None) -> tuple[list[Page], bytes]:
    """A block stays within a page, but for a last instruction that straddles the next."""
    if not (page := space.page(ip, tid)):
        return [], b""
    start = ip % PAGE
    if start + LONGEST_INSTRUCTION > PAGE and (second := space.page(ip + PAGE, tid)):
        return [page, second], page.data[start:] + second.data[:LONGEST_INSTRUCTION]
    return [page], page.data[start : start + _LONGEST_BLOCK]
