"""Line, function and branch coverage from DWARF's line tables, as an LCOV tracefile."""

from __future__ import annotations

import math
import os
import re
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterator

from ptcap import decode
from ptcap.answers.source_coverage import ImageCounter, Source
from ptcap.decode import Coverage, Image, SourceLine
from ptcap.elf import demangle
from ptcap.errors import SessionError
from ptcap.export._exporter import Request
from ptcap.export.decoded import decoding
from ptcap.reader.session.directory import Session
from ptcap.text import plural, printable

BYTES_FOR_A_LINE = 12
_SYSTEM_LIBRARY = re.compile(r"(/usr)?/lib(32|64)?/|\[")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def write(request: Request) -> str:
    coverage = Coverage()
    calls: dict[Image, Counter[int]] = defaultdict(Counter)
    homes: dict[Image, Session] = {}
    for session in request.sessions:
        own = decoding.coverage_of(request, session)
        coverage.update(own)
        homes |= {span.image: session for span in own.blocks}
        for entry in decoding.profile_of(request, session).functions:
            calls[entry.function.image][entry.function.offset] += entry.calls

    if request.options.binary:
        images = decoding.named(request.options.binary, homes)
    else:
        images = sorted(image for image in homes if not _SYSTEM_LIBRARY.match(image.filename))
    sources = defaultdict[str, Source](Source)
    covered, optimised = [], []
    for image in images:
        file = decode.open_image(homes[image], image)
        if file and (counter := ImageCounter(file, coverage, calls[image], sources)).count():
            covered.append(image)
            optimised += [image] * counter.is_optimised
    bare = decoding.listed(_with_build_id(image) for image in images if image not in covered)
    if not covered:
        raise SessionError(
            f"there is no line table in {bare}" if images else "only system libraries ran",
            remedy="build with -g and record again, name the folder of its debug file in "
            "PTCAP_DEBUG_PATH, or choose a library with --binary",
        )
    for source in sources.values():
        _settle(source)
    listed = {path: source for path, source in sources.items() if source.lines}
    size = sum(len(source.lines) + 2 * len(source.branches) for source in listed.values())
    size = size * BYTES_FOR_A_LINE + sum(2 * len(n) for s in listed.values() for n in s.starts)
    request.expect(size, "for less, choose one image with --binary")
    with request.path.open("w", encoding="utf-8", errors="surrogateescape") as output:
        for path, source in sorted(listed.items()):
            output.writelines(f"{line}\n" for line in _record(path, source))

    if bare:
        request.notes.append(f"left out, for want of a line table: {bare}")
    builds = Counter(image.filename for image in covered)
    if rebuilt := [filename for filename, count in builds.items() if count > 1]:
        request.notes.append(
            f"different builds of {decoding.listed(rebuilt)} are merged by line number, which is "
            "right only if the source did not change"
        )
    decoding.note_unseen(request, coverage.gaps)
    _note_doubts(request, sources, optimised)
    return _command(request, listed)


def _with_build_id(image: Image) -> str:
    return f"{image.name} (build-id {image.build_id})" if image.build_id else image.name


def _settle(source: Source) -> None:
    """Leave out what is in doubt, and then all that lcov 2 would take for a contradiction."""
    ran = {line for line, branches in source.branches.items() if any(map(any, branches))}
    source.bypassed |= ran
    source.bypassed &= {line for line, count in source.lines.items() if not count}
    for line in source.bypassed | source.folded:
        if not source.lines[line]:
            source.lines.pop(line, None)
    for line in list(source.branches):
        if line not in source.lines or (source.lines[line] and line not in ran):
            del source.branches[line]

    # lcov takes a function to reach from its line to the next function's that is no lambda.
    names: dict[int, list[str]] = defaultdict(list)
    for name, start in source.starts.items():
        names[start].append(name)
    hit, limit = sorted(+source.lines), math.inf
    for start in sorted(names, reverse=True):
        calls = sum(source.calls[name] for name in names[start])
        following = bisect_left(hit, start)
        has_hits = following < len(hit) and hit[following] < limit
        if calls:
            source.lines[start] = source.lines[start] or calls
            insort(hit, start)
        elif has_hits or start in source.bypassed or start in source.folded:
            for name in names[start]:
                del source.starts[name], source.calls[name]
            continue
        source.lines[start] += 0
        if source.lines[start] and start not in ran:
            source.branches.pop(start, None)
        if not any("lambda" in demangle(name) for name in names[start]):
            limit = start


def _record(path: str, source: Source) -> Iterator[str]:
    yield "TN:"
    yield f"SF:{_CONTROL.sub('?', path)}"
    names = sorted(source.starts, key=lambda name: (source.starts[name], name))
    yield from (f"FN:{source.starts[name]},{_spelled(name)}" for name in names)
    yield from (f"FNDA:{source.calls[name]},{_spelled(name)}" for name in names)
    yield f"FNF:{len(names)}"
    yield f"FNH:{len(+source.calls)}"
    for line, branches in sorted(source.branches.items()):
        for block, branch in enumerate(branches):
            for way, count in enumerate(branch):
                yield f"BRDA:{line},{block},{way},{count if any(branch) else '-'}"
    ways = [count for branches in source.branches.values() for both in branches for count in both]
    yield f"BRF:{len(ways)}"
    yield f"BRH:{sum(map(bool, ways))}"
    yield from (f"DA:{line},{count}" for line, count in sorted(source.lines.items()))
    yield f"LF:{len(source.lines)}"
    yield f"LH:{len(+source.lines)}"
    yield "end_of_record"


def _spelled(name: str) -> str:
    return printable(name).replace(",", ";")


def _note_doubts(request: Request, sources: dict[str, Source], optimised: list[Image]) -> None:
    if optimised:
        count = sum(len(source.bypassed - source.lines.keys()) for source in sources.values())
        left_out = f", and {plural(count, 'line')} that may have run some other way left out"
        request.notes.append(
            f"any optimised code in {decoding.listed(image.name for image in optimised)} is "
            f"counted as the compiler moved and merged it{left_out * bool(count)}; build with "
            "-O0 for the source's own counts"
        )
    folded = [(path, line) for path, source in sources.items() for line in source.folded]
    if folded:
        request.notes.append(
            f"identical functions were folded into one, so the counts of "
            f"{plural(len(folded), 'line')} are left out, from {SourceLine(*min(folded))}; "
            "compile with -fno-ipa-icf, and link without --icf"
        )


def _command(request: Request, sources: dict[str, Source]) -> str:
    options = " --branch-coverage" * any(source.branches for source in sources.values())
    if any(name.startswith("_Z") for source in sources.values() for name in source.starts):
        options += " --demangle-cpp"
    if absent := [path for path in sources if _CONTROL.search(path) or not os.path.isfile(path)]:
        request.notes.append(
            f"genhtml will not find {plural(len(absent), 'source file')} here, such as {absent[0]}"
        )
        options += " --ignore-errors source"
    return f"genhtml{options} {request.quoted()} -o {request.quoted()}.html"
