"""The native scanner of common instructions, against iced-x86."""

import itertools
import random

from ptcap.decode import _native as native
from ptcap.decode import x86
from ptcap.elf import Elf

PREFIXES = ["", "66", "f2", "f3", "48", "41", "6648", "f248", "f348", "66f2", "f366", "3e64", "f0"]


def is_known(code, limit):
    ours = native.scan_common_block(code, limit)
    assert ours is None or ours == x86.scan_block(code, limit, 64), code.hex(" ")
    return ours is not None


def test_every_opcode_has_the_length_and_the_ending_that_iced_gives_it():
    chance, known = random.Random(1), 0
    for prefix, escape, opcode in itertools.product(PREFIXES, ("", "0f"), range(256)):
        start = bytes.fromhex(prefix + escape) + bytes([opcode])
        for mod, choice in itertools.product(range(4), range(8)):
            modrm = mod << 6 | choice << 3 | chance.choice((0, 2, 4, 5))
            rest = chance.randbytes(16) if choice else bytes(16)
            known += is_known(start + bytes([modrm]) + rest, 1)
    assert known > 50_000


def test_it_knows_most_blocks_of_a_real_program():
    elf = Elf.open(native.__file__)
    code, at, found = elf.contents(elf.section(".text")), 0, []
    while lengths := x86.scan_block(code[at : at + 200], 150, 64)[0]:
        found.append(is_known(code[at : at + 200], 150))
        at += sum(lengths)
    assert sum(found) > 0.8 * len(found) > 1000
