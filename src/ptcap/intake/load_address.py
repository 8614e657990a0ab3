"""Finds where an ELF file was loaded, from the addresses that a trace's branches led to.

Loading keeps the low 12 bits of each address, so each target that shares them with the start of a
function votes for one place. The likeliest places are then weighed against chance: at the right
one, most targets begin a function, or follow a call or a system call.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter, defaultdict

from ptcap.elf.unnamed_functions import unwound_ranges
from ptcap.intake.given_code import PAGE, Code

MOST_VOTES = 1_000_000
CANDIDATES = 100
ALIGNMENT = 16  # of most functions, and so of many targets in any image
EXPLAINED = 0.6  # the share of targets that is, at the right place
BY_CHANCE = 0.03  # and that of any bytes
CERTAIN = 4  # the logarithm of the odds


def load_address(code: Code, targets: set[int]) -> int | None:
    """That of the lowest segment, or None if the trace leaves doubt."""
    elf, ordered = code.elf(), sorted(targets)
    starts = {elf.entry, *(symbol.address for symbol in elf.functions())}
    starts |= {start for start, _ in unwound_ranges(elf)}
    sharing = defaultdict(list)
    for start in starts:
        sharing[start % PAGE].append(start)
    step = 1 + sum(len(sharing[target % PAGE]) for target in ordered) // MOST_VOTES
    votes = Counter(t - start for t in ordered[::step] for start in sharing[t % PAGE])

    segments = [segment for segment in code.segments if segment.executable]
    pages = [range(s.vaddr & -PAGE, s.vaddr + s.filesz + PAGE - 1 & -PAGE) for s in segments]
    aligned = sum(not start % ALIGNMENT for start in starts)
    room = sum(page.stop - page.start for page in pages) or PAGE
    density = min(BY_CHANCE + aligned * ALIGNMENT / room, EXPLAINED)

    def weight(address: int) -> float:
        if (offset := elf.offset_of(address)) is None:
            return math.log(BY_CHANCE)
        before = elf.data[max(offset - 5, 0) : offset]
        chance = BY_CHANCE if address % ALIGNMENT else density
        if address in starts or before.startswith(b"\xe8") or before.endswith(b"\x0f\x05"):
            return math.log(EXPLAINED / chance)
        return math.log((1 - EXPLAINED) / (1 - chance))

    def odds(bias: int) -> float:
        ends = ([bisect_left(ordered, at + bias) for at in (p.start, p.stop)] for p in pages)
        return sum(weight(target - bias) for low, high in ends for target in ordered[low:high])

    likely = (bias for bias, _ in votes.most_common(CANDIDATES) if bias + code.lowest >= 0)
    ranked = sorted(((odds(bias), bias) for bias in likely), reverse=True)
    rival = max([math.log(len(votes) or 1), *(weighed for weighed, _ in ranked[1:2])])
    return ranked[0][1] + code.lowest if ranked and ranked[0][0] >= rival + CERTAIN else None
