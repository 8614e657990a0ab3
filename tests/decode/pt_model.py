"""A model of one CPU's PT unit. libipt's encoder writes its packets."""

import random
from dataclasses import dataclass

from tests.decode.sessions import MTC_PERIOD, NOMINAL_RATIO, TSC_PER_CRYSTAL_TICK
from tests.judges.libipt_packets import encode

EXEC, TSX = 0x00, 0x20
MODES = {16: 0, 64: 1, 32: 2}
UPDATE_16, UPDATE_32, SEXT_48, UPDATE_48, FULL = 1, 2, 3, 4, 6
RETURN_DEPTH = 64


@dataclass
class Habits:
    """What this processor does, of the things that processors may do."""

    long_tnt: bool = False
    deferred_tips: bool = False
    compressed_returns: bool = True
    returns_across_psb: bool = False
    any_compression: bool = False
    mtc: bool = False
    cyc: bool = False
    psb_period: int = 512


class Tracer:
    def __init__(self, habits=None, seed=0, now=1_000_000):
        self.habits = habits or Habits()
        self.random = random.Random(seed)
        self.data = bytearray()
        self.now = now
        self.word_bits = 64
        self.in_transaction = False
        self.is_on = False
        self._bits, self._deferred, self._returns = [], [], []
        self._last_ip = self._next_psb = 0
        self._core_ratio = 2 * NOMINAL_RATIO
        self._cycles_from = now

    def put(self, name, *fields):
        """Any packet, after what is waiting."""
        self.flush()
        self.data += encode(name, *fields)

    def put_timed(self, name, *fields):
        self.flush()
        self._put_cycles()
        self.data += encode(name, *fields)

    def put_address(self, name, ip):
        self.flush()
        self._put_address(name, ip)

    def _put_address(self, name, ip):
        changed = ip ^ self._last_ip
        forms = [form for form, bits in ((UPDATE_16, 16), (UPDATE_32, 32)) if not changed >> bits]
        forms += [SEXT_48] * (ip >> 47 in (0, 0x1FFFF)) + [UPDATE_48] * (not changed >> 48) + [FULL]
        if not (self._last_ip or self.habits.any_compression):
            forms = forms[-1:]  # perf needs a whole address after a PSB
        self._put_cycles()
        self.data += encode(
            name, self.random.choice(forms) if self.habits.any_compression else forms[0], ip
        )
        self._last_ip = ip

    def flush(self):
        if self._bits:
            self._put_cycles()
            is_long = len(self._bits) > 6 or (self.habits.long_tnt and self.random.random() < 0.3)
            bits = int("".join(map(str, self._bits)), 2)
            self.data += encode("tnt_64" if is_long else "tnt_8", len(self._bits), bits)
        for ip in self._deferred:
            self._put_address("tip", ip)
        self._bits, self._deferred = [], []

    def _put_cycles(self):
        if self.habits.cyc and self.now > self._cycles_from:
            cycles = (self.now - self._cycles_from) * self._core_ratio // NOMINAL_RATIO
            self.data += encode("cyc", cycles)
            self._cycles_from = self.now

    def wait(self, ticks):
        """Let time pass. MTC packets overtake the branches that are waiting."""
        end, period = self.now + ticks, TSC_PER_CRYSTAL_TICK << MTC_PERIOD
        while self.habits.mtc and self.data and (due := (self.now // period + 1) * period) <= end:
            self.now = due
            self._put_cycles()
            self.data += encode("mtc", due // period & 0xFF)
        self.now = end

    def stamp(self):
        self.put_timed("tsc", self.now % (1 << 56))
        if self.habits.mtc:
            crystal, fast_counter = divmod(self.now, TSC_PER_CRYSTAL_TICK)
            self.put("tma", crystal & 0xFFFF, fast_counter)

    def change_speed(self):
        self.flush()
        self._put_cycles()
        self._core_ratio = NOMINAL_RATIO * self.random.randint(1, 3)
        self.put("cbr", self._core_ratio)

    def psb_if_due(self, ip):
        if len(self.data) < self._next_psb:
            return
        self.put("psb")
        self._next_psb, self._last_ip = len(self.data) + self.habits.psb_period, 0
        if not self.habits.returns_across_psb:
            self._returns.clear()
        self.stamp()
        self.put("cbr", self._core_ratio)
        self.put("mode", EXEC, MODES[self.word_bits])
        if self.is_on:
            self.put("mode", TSX, self.in_transaction)
            self.put_address("fup", ip)
        self.put("psbend")

    def branch(self, taken):
        self._bits.append(int(taken))
        if len(self._bits) == (47 if self.habits.long_tnt else 6):
            self.flush()

    def jump(self, target):
        if self.habits.deferred_tips and self._bits:
            self._deferred.append(target)
        else:
            self.put_address("tip", target)

    def far_jump(self, target, word_bits=64, name="tip"):
        if word_bits != self.word_bits:
            self.word_bits = word_bits
            self.put("mode", EXEC, MODES[word_bits])
        self.put_address(name, target)

    def call(self, return_address):
        self._returns = [*self._returns, return_address][-RETURN_DEPTH:]

    def ret(self, target):
        if self.habits.compressed_returns and self._returns[-1:] == [target]:
            self._returns.pop()
            self.branch(True)
        else:
            self._returns.clear()
            self.put_address("tip", target)

    def enable(self, ip, word_bits=64):
        self.psb_if_due(ip)
        if not self.habits.mtc:
            self.stamp()
        self.far_jump(ip, word_bits, "tip_pge")
        self.is_on = True

    def disable(self, *, before=None, target=None):
        """By an interrupt `before` an address, or else by the instruction that has just run."""
        if before is not None:
            self.put_address("fup", before)
        if target is None:
            self.put_timed("tip_pgd", 0, 0)
        else:
            self.put_address("tip_pgd", target)
        self._returns.clear()
        self.is_on = False

    def overflow(self):
        """What was waiting is lost."""
        self._bits, self._deferred, self._returns, self._last_ip = [], [], [], 0
        self.in_transaction = False
        self.put("ovf")
