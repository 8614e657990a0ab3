"""The page of a diff: both call trees as one, with the functions that the diff matched."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ptcap.answers.diff.by_cost import matched
from ptcap.answers.lasting_names import is_part
from ptcap.answers.page.catalogue import Catalogue
from ptcap.answers.page.forest import Forest
from ptcap.answers.profile import tree_of

if TYPE_CHECKING:
    from ptcap.answers.diff.by_cost import CostDiff
    from ptcap.answers.profile import Profile
    from ptcap.decode.model import Function

_COLUMNS = ("oldCalls", "old"), ("calls", "instructions")


def diff_data(costs: CostDiff, old: Profile, new: Profile) -> dict[str, object]:
    catalogue = Catalogue()
    numbers = {
        (change.name, change.image): catalogue.add(change.name, change.image, change.kind)
        for change in costs.functions
    }
    forest = Forest(catalogue, ["oldCalls", "calls"], ["old", "instructions"])
    groups = matched(old.functions, new.functions)
    for side, profile in enumerate((old, new)):
        own = {e.function: numbers[key] for key, pair in groups.items() for e in pair[side]}
        parts = _parts([[entry.function for entry in pair[side]] for pair in groups.values()])
        forest.add_tally(tree_of(profile), _COLUMNS[side], own.__getitem__, uncalled=parts)
    totals = [
        {
            "function": numbers[change.name, change.image],
            "own": {"oldCalls": change.calls.old, "calls": change.calls.new}
            | dict(zip(("old", "instructions"), change.instructions, strict=True)),
            "total": dict(zip(("old", "instructions"), change.inclusive_instructions, strict=True)),
        }
        for change in costs.functions
    ]
    return {
        "kind": "diff",
        "measures": ["both", "instructions", "old"],
        "forests": {"native": forest.to_json() | {"totals": [totals]}},
        "start": {"sort": "change"},
        "systemCalls": costs.system_calls,
    } | catalogue.to_json()


def _parts(groups: list[list[Function]]) -> set[Function]:
    """Those that were split off a function that ran too, so that to enter one is no new call."""
    return {f for group in groups if len(group) > 1 for f in group if is_part(f.name)}
