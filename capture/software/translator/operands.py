"""Re-encodes the operands of instructions that cannot run elsewhere as they are."""

from __future__ import annotations

from iced_x86 import Code, Instruction, Mnemonic, OpKind, Register, RegisterExt

from ptcap.capture.software.translator.templates import NUMBERS, u32, u64

_LEGACY_PREFIXES = frozenset(b"\x26\x2e\x36\x3e\x64\x65\x66\x67\xf0\xf2\xf3")
_FS, _ADDRESS_SIZE = 0x64, 0x67
_REX = range(0x40, 0x50)

# No instruction with a memory operand uses these implicitly, and none names all three.
_SPARE = {Register.RSI: "rsi", Register.RDI: "rdi", Register.RBP: "rbp"}
_SPARE_PARTS = {
    part: name
    for part in range(Register.AL, Register.R15 + 1)
    if (name := _SPARE.get(RegisterExt.full_register(part)))  # type: ignore[arg-type]
}

_DESTINATIONS = frozenset({OpKind.MEMORY, OpKind.MEMORY_ESRDI, OpKind.MEMORY_SEG_RDI})
_ONLY_READ = frozenset({Mnemonic.CMP, Mnemonic.TEST, Mnemonic.PUSH, Mnemonic.NOP})


def uses_gs(instruction: Instruction) -> bool:
    return instruction.segment_prefix == Register.GS


def may_store(instruction: Instruction) -> bool:
    """Whether the instruction can write to memory, other than by pushing."""
    return instruction.op0_kind in _DESTINATIONS and instruction.mnemonic not in _ONLY_READ


def as_constant(instruction: Instruction) -> bytes | None:
    """`lea r64, [rip + x]` as a `mov` of its result."""
    if instruction.code != Code.LEA_R64_M:
        return None
    high, low = divmod(instruction.op0_register - Register.RAX, 8)
    return bytes([0x48 | high, 0xB8 | low]) + u64(instruction.ip_rel_memory_address)


def without_rip(instruction: Instruction, raw: bytes) -> tuple[str, bytes]:
    """A register that the instruction does not use, and the instruction with it for rip."""
    operands = (instruction.op0_register, instruction.op1_register, instruction.op2_register)
    used = [_SPARE_PARTS.get(register) for register in operands]
    spare = "rsi" if "rsi" not in used else "rdi" if "rdi" not in used else "rbp"
    code, at = bytearray(raw), 0
    # The bit that extends the base register meant nothing with rip, and may be set.
    while code[at] in _LEGACY_PREFIXES or code[at] in _REX:
        code[at] &= 0xFE if code[at] in _REX else 0xFF
        at += 1
    lead = code[at]
    if lead in (0xC4, 0x62) or (lead == 0x8F and code[at + 1] & 0x1F >= 8):  # VEX, EVEX, XOP
        code[at + 1] |= 0x20
        at += 5 if lead == 0x62 else 4
    elif lead == 0xC5:
        at += 3
    elif lead == 0x0F:
        at += 3 if code[at + 1] in (0x38, 0x3A) else 2
    else:
        at += 1
    code[at] = 0x80 | code[at] & 0x38 | NUMBERS[spare]  # ModRM: [spare + disp32]
    return spare, bytes(code)


def load_target(instruction: Instruction, raw: bytes) -> bytes:
    """Code that puts the operand of an indirect jump or call in rax."""
    prefixes, _, operand = raw.partition(b"\xff")
    segment = bytes([_FS]) * (instruction.segment_prefix == Register.FS)
    if instruction.is_ip_rel_memory_operand:
        return segment + b"\x48\xa1" + u64(instruction.ip_rel_memory_address)
    address_size = bytes([_ADDRESS_SIZE]) * (_ADDRESS_SIZE in prefixes)
    index_and_base = prefixes[-1] & 3 if prefixes and prefixes[-1] in _REX else 0
    mov = bytes([0x48 | index_and_base, 0x8B, operand[0] & 0xC7])
    return segment + address_size + mov + operand[1:]


def pop_target(instruction: Instruction) -> bytes:
    """Code that does to the stack what a return does, with the address going to rax."""
    if instruction.code == Code.RETNQ:
        return b"\x58"  # pop rax
    size = u32(instruction.stack_pointer_increment)
    return b"\x48\x8b\x04\x24" + b"\x48\x8d\xa4\x24" + size  # mov rax, [rsp]; lea rsp, [rsp + size]
