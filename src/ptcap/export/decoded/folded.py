"""Each call path with the instructions that its last function ran, for flame graphs."""

from __future__ import annotations

import re
from collections import Counter
from functools import cache

from ptcap.decode import Function
from ptcap.export._exporter import Request
from ptcap.export.decoded import decoding
from ptcap.text import printable

# A line repeats all of its stack, so without a limit deep recursion takes quadratic space.
MAX_DEPTH = 500
CUT = "[deeper]"
INLINED = "_[i]"  # as flamegraph.pl marks such frames

_FINAL_NUMBER = re.compile(r" (?=[\d.]*$)")  # which readers would take for a second count


def write(request: Request) -> str:
    profile = decoding.profile_of(request, request.session)
    frame_of = cache(_frame)
    stack: list[str] = []
    deeper: Counter[str] = Counter()  # by function, of everything above `stack`
    is_cut = False
    with request.path.open("w", encoding="utf-8") as file:

        def write_deeper() -> None:
            for frame, count in deeper.items():
                file.write(f"{';'.join(stack)};{CUT};{frame} {count}\n")
            deeper.clear()

        for depth, node in profile.walk():
            frame = frame_of(node.function)
            if depth < MAX_DEPTH:
                write_deeper()
                stack[depth:] = [frame]
                if node.instructions:
                    file.write(f"{';'.join(stack)} {node.instructions}\n")
            elif node.instructions:
                deeper[frame] += node.instructions
                is_cut = True
        write_deeper()

    if is_cut:
        request.notes.append(f"functions more than {MAX_DEPTH} calls deep are summed under {CUT}")
    decoding.note_unseen(request, profile.gaps)
    return f"flamegraph.pl --countname instructions {request.quoted()} > {request.quoted()}.svg"


def _frame(function: Function) -> str:
    name = function.name + INLINED * (function.kind == "inline")
    return _FINAL_NUMBER.sub("_", printable(name).replace(";", ":"))
