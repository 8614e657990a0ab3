"""What each function costs in two sessions, which may be of different builds."""

from __future__ import annotations

import math
import struct
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from ptcap.answers.calls.naming import UnknownFunctionError
from ptcap.answers.lasting_names import is_part, lasting_name
from ptcap.answers.profile import FunctionProfile, Profile, profile
from ptcap.decode.model import Function, Gaps, Image, has_waits

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from ptcap.answers.calls.census import Counted
    from ptcap.decode.schedule import Progress
    from ptcap.reader import Session

_NODE = struct.Struct("<4Q8x")  # as a Profile takes it
_START_UP = {"_init", "_fini", "frame_dummy", "__do_global_dtors_aux", "__cxa_finalize@plt"}
_START_UP |= {"register_tm_clones", "deregister_tm_clones"}


class Change(NamedTuple):
    old: int
    new: int

    @property
    def difference(self) -> int:
        return self.new - self.old

    @property
    def percent(self) -> float:
        """The growth, which from nothing is infinite."""
        return 100 * self.difference / self.old if self.old else math.inf if self.new else 0.0


@dataclass(frozen=True, slots=True)
class FunctionChange:
    """A function with all its clones and parts. `status` is `new`, `vanished` or `kept`."""

    name: str
    image: Image
    kind: str
    status: str
    calls: Change
    instructions: Change
    inclusive_instructions: Change


@dataclass(frozen=True)
class CostDiff:
    """`functions` start with the largest change in their own instructions."""

    instructions: Change
    system_calls: Change | None
    functions: list[FunctionChange] = field(repr=False)
    gaps: tuple[Gaps, Gaps]
    is_complete: bool
    """Whether both sessions hold all that ran, unaltered."""

    def is_within(self, percent: float) -> bool:
        """The gate: the instructions grew by no more than this, and nothing is missing."""
        return self.is_complete and self.instructions.percent <= percent


class _Costs(NamedTuple):
    profile: Profile
    instructions: int
    system_calls: int | None
    gaps: Gaps


def diff_costs(
    old: Session,
    new: Session,
    *,
    under: str | None = None,
    inline: bool = False,
    python: bool = False,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> CostDiff:
    """Compare all that ran, or only what ran `under` a function, named as for `function_calls`.

    The other options are `profile`'s.
    """
    return compare(old, new, under, inline, python, executor, progress, tree=False)[0]


def compare(
    old: Session,
    new: Session,
    under: str | None,
    inline: bool,
    python: bool,
    executor: Executor | None,
    progress: Progress | None,
    tree: bool,
) -> tuple[CostDiff, Profile, Profile]:
    """`diff_costs`, with the profiles that it compared."""
    if under is None:
        profiles = (
            profile(
                s, executor=executor, progress=progress, inline=inline, python=python, tree=tree
            )
            for s in (old, new)
        )
        before, after = (_Costs(p, p.instructions, p.system_calls, p.gaps) for p in profiles)
    else:
        counted = [_count(session, under, inline, progress) for session in (old, new)]
        if counted[0].inline != counted[1].inline:  # one build has only inlined calls of it
            counted = [_count(session, under, True, progress) for session in (old, new)]
        before, after = map(_costs_under, (old, new), counted, (python, python))
    is_complete = all(
        session.complete
        and costs.instructions
        and not costs.gaps
        and not session.checksums.damage()
        for session, costs in ((old, before), (new, after))
    )
    system_calls = None
    if before.system_calls is not None and after.system_calls is not None:
        system_calls = Change(before.system_calls, after.system_calls)
    found = CostDiff(
        Change(before.instructions, after.instructions),
        system_calls,
        _changes(before.profile.functions, after.profile.functions),
        (before.gaps, after.gaps),
        is_complete,
    )
    return found, before.profile, after.profile


def _count(session: Session, name: str, inline: bool, progress: Progress | None) -> Counted:
    from ptcap.answers.calls.census import count_named

    try:
        return count_named(session, name, inline=inline, keep=0, is_flat=True, progress=progress)
    except UnknownFunctionError as error:
        raise UnknownFunctionError(
            f"{error.problem} in {session.path}", remedy=error.remedy
        ) from None


def _costs_under(session: Session, counted: Counted, python: bool) -> _Costs:
    from ptcap.answers.calls.trees import SYSTEM_CALL, Paths

    paths = Paths(counted, hides_interpreter=python)
    tree = paths.tree_of_all(counted.threads)
    numbers: dict[Function, int] = {}
    rows, system_calls, homes = [_NODE.pack(0, 0, 0, 0)], 0, {}
    for path, (calls, own, _, _) in sorted(tree.items()):
        subject = paths.subjects[path]
        if isinstance(subject, str):
            system_calls += calls * (subject == SYSTEM_CALL)
            continue
        homes[path] = len(rows)
        parent = homes[paths.parents[path]] if path else 0
        rows.append(_NODE.pack(parent, numbers.setdefault(subject, len(numbers) + 1), calls, own))
    names = {number: function for function, number in numbers.items()}
    under = Profile(b"".join(rows), names, [], counted.gaps, None)
    # A stay in the kernel shows in a tree if time passed, which hardware's clock may not tell.
    is_counted = has_waits(session) and not session.is_hardware
    instructions = sum(entry.instructions for entry in under.functions)
    return _Costs(under, instructions, system_calls if is_counted else None, counted.gaps)


def matched(
    old: list[FunctionProfile], new: list[FunctionProfile]
) -> dict[tuple[str, Image], tuple[list[FunctionProfile], list[FunctionProfile]]]:
    """By lasting name and new image, what each side has of a function."""
    successors = _successors(old, new)
    same = {entry.function.image for entry in old} & {entry.function.image for entry in new}
    groups: dict[tuple[str, Image], tuple[list[FunctionProfile], list[FunctionProfile]]] = {}
    for side, entries in enumerate((old, new)):
        for entry in entries:
            own = entry.function.image
            image = own if side else successors.get(own, own)
            name = lasting_name(entry.function.name)
            if name == f"[{own.name}]" or (own not in same and name.startswith(f"{own.name}+0x")):
                name = f"[{image.name}]"  # an address means nothing in another build
            groups.setdefault((name, image), ([], []))[side].append(entry)
    return groups


def _changes(old: list[FunctionProfile], new: list[FunctionProfile]) -> list[FunctionChange]:
    changes = [
        FunctionChange(
            name,
            image,
            (after or before)[0].function.kind,
            "kept" if before and after else "new" if after else "vanished",
            *map(Change, _merged(before), _merged(after)),
        )
        for (name, image), (before, after) in matched(old, new).items()
    ]
    return sorted(changes, key=_order)


def _order(change: FunctionChange) -> tuple[int, int, str]:
    own, inclusive = change.instructions.difference, change.inclusive_instructions.difference
    return -abs(own), -abs(inclusive), change.name


def _merged(entries: list[FunctionProfile]) -> tuple[int, int, int]:
    """Calls, own and inclusive instructions. A part that was split off runs within its function."""
    own = sum(entry.instructions for entry in entries)
    wholes = [e for e in entries if not is_part(e.function.name)] if len(entries) > 1 else entries
    if wholes and wholes[0].function.name.startswith(f"{wholes[0].function.image.name}+0x"):
        wholes = [max(wholes, key=lambda entry: entry.inclusive_instructions)]
    calls = sum(entry.calls for entry in wholes or entries)
    inclusive = sum(entry.inclusive_instructions for entry in wholes)
    return calls, own, max(inclusive, own, 0, *(e.inclusive_instructions for e in entries))


def _successors(old: list[FunctionProfile], new: list[FunctionProfile]) -> dict[Image, Image]:
    """For each old image, the new one: the same, or of its name, or with most names in common."""
    before, after = _names_by_image(old), _names_by_image(new)
    found = {image: image for image in after if image in before}
    likeness = Counter(
        {
            (one, other): (
                (one.filename == other.filename) * 4
                + (one.name == other.name) * 2
                + (_stem(one) == _stem(other))
            )
            << 32
            | len(before[one] & after[other])
            for one in before
            for other in after
            if one not in found and other not in found
        }
    )
    for (one, other), score in likeness.most_common():
        if score and one not in found and other not in found.values():
            found[one] = other
    return found


def _stem(image: Image) -> str:
    return image.name.partition(".so")[0]


def _names_by_image(entries: Iterable[FunctionProfile]) -> dict[Image, set[str]]:
    """Those that a programmer chose, unlike `_init` and its kind, which every image has."""
    names: dict[Image, set[str]] = {}
    for function, *_ in entries:
        own = names.setdefault(function.image, set())
        own |= {function.name} - _START_UP
    return names
