"""Seeded random code, and a random walk through it, traced as real hardware might trace it."""

import random
import struct
from array import array
from typing import NamedTuple

from tests.decode.pt_model import TSX, Tracer
from tests.decode.sessions import Recording

# Far enough apart to need every form of address compression.
AREAS = {0x40_0000: 64, 0x7F12_3456_0000: 64, 0x7F12_ABCD_0000: 64, 0xFFFF_FFFF_8100_0000: 64}
AREA_32 = 0xF700_0000
FUNCTIONS_PER_AREA = 12

ENCODINGS = {
    "plain": ["90", "31c0", "0f1f4000", "660f1f840000000000", "f3a4", "c5f877", "c7f800000000"],
    "conditional": ["0f85"],
    "jump": ["e9"],
    "call": ["e8"],
    "fetch": ["e8"],
    "indirect jump": ["ffe0"],
    "indirect call": ["ffd0", "ff10"],
    "return": ["c3", "c20800"],
    "system call": ["0f05", "cd80"],
    "far jump": ["ff28"],
    "ptwrite": ["f30faee0"],
    "move to cr3": ["0f22d8"],
}
WEIGHTS = [40, 20, 3, 8, 1, 2, 3, 3, 1, 1, 2, 0.3]
DIRECT = ("conditional", "jump", "call", "fetch")


class Instruction(NamedTuple):
    kind: str
    end: int
    target: int
    word_bits: int


class Machine:
    """`ran` has the instructions, and `written` the value, address and time of each PTWRITE.

    `events` names what may happen besides: interrupts, transactions, overflows, power, modes.
    """

    def __init__(self, seed, habits, events=(), areas=AREAS):
        self.random = random.Random(seed)
        self.tracer = Tracer(habits, seed)
        self.events = events
        self.code, self.instructions, self.functions = {}, {}, {}
        for base, word_bits in (areas | {AREA_32: 32} if "modes" in events else areas).items():
            self._generate(base, word_bits)
        self.ran, self.written, self.overflows = array("Q"), [], 0
        self._stack = []
        self._addresses = list(self.instructions)
        self.ip = self._entry(None)

    def _generate(self, base, word_bits):
        """Direct jumps and calls go forwards only, so that every loop needs the trace."""
        choose, at, listing, starts = self.random.choice, base, [], []
        for _ in range(FUNCTIONS_PER_AREA):
            kinds = self.random.choices(list(ENCODINGS), WEIGHTS, k=self.random.randint(2, 40))
            starts.append(at)
            # libipt would take a system call's TIP.PGD for that of a move to CR3 just before it.
            kinds = [k for kind in kinds for k in [kind] + ["conditional"] * ("cr3" in kind)]
            for kind in [*kinds, "return"]:
                # 0x40 is a prefix in 64-bit code, and an instruction in 32-bit code.
                extra = ["40"] * (kind == "plain" and word_bits == 32)
                opcode = bytes.fromhex(choose(ENCODINGS[kind] + extra))
                listing.append((at, kind, opcode, starts[-1]))
                at += len(opcode) + 4 * (kind in DIRECT)
            self.functions[f"f{len(self.functions)}"] = starts[-1], at - starts[-1]
        code = b""
        for address, kind, opcode, function in listing:
            end = target = address + len(opcode) + 4 * (kind in DIRECT)
            own = [other for other, _, _, home in listing if home == function]
            if kind == "conditional":
                target = choose(own)
            elif kind == "jump":
                target = choose([other for other in own if other > address])
            elif kind == "call":
                target = choose([start for start in starts if start > end] or [end])
            code += opcode + struct.pack("<i", target - end) * (kind in DIRECT)
            self.instructions[address] = Instruction(kind, end, target, word_bits)
        self.code[base] = code

    def _entry(self, word_bits):
        starts = [start for start, _ in self.functions.values()]
        fitting = [a for a in starts if word_bits in (None, self.instructions[a].word_bits)]
        return self.random.choice(fitting)

    def run(self, steps):
        self._enable()
        for _ in range(steps):
            self.tracer.wait(self.random.randint(0, 40))
            self.tracer.psb_if_due(self.ip)
            if self.events and self.random.random() < 0.02:
                getattr(self, f"_{self.random.choice(self.events)}")()
            self._step()
        self.tracer.disable(before=self.ip)
        return self

    def recording(self, directory, **options):
        recording = Recording(directory, **options).names(self.functions)
        for base, code in self.code.items():
            recording.code(base, code)
        return recording

    def session(self, directory):
        return self.recording(directory).trace(self.tracer.data).session()

    def _step(self):
        tracer, address = self.tracer, self.ip
        kind, self.ip, target, word_bits = self.instructions[address]
        self.ran.append(address)
        if kind == "indirect call" or (kind == "call" and target != self.ip):
            tracer.call(self.ip)
            self._stack.append(self.ip)
        if kind == "conditional":
            tracer.branch(taken := self.random.random() < 0.5)
            self.ip = target if taken else self.ip
        elif kind in DIRECT:
            self.ip = target
        elif kind.startswith("indirect"):
            self.ip = self._entry(word_bits)
            tracer.jump(self.ip)
        elif kind == "return":
            self.ip = self._stack.pop() if self._stack and self.random.random() < 0.97 else 0
            if not self.ip or self.instructions[self.ip].word_bits != word_bits:
                self.ip = self._entry(word_bits)
            tracer.ret(self.ip)
        elif kind == "system call":
            tracer.disable()
            self._enable()
        elif kind == "far jump":
            self._go_far()
        elif kind == "move to cr3":
            tracer.put("pip", self.random.getrandbits(20) << 12, 0)
        elif kind == "ptwrite":
            is_wide, has_address = self.random.getrandbits(1), self.random.getrandbits(1)
            self.written.append((self.random.getrandbits(32 << is_wide), address, tracer.now))
            tracer.put_timed("ptw", self.written[-1][0], is_wide, has_address)
            if has_address:
                tracer.put_address("fup", address)

    def _enable(self):
        self.tracer.wait(self.random.randint(0, 5000))
        self.tracer.enable(self.ip, self.instructions[self.ip].word_bits)

    def _go_far(self):
        self.ip = self._entry(None)
        self.tracer.far_jump(self.ip, self.instructions[self.ip].word_bits)

    _modes = lambda self: None  # noqa: E731 (far jumps change the mode)

    def _interrupts(self):
        if self.random.random() < 0.5:
            self.tracer.put_address("fup", self.ip)
            self._go_far()
            return
        self.tracer.disable(before=self.ip)
        if self.random.random() < 0.3:
            self.ip = self._entry(None)
        self._enable()

    def _transactions(self):
        tracer = self.tracer
        aborts = tracer.in_transaction and self.random.random() < 0.5
        tracer.in_transaction = not tracer.in_transaction
        tracer.put("mode", TSX, 2 if aborts else tracer.in_transaction)
        tracer.put_address("fup", self.ip)
        if aborts:
            self.ip = self._entry(tracer.word_bits)
            tracer.put_address("tip", self.ip)

    def _overflows(self):
        self.overflows += 1
        self.tracer.overflow()
        self.ip = self._entry(self.tracer.word_bits)
        if self.random.random() < 0.7:
            self.tracer.stamp()
            self.tracer.put_address("fup", self.ip)
        else:
            self.tracer.is_on = False
            self._enable()

    def _power(self):
        tracer = self.tracer
        tracer.change_speed()
        tracer.put("mwait", 0x20, 1)
        tracer.put("pwre", 2, 1, 0)
        tracer.put_timed("exstop", 1)
        tracer.put_address("fup", self.ip)
        tracer.put("pwrx", 1, 2, 1)
        tracer.put("pad")
        tracer.put("mnt", self.random.getrandbits(64))
