"""Comparing the values of a session with what tests/programs/behaviour/values.c prints."""

import json
from collections import Counter

from ptcap.decode import Gap, instructions
from ptcap.decode.call_values import CallValues
from tests.capture.software.helpers import address_of, behaviour

FUNCTIONS = {
    "types": ["mixed", "halve", "skip", "square", "after_structures"],
    "recursion": ["fibonacci"],
    "threads": ["fibonacci"],
    "tail_calls": ["by_jump", "square", "by_library", "count_down(long) -> long"],
    "long_jumps": ["leaves_if_odd", "square"],
    "bad_pointers": ["skip"],
    "contexts": ["yields"],
}


def program(*flags):
    return behaviour("values.c", "-O2", "-g", "-no-pie", *flags)


def recorded(session, binary, specs):
    """A row for each call, as the program prints them. Values that are not known are left out."""
    names = {address_of(binary, name): name for name in (s.partition("(")[0] for s in specs)}
    values, rows, ran, last = CallValues(session), [], Counter(), {}
    for instruction in instructions(session):
        if isinstance(instruction, Gap):
            continue
        tid, name = instruction.tid, names.get(instruction.address)
        is_loop = name == "count_down" and 0 < last[tid] - instruction.address < 8
        if name and not is_loop:
            rows.append([tid, name, *(values.at(tid, ran[tid]) or ())])
        ran[tid], last[tid] = ran[tid] + 1, instruction.address
    return rows


def in_any_order(rows):
    return sorted(map(json.dumps, rows))


def printed(session):
    return list(map(json.loads, session.stdout.splitlines()))
