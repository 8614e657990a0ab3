"""Machine code to blocks, to text and to operands, by iced-x86."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import iced_x86
from iced_x86 import Decoder, DecoderError, FlowControl, Mnemonic, OpAccess, Register, RegisterExt

from ptcap.decode import _native as native

LONGEST_INSTRUCTION = 15

_DIRECT = (native.ENDS_JUMP, native.ENDS_CALL, native.ENDS_CONDITIONAL)
_MOVE_TO_CONTROL = (iced_x86.Code.MOV_CR_R32, iced_x86.Code.MOV_CR_R64)
_NO_ENDING = -1
_U64 = (1 << 64) - 1

# By iced's instruction code, filled as they are met.
_endings: dict[int, int] = {}


def scan_block(code: bytes, limit: int, word_bits: int) -> tuple[bytes, int, int]:
    """The block at the start of `code`, of instructions that start before `limit`.

    Returns their lengths, how it ends, and how far from its start a direct branch leads.
    """
    decoder = Decoder(word_bits, code)
    lengths = bytearray()
    size = 0
    for instruction in decoder:
        try:
            ending = _endings[instruction.code]
        except KeyError:
            ending = _endings[instruction.code] = _classify(instruction)
        if ending == native.ENDS_INVALID:
            if lengths:
                break
            is_cut = decoder.last_error == DecoderError.NO_MORE_BYTES
            return b"", native.ENDS_STRADDLING if is_cut else ending, 0
        length = instruction.len
        lengths.append(length)
        size += length
        if ending in _DIRECT:
            target = instruction.near_branch_target
            target -= target >> word_bits - 1 << word_bits
            # A call to the next instruction only fetches its address.
            is_fetch = ending == native.ENDS_CALL and target == size
            return bytes(lengths), native.ENDS_JUMP if is_fetch else ending, target
        if ending == native.ENDS_MOV_CR3 and instruction.op0_register != Register.CR3:
            ending = _NO_ENDING
        if ending != _NO_ENDING:
            return bytes(lengths), ending, 0
        if size >= limit:
            break
    return bytes(lengths), native.ENDS_FALL, 0


def _classify(instruction: Any) -> int:
    flow, mnemonic = instruction.flow_control, instruction.mnemonic
    if instruction.is_invalid:
        return native.ENDS_INVALID
    if flow == FlowControl.CONDITIONAL_BRANCH:
        return native.ENDS_CONDITIONAL
    if flow == FlowControl.UNCONDITIONAL_BRANCH:
        return native.ENDS_JUMP if instruction.is_jmp_short_or_near else native.ENDS_FAR_JUMP
    if flow == FlowControl.INDIRECT_BRANCH:
        is_near = instruction.is_jmp_near_indirect
        return native.ENDS_INDIRECT_JUMP if is_near else native.ENDS_FAR_JUMP
    if flow == FlowControl.RETURN:
        return native.ENDS_RETURN if mnemonic == Mnemonic.RET else native.ENDS_FAR_RETURN
    if instruction.is_call_near:
        return native.ENDS_CALL
    if instruction.is_call_near_indirect:
        return native.ENDS_INDIRECT_CALL
    if mnemonic in (Mnemonic.VMLAUNCH, Mnemonic.VMRESUME):
        return native.ENDS_VM_ENTRY
    if flow in (FlowControl.CALL, FlowControl.INDIRECT_CALL, FlowControl.INTERRUPT):
        return native.ENDS_FAR_CALL
    if mnemonic == Mnemonic.PTWRITE:
        return native.ENDS_PTWRITE
    if instruction.code in _MOVE_TO_CONTROL:
        return native.ENDS_MOV_CR3
    return native.ENDS_FALL if flow == FlowControl.EXCEPTION else _NO_ENDING


def split(code: bytes, count: int, word_bits: int) -> Iterator[bytes]:
    """The bytes of each of the first `count` instructions."""
    for _, instruction in zip(range(count), Decoder(word_bits, code), strict=False):
        yield code[instruction.ip : instruction.next_ip]


def is_branch(code: bytes, word_bits: int) -> bool:
    ending = _classify(Decoder(word_bits, code).decode())
    return native.ENDS_JUMP <= ending <= native.ENDS_VM_ENTRY


def as_text(code: bytes, address: int, word_bits: int) -> str:
    """One instruction, in Intel's syntax."""
    formatter = iced_x86.Formatter(iced_x86.FormatterSyntax.INTEL)
    formatter.hex_prefix, formatter.hex_suffix = "0x", ""
    formatter.uppercase_hex = formatter.branch_leading_zeros = formatter.show_branch_size = False
    formatter.space_after_operand_separator = formatter.rip_relative_addresses = True
    return formatter.format(Decoder(word_bits, code, ip=address).decode())


def register_names() -> dict[Any, str]:
    """By iced's numbers, in lower case."""
    return {number: name.lower() for name, number in vars(Register).items() if name.isupper()}


def used_by(
    code: bytes, address: int, registers: Mapping[str, int], *, has_run: bool
) -> tuple[dict[str, int], list[int]]:
    """The registers that a 64-bit instruction reads, and the addresses of the memory it uses."""
    instruction = Decoder(64, code, ip=address).decode()
    if has_run and "rsp" in registers:
        before = registers["rsp"] - instruction.stack_pointer_increment & _U64
        registers = {**registers, "rsp": before}
    names = register_names() | {Register.FS: "fs_base", Register.GS: "gs_base"}

    def name_of(register: Any) -> str:
        return names[RegisterExt.full_register(register)]

    facts = iced_x86.InstructionInfoFactory().info(instruction)
    unread = OpAccess.WRITE, OpAccess.COND_WRITE, OpAccess.NONE
    read = [name_of(used.register) for used in facts.used_registers() if used.access not in unread]
    addresses = []
    for memory in facts.used_memory():
        segment = memory.segment if memory.segment in (Register.FS, Register.GS) else Register.NONE
        terms = [(memory.base, 1), (memory.index, memory.scale), (segment, 1)]
        terms = [(register, scale) for register, scale in terms if register != Register.NONE]
        if all(name_of(r) in registers and RegisterExt.size(r) != 4 for r, _ in terms):
            total = sum(registers[name_of(register)] * scale for register, scale in terms)
            addresses.append(total + memory.displacement & _U64)
    return {name: registers[name] for name in read if name in registers}, addresses
