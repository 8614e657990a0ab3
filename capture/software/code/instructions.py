"""Sorts x86-64 instructions by what they do to the flow of control."""

from __future__ import annotations

from iced_x86 import Code, Instruction, Mnemonic, OpKind

PLAIN = 0
CONDITIONAL = 1  # jcc
COUNTED = 2  # loop and jrcxz: conditional, but with no opposite and no long form
JUMP = 3
CALL = 4
INDIRECT_JUMP = 5
INDIRECT_CALL = 6
RETURN = 7
SYSCALL = 8
# The translator leaves the rest to single-stepping.
LEGACY_SYSCALL = 9  # int 0x80, sysenter
SOFTWARE_INTERRUPT = 10
FAR = 11  # far branches and iret, which can change mode
PUSH_FLAGS = 12  # copied like PLAIN, but shows a single-stepper's trap flag
POP_FLAGS = 13  # may set the trap flag
SPECIAL = 14  # invalid, touches the GS base, or starts a transaction


def _kinds() -> dict[int, int]:
    conditions = [
        "O",
        "NO",
        "B",
        "AE",
        "E",
        "NE",
        "BE",
        "A",
        "S",
        "NS",
        "P",
        "NP",
        "L",
        "GE",
        "LE",
        "G",
    ]
    loops = [
        f"{op}_REL8_64_{count}" for op in ("LOOP", "LOOPE", "LOOPNE") for count in ("ECX", "RCX")
    ]
    far = ["IRETW", "IRETD", "IRETQ", "RETFW", "RETFD", "RETFQ", "RETFW_IMM16", "RETFD_IMM16"]
    far += ["RETFQ_IMM16", *(f"{op}_M16{size}" for op in ("CALL", "JMP") for size in (16, 32, 64))]
    segments = [
        "RDGSBASE_R32",
        "RDGSBASE_R64",
        "WRGSBASE_R32",
        "WRGSBASE_R64",
        "POPW_GS",
        "POPQ_GS",
    ]
    segments += ["LGS_R16_M1616", "LGS_R32_M1632", "LGS_R64_M1664"]
    segments += ["MOV_SREG_RM16", "MOV_SREG_R32M16", "MOV_SREG_R64M16"]
    names = {
        CONDITIONAL: [f"J{when}_REL{size}_64" for when in conditions for size in (8, 32)],
        COUNTED: [*loops, "JECXZ_REL8_64", "JRCXZ_REL8_64"],
        JUMP: ["JMP_REL8_64", "JMP_REL32_64"],
        CALL: ["CALL_REL32_64"],
        INDIRECT_JUMP: ["JMP_RM64"],
        INDIRECT_CALL: ["CALL_RM64"],
        RETURN: ["RETNQ", "RETNQ_IMM16"],
        SYSCALL: ["SYSCALL"],
        LEGACY_SYSCALL: ["SYSENTER"],
        SOFTWARE_INTERRUPT: ["INT3", "INT1", "INT_IMM8"],
        FAR: far,
        PUSH_FLAGS: ["PUSHFW", "PUSHFQ"],
        POP_FLAGS: ["POPFW", "POPFQ"],
        SPECIAL: ["INVALID", "UD2", "HLT", "XBEGIN_REL16", "XBEGIN_REL32", "UIRET", *segments],
    }
    return {getattr(Code, name): kind for kind, group in names.items() for name in group}


def _translator_kinds() -> bytes:
    kinds = bytearray(max(code for code in vars(Code).values() if isinstance(code, int)) + 1)
    for code, kind in KINDS.items():
        kinds[code] = PLAIN if kind == PUSH_FLAGS else kind
    return bytes(kinds)


KINDS = _kinds()  # by iced's Code; any other instruction is PLAIN
TRANSLATOR_KINDS = _translator_kinds()

_DESTINATIONS = frozenset({OpKind.MEMORY, OpKind.MEMORY_ESRDI, OpKind.MEMORY_SEG_RDI})
_ONLY_READ = frozenset({Mnemonic.CMP, Mnemonic.TEST, Mnemonic.PUSH, Mnemonic.NOP})


def may_store(instruction: Instruction) -> bool:
    """Whether the instruction can write to memory, other than by pushing."""
    return instruction.op0_kind in _DESTINATIONS and instruction.mnemonic not in _ONLY_READ
