"""What the decoder's target asks of the C behind `calls` and `diff --path`."""

import random
import struct

from ptcap.answers._native import Census, compare_paths
from ptcap.answers.calls.census import ALL, FACTS, SHARE, ThreadCensus
from ptcap.decode import _native as native

WANTED, INLINED = 1, 2


def check_census(slices, host, seed):
    """Each call is counted once, and its paths add up to it."""
    chance, numbers = random.Random(seed), {}
    kinds = bytes(chance.choices([0, WANTED, INLINED, WANTED | INLINED], [4, 4, 1, 1], k=64))
    only = chance.choice([-1, -1, 0, 2])
    census = Census(chance.choice([0, 2, ALL]), chance.random() < 0.3, only, 5)
    spans = native.Spans(
        lambda function: numbers.setdefault(function, len(numbers)),
        (0, 1, 0, 0, 0),
        draws_waits=True,
        by_time=chance.random() < 0.5,
    )
    stack = native.Stack(host, 1 << 20, True, None, spans)
    for log, bulk, instructions in slices:
        stack.follow(log, bulk)
        stack.move_on(instructions, 0)
        census.follow(spans.take(), kinds)
    stack.clear()
    census.follow(spans.take(), kinds)
    counted = ThreadCensus(*census.finish(), 0, 0)
    assert counted.whole <= counted.entries
    assert 0 <= counted.total[0] + counted.cut_total[0] <= stack.instructions
    for call in {call for ranking in counted.rankings for call in ranking}:
        shares = SHARE.iter_unpack(call[FACTS.size :])
        assert sum(share[2] for share in shares) == FACTS.unpack_from(call)[-3]


def check_paths(slices, other_slices, seed):
    """A run does not part from itself, however it is cut, and two part alike from either side."""
    one, other = ([bulk for _, bulk, _ in run] for run in (slices, other_slices))
    whole = b"".join(one)
    assert not _compare(one, [whole[at : at + 24] for at in range(0, len(whole), 24)], seed)[0]
    partings, counts, has_gap = _compare(one, other, seed)
    mirrored = [(branch, rejoins, new, old) for branch, rejoins, old, new in partings]
    assert _compare(other, one, seed) == (mirrored, counts, has_gap)
    words = [word for (word,) in struct.iter_unpack("8s", b"".join(other))]
    assert _compare(one, words, seed) == (partings, counts, has_gap)


def _compare(old, new, seed):
    """Branches count by the function, as they do in a real comparison."""

    def number_of(graph, offset):
        return 0 if offset % 64 >= 60 or (offset // 64 + seed) % 5 == 0 else offset + 1

    def meeting_of(branch):
        return (branch + seed) % 1024 * (seed & 1)

    return compare_paths((part for part in old), (part for part in new), number_of, meeting_of)
