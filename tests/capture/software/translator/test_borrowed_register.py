"""The translator keeps r11 for itself, but for the instructions that iced-x86 says use it."""

import random

from iced_x86 import Decoder, InstructionInfoFactory, Register, RegisterExt

from ptcap.capture.software.code import instruction_kinds
from ptcap.capture.software.code.instructions import TRANSLATOR_KINDS
from ptcap.capture.software.translator import _native
from ptcap.capture.software.translator.recovery import At, Point
from ptcap.capture.software.translator.shared_unit import Shape, SharedUnit

SIZE = 1 << 20
RET = b"\xc3"


def instructions(choose):
    """Random ones of every encoding, each with whether it uses r11."""
    info = InstructionInfoFactory()
    while True:
        rex = bytes([0x40 | choose.randrange(16)])
        escape = choose.choice([b"", b"", b"\x0f", b"\x0f\x38", b"\x0f\x3a"])
        bits = bytes([choose.randrange(8) << 5 | choose.choice([1, 2, 3, 8, 9, 10])])
        start = choose.choice([rex + escape] * 4 + [b"\xc5", b"\xc4" + bits, b"\x62" + bits])
        start = choose.choice([start] * 8 + [b"\x8f" + bits])
        code = choose.choice([b"", b"", b"\x66", b"\xf3", b"\xf2"]) + start + choose.randbytes(12)
        decoded = Decoder(64, code).decode()
        if (
            TRANSLATOR_KINDS[decoded.code] == instruction_kinds.PLAIN
            and not decoded.has_segment_prefix
        ):
            used = {
                RegisterExt.full_register(r.register) for r in info.info(decoded).used_registers()
            }
            if not (decoded.is_ip_rel_memory_operand or decoded.is_privileged):
                yield code[: decoded.len], Register.R11 in used


def test_an_instruction_that_uses_r11_finds_the_programs_own():
    cases = instructions(random.Random(11))
    starts, code = {}, b""
    while len(starts) < 5000:
        instruction, uses_r11 = next(cases)
        if uses_r11 or len(starts) % 5 == 0:
            starts[len(code)] = instruction, uses_r11
            code += instruction + RET
    unit = SharedUnit(Shape(SIZE, 0, False, (), ()))
    lent = {True: [], False: []}
    for ip, (instruction, uses_r11) in starts.items():
        offset = unit.entry(ip, lambda size, at: code[at : at + size], False)
        first = Point(*_native.locate(unit.tables, offset))
        copy = unit.tables[0].find(instruction, offset if first.at == At.COPY else offset + 9)
        point = Point(*_native.locate(unit.tables, copy))
        assert (point.at, point.ip) == (At.COPY, ip)
        lent[uses_r11].append(not point.saved >> _native.SLOT_R11 // 8 & 1)
        assert lent[uses_r11][-1] or not uses_r11, instruction.hex()
    assert len(lent[True]) > 3000
    assert sum(lent[False]) < len(lent[False]) / 5
