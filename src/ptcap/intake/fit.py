"""Whether the code that was given is the code that ran, and where the trace ran if it is not."""

from __future__ import annotations

import itertools
import shlex
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from ptcap.decode import _native as native
from ptcap.decode.following import Follower, SessionContext
from ptcap.decode.model import Gap
from ptcap.decode.schedule import all_pieces
from ptcap.errors import UsageError
from ptcap.intake.given_code import Code
from ptcap.intake.load_address import load_address
from ptcap.intake.survey import Survey
from ptcap.reader.build.from_parts import Parts
from ptcap.reader.model import Mapping
from ptcap.reader.problems import Problem
from ptcap.reader.session.directory import load
from ptcap.text import address_ranges, plural

TRIED_PIECES, TRIED_SIZE = 8, 32 << 10
_ADD = "add --image FILE:ADDRESS for each, with the address of the file's lowest segment"


def placed(code: Code, survey: Survey, notes: list[Problem]) -> Code:
    """An image that came without an address gets the one that the trace shows."""
    if code.address is not None:
        return code
    if (address := _found_address(code, survey)) is None:
        raise UsageError(
            f"{code.path.name} could have been loaded anywhere, and the trace does not show where; "
            f"it ran at {address_ranges(survey.everywhere)}",
            remedy="add the address of its lowest segment, as in FILE:0x400000",
        )
    message = f"{code.path.name} was placed at {address:#x}, where the trace's branches fit it"
    notes.append(Problem("guessed-address", message))
    return code._replace(address=address)


def check_given(images: list[Code], survey: Survey, *, is_all: bool) -> None:
    """Refuse images that overlap, and those that are all the code there is, and did not run."""
    mappings = sorted({m for code in images for m in code.mappings}, key=lambda m: m.addr)
    for first, second in itertools.pairwise(mappings):
        if second.addr < first.end and first.filename != second.filename:
            raise UsageError(
                f"{first.filename} and {second.filename} both have code at {second.addr:#x}; the "
                f"trace ran at {address_ranges(survey.everywhere)}",
                remedy=_better(images, survey) or "give each the address of its lowest segment",
            )
    ran = survey.everywhere
    if is_all and images and ran and len(_outside(ran, mappings)) == len(ran):
        where = ", ".join(f"{code.path.name} has its code at {_span(code)}" for code in images[:3])
        raise UsageError(
            f"the trace ran at {address_ranges(ran)}, but {where}",
            remedy=_better(images, survey)
            or "give the file that ran, with the address of its lowest segment",
        )


def problems(directory: Path, parts: Parts, survey: Survey, code: list[Code]) -> Iterator[Problem]:
    """Those of the session that has been built from `parts`."""
    mappings: dict[int | None, list[Mapping]] = defaultdict(list, {None: parts.mappings})
    for mapping in parts.mappings:
        mappings[mapping.pid].append(mapping)
    outside = {a for pid, ran in survey.addresses.items() for a in _outside(ran, mappings[pid])}
    misfits = _misfits(directory)
    for name, gaps in misfits.items():
        suspects = [each for each in code if each.name == name]
        where = f", at {_span(suspects[0])}," if suspects else ""
        message = (
            f"the trace does not fit the code of {name}{where} in {plural(len(gaps), 'place')} of "
            f"a sample; it ran at {address_ranges(survey.everywhere)}"
        )
        remedy = "check that this is the build that ran, and the address of its lowest segment"
        yield Problem("misplaced-image", message, remedy=_better(suspects, survey) or remedy)
    if outside and parts.config and parts.config.branch:
        others = {s.pid for on_cpu in parts.switches.values() for s in on_cpu} - {0, *parts.pids}
        message = f"the trace ran at {address_ranges(outside)}, where there is no image"
        message += f"; its CPUs also ran {plural(len(others), 'other process')}" * bool(others)
        idle = [c for c in code if _outside(survey.everywhere, c.mappings) == survey.everywhere]
        yield Problem("missing-image", message, remedy=_better(idle, survey, outside) or _ADD)


def _outside(addresses: set[int], mappings: Iterable[Mapping]) -> set[int]:
    ordered, left = sorted(addresses), set(addresses)
    for mapping in mappings:
        if mapping.image and mapping.executable:
            inside = slice(bisect_left(ordered, mapping.addr), bisect_left(ordered, mapping.end))
            left.difference_update(ordered[inside])
    return left


def _misfits(directory: Path) -> dict[str, list[Gap]]:
    """Decode some pieces from all over the trace."""
    context, found = SessionContext(load(directory)), defaultdict(list)
    total = sum(stream.size for stream in context.session.streams)
    pieces = all_pieces(context.session, size=max(TRIED_SIZE, total // 4096))
    for piece in pieces[:: 1 + len(pieces) // TRIED_PIECES]:
        for part in Follower(context, piece, native.MODE_TOTALS, ()):
            for gap in context.gaps(part, 0):
                if gap.kind in ("mismatch", "bad-instruction") and gap.filename:
                    found[gap.filename].append(gap)
    return found


def _found_address(code: Code, survey: Survey, among: set[int] | None = None) -> int | None:
    targets = survey.targets if among is None else survey.targets & among
    return load_address(code, targets) if code.is_elf else None


def _better(images: list[Code], survey: Survey, among: set[int] | None = None) -> str | None:
    """The fix, if the trace shows other addresses for these."""
    found = ((code, _found_address(code, survey, among)) for code in images[:8])
    specs = [f"{code.path}:{at:#x}" for code, at in found if at not in (None, code.address)]
    options = " ".join(f"--image {shlex.quote(spec)}" for spec in dict.fromkeys(specs))
    return f"the trace's branches fit {options}" if options else None


def _span(code: Code) -> str:
    mappings = code.mappings
    if not mappings:
        return "no address below 2**64"
    return f"{min(m.addr for m in mappings):#x}-{max(m.end for m in mappings):#x}"
