"""A profile as one HTML page, which loads nothing and works offline."""

from __future__ import annotations

import heapq
import json
import re
from importlib import resources
from typing import TYPE_CHECKING

from ptcap.elf.short_names import shorten
from ptcap.text import printable

if TYPE_CHECKING:
    from ptcap.answers.profile import CallNode, Profile
    from ptcap.decode.model import Function

MOST_NODES = 100_000
DEEPEST = 2_000
NAME_WIDTH = 300


def render(profile: Profile, title: str, source: str, missing: list[str]) -> str:
    """The page, in ASCII. `source` says how it was traced, and `missing` what it lacks."""
    indexes = {entry.function: index for index, entry in enumerate(profile.functions)}
    nodes, left_out = _largest(profile)
    notes = [f"the flame graph leaves out calls below its {len(nodes):,} largest"] * left_out
    data = {
        "title": printable(title),
        "source": source,
        "missing": [printable(line) for line in missing + notes],
        "instructions": profile.instructions,
        "threads": len(profile.threads),
        "timed": profile.has_time,
        "functions": [
            (_label(function), printable(function.image.name), *figures)
            for function, *figures in profile.functions
        ],
        "nodes": [
            (
                parent,
                indexes[node.function],
                node.calls,
                node.inclusive_instructions,
                node.inclusive_time,
            )
            for parent, node in nodes
        ],
    }
    parts = {name: _asset(name) for name in ("page.css", "page.js")}
    parts["data"] = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return re.sub(r"\{\{(.+?)\}\}", lambda slot: parts[slot[1]], _asset("page.html"))


def _label(function: Function) -> str:
    name = printable(shorten(function.name, NAME_WIDTH))
    return name + " (inlined)" * (function.kind == "inline")


def _largest(profile: Profile) -> tuple[list[tuple[int, CallNode]], bool]:
    """The nodes that matter most, each with its parent's index, and whether there are more."""
    chosen: list[tuple[int, CallNode]] = []
    waiting: list[tuple[float, int, int, int, CallNode]] = []
    instructions = profile.instructions or 1
    time = sum(root.inclusive_time or 0 for root in profile.roots) or 1

    def offer(parent: int, depth: int, nodes: list[CallNode]) -> None:
        for index, node in enumerate(nodes):
            share = max(
                node.inclusive_instructions / instructions, (node.inclusive_time or 0) / time
            )
            heapq.heappush(waiting, (-share, parent, index, depth, node))

    offer(-1, 1, profile.roots)
    too_deep = False
    while waiting and len(chosen) < MOST_NODES:
        _, parent, _, depth, node = heapq.heappop(waiting)
        chosen.append((parent, node))
        if depth < DEEPEST:
            offer(len(chosen) - 1, depth + 1, node.children)
        else:
            too_deep |= bool(node.children)
    return chosen, too_deep or bool(waiting)


def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="ascii")
