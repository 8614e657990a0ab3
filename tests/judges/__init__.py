"""The reference decoders, libipt and perf, behind small functions that tests can compare with."""

from itertools import zip_longest


def assert_same_flow(ours, theirs):
    """Compare two {tid: addresses}, and show only the neighbourhood of the first difference."""
    assert sorted(ours) == sorted(theirs), f"threads {sorted(ours)} against {sorted(theirs)}"
    for tid in ours:
        if ours[tid] == theirs[tid]:
            continue
        for index, (one, other) in enumerate(zip_longest(ours[tid], theirs[tid])):
            if one != other:
                near = [
                    f"{len(flow):,}: " + " ".join(map(hex, flow[max(index - 4, 0) : index + 3]))
                    for flow in (ours[tid], theirs[tid])
                ]
                raise AssertionError(f"thread {tid} differs at {index:,}\n" + "\n".join(near))
