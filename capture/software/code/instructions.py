"""Sorts x86-64 instructions by what they do to the flow of control."""

from __future__ import annotations

from iced_x86 import Code, Instruction, Mnemonic, OpKind

from ptcap.capture.software.code import instruction_kinds as kinds


def _kinds() -> dict[int, int]:
    conditions = "O NO B AE E NE BE A S NS P NP L GE LE G".split()  # noqa: SIM905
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
        kinds.CONDITIONAL: [f"J{when}_REL{size}_64" for when in conditions for size in (8, 32)],
        kinds.COUNTED: [*loops, "JECXZ_REL8_64", "JRCXZ_REL8_64"],
        kinds.JUMP: ["JMP_REL8_64", "JMP_REL32_64"],
        kinds.CALL: ["CALL_REL32_64"],
        kinds.INDIRECT_JUMP: ["JMP_RM64"],
        kinds.INDIRECT_CALL: ["CALL_RM64"],
        kinds.RETURN: ["RETNQ", "RETNQ_IMM16"],
        kinds.SYSCALL: ["SYSCALL"],
        kinds.LEGACY_SYSCALL: ["SYSENTER"],
        kinds.SOFTWARE_INTERRUPT: ["INT3", "INT1", "INT_IMM8"],
        kinds.FAR: far,
        kinds.PUSH_FLAGS: ["PUSHFW", "PUSHFQ"],
        kinds.POP_FLAGS: ["POPFW", "POPFQ"],
        kinds.SPECIAL: [
            "INVALID",
            "UD2",
            "HLT",
            "XBEGIN_REL16",
            "XBEGIN_REL32",
            "UIRET",
            *segments,
        ],
    }
    return {getattr(Code, name): kind for kind, group in names.items() for name in group}


def _translator_kinds() -> bytes:
    table = bytearray(max(code for code in vars(Code).values() if isinstance(code, int)) + 1)
    for code, kind in KINDS.items():
        table[code] = kinds.PLAIN if kind == kinds.PUSH_FLAGS else kind
    return bytes(table)


KINDS = _kinds()  # by iced's Code; any other instruction is PLAIN
TRANSLATOR_KINDS = _translator_kinds()

_DESTINATIONS = frozenset({OpKind.MEMORY, OpKind.MEMORY_ESRDI, OpKind.MEMORY_SEG_RDI})
_ONLY_READ = frozenset({Mnemonic.CMP, Mnemonic.TEST, Mnemonic.PUSH, Mnemonic.NOP})


def may_store(instruction: Instruction) -> bool:
    """Whether the instruction can write to memory, other than by pushing."""
    return instruction.op0_kind in _DESTINATIONS and instruction.mnemonic not in _ONLY_READ
