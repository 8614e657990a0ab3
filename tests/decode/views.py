"""The library's results, in forms that are easy to compare."""

from collections import Counter

from ptcap import decode


def tree_of(profile):
    """{path of names: (calls, own instructions)}."""
    found, path = {}, []
    for depth, node in profile.walk():
        path[depth:] = [node.function.name]
        calls, instructions = found.get(tuple(path), (0, 0))  # names can repeat
        found[tuple(path)] = calls + node.calls, instructions + node.instructions
    return found


def everything_in(profile):
    nodes = [(depth, n.function, n.calls, n.instructions, n.time) for depth, n in profile.walk()]
    return nodes, profile.functions, profile.threads, profile.gaps


def calls_by_name(profile):
    calls = Counter()
    for entry in profile.functions:
        calls[entry.function.name] += entry.calls
    return calls


def stacks_at(session, name):
    """The names on the stack each time that the function is entered, itself left out."""
    stacks, found = {}, []
    for event in decode.calls(session):
        stack = stacks.setdefault(event.tid, [])
        if isinstance(event, decode.Enter):
            if event.function.name == name and event.called:
                found.append(list(stack))
            stack.append(event.function.name)
        elif isinstance(event, decode.Leave):
            assert stack.pop() == event.function.name
    assert not any(stacks.values())
    return found


def stacks_of(session, name, is_wanted, **options):
    """The same, as strings of the names that are wanted. It is much the quicker."""
    found = []
    only = lambda function: function.name == name or is_wanted(function.name)  # noqa: E731
    for table in decode.call_tables(session, only=only, **options):
        paths = []
        for function, parent, flags in zip(table.function, table.parent, table.flags, strict=True):
            below = paths[parent] if parent >= 0 else ()
            paths.append((*below, table.functions[function].name))
            if paths[-1][-1] == name and flags & table.CALLED:
                found.append(" ".join(below))
    return found


def assert_views_agree(session):
    """The profile, the calls, the blocks and the coverage each reach their totals another way."""
    profile, coverage = decode.profile(session), decode.coverage(session)
    warm = decode.coverage(session)  # its blocks are linked by now, so it takes the quick way
    assert warm.bitmap() == decode.Coverage(edges=coverage.edges).bitmap()
    assert warm == coverage
    own = {e.function: e.instructions for e in profile.functions if e.instructions}

    by_blocks, size = Counter(), 0
    for block in decode.blocks(session):
        if isinstance(block, decode.Block):
            by_blocks[block.function] += block.instructions
            size += block.size
    assert by_blocks == own
    assert sum(span.size * count for span, count in coverage.blocks.items()) == size
    assert coverage.gaps.counts == profile.gaps.counts

    by_calls, calls, stacks, seen = Counter(), Counter(), {}, Counter()
    for event in decode.calls(session):
        stack = stacks.setdefault(event.tid, [])
        if stack:
            by_calls[stack[-1]] += event.instructions - seen[event.tid]
        seen[event.tid] = event.instructions
        if isinstance(event, decode.Enter):
            stack.append(event.function)
            calls[event.function] += event.called
        elif isinstance(event, decode.Leave):
            assert (stack.pop(), len(stack)) == (event.function, event.depth)
    assert +by_calls == own
    assert +calls == {entry.function: entry.calls for entry in profile.functions if entry.calls}
    assert profile.instructions == sum(own.values())
    assert profile.instructions == sum(root.inclusive_instructions for root in profile.roots)
    return profile
