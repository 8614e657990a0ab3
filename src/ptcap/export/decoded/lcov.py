"""Line and function coverage from DWARF's line tables, as an LCOV tracefile."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from ptcap import decode
from ptcap.decode import Coverage, Image, ImageFile, LineRange
from ptcap.errors import SessionError
from ptcap.export._exporter import Request
from ptcap.export.decoded import decoding
from ptcap.reader.session.directory import Session
from ptcap.text import plural, printable

_SYSTEM_LIBRARY = re.compile(r"(/usr)?/lib(32|64)?/|\[")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


@dataclass
class _Source:
    """The counts of one source file. Functions go by name, with their lines in `starts`."""

    lines: Counter[int] = field(default_factory=Counter)
    calls: Counter[str] = field(default_factory=Counter)
    starts: dict[str, int] = field(default_factory=dict)


def write(request: Request) -> str:
    coverage = Coverage()
    calls: Counter[tuple[Image, int]] = Counter()
    homes: dict[Image, Session] = {}
    for session in request.sessions:
        own = decoding.coverage_of(request, session)
        coverage.update(own)
        homes |= {span.image: session for span in own.blocks}
        for entry in decoding.profile_of(request, session).functions:
            calls[entry.function.image, entry.function.offset] += entry.calls

    if request.options.binary:
        images = decoding.named(request.options.binary, homes)
    else:
        images = sorted(image for image in homes if not _SYSTEM_LIBRARY.match(image.filename))
    sources: dict[str, _Source] = defaultdict(_Source)
    covered = []
    for image in images:
        file = decode.open_image(homes[image], image)
        if file and _add(file, coverage, calls, sources):
            covered.append(image)
    bare = decoding.listed(image.name for image in images if image not in covered)
    if not covered:
        raise SessionError(
            f"there is no line table in {bare}" if images else "only system libraries ran",
            remedy="build with -g and record again, name the folder of its debug file in "
            "PTCAP_DEBUG_PATH, or choose a library with --binary",
        )
    with request.path.open("w", encoding="utf-8", errors="surrogateescape") as output:
        for path, source in sorted(sources.items()):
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
    return _command(request, sources)


def _add(
    file: ImageFile,
    coverage: Coverage,
    calls: Counter[tuple[Image, int]],
    sources: dict[str, _Source],
) -> bool:
    """Count an image's lines and functions. False if it has no lines.

    Within a function, a line ran as often as the most frequent of its statements. Copies of it
    in other functions, as of a template, add up.
    """
    executions = decoding.Executions(file, coverage)
    counts: dict[tuple[object, str, int], int] = {}
    entries: dict[int, LineRange] = {}
    for row in file.lines():
        symbol = file.symbols.at(row.address)
        if row.is_statement:
            key = symbol, row.file, row.line
            counts[key] = max(counts.get(key, 0), executions[row.address])
        if symbol and symbol.address == row.address and symbol.name and ".cold" not in symbol.name:
            entries.setdefault(row.address, row)
    for (_, path, line), count in counts.items():
        sources[path].lines[line] += count

    for symbol in file.symbols.symbols:
        if (first := entries.get(symbol.address)) and first.file in sources:
            called = calls.get((file.image, file.elf.offset_of(symbol.address) or 0))
            name = printable(symbol.name).replace(",", ";")
            sources[first.file].starts.setdefault(name, first.line)
            # One that was found running, as by `attach`, had been called too.
            sources[first.file].calls[name] += 0 if called is None else max(called, 1)
    return bool(counts)


def _record(path: str, source: _Source) -> Iterator[str]:
    yield "TN:"
    yield f"SF:{_CONTROL.sub('?', path)}"
    names = sorted(source.starts, key=lambda name: (source.starts[name], name))
    yield from (f"FN:{source.starts[name]},{name}" for name in names)
    yield from (f"FNDA:{source.calls[name]},{name}" for name in names)
    yield f"FNF:{len(names)}"
    yield f"FNH:{len(+source.calls)}"
    yield from (f"DA:{line},{count}" for line, count in sorted(source.lines.items()))
    yield f"LF:{len(source.lines)}"
    yield f"LH:{len(+source.lines)}"
    yield "end_of_record"


def _command(request: Request, sources: dict[str, _Source]) -> str:
    options = ""
    if any(name.startswith("_Z") for source in sources.values() for name in source.starts):
        options += " --demangle-cpp"
    if absent := [path for path in sources if _CONTROL.search(path) or not os.path.isfile(path)]:
        request.notes.append(
            f"genhtml will not find {plural(len(absent), 'source file')} here, such as {absent[0]}"
        )
        options += " --ignore-errors source"
    return f"genhtml{options} {request.quoted()} -o {request.quoted()}.html"
