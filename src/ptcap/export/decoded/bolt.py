"""One binary's branches and fall-throughs, in the pre-aggregated format that perf2bolt reads.

B from to count mispredictions    a taken branch; 0 stands for any other image
F first last count                code that ran straight through
f address address count           a return to here, so the call before it fell through
"""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterator

from iced_x86 import Decoder, FlowControl

from ptcap import decode
from ptcap.answers.source_coverage import Executions
from ptcap.decode import Coverage, Image, ImageFile
from ptcap.decode.image_files import image_of
from ptcap.decode.x86 import LONGEST_INSTRUCTION, is_branch
from ptcap.errors import SessionError, UsageError
from ptcap.export._exporter import Request
from ptcap.export.decoded import decoding
from ptcap.reader.session.directory import Session

ELSEWHERE = 0
_SYSCALL = b"\x0f\x05"


def write(request: Request) -> str:
    session = request.session
    coverage = decoding.coverage_of(request, session)
    image = _choose(request, coverage)
    file = decode.open_image(session, image)
    if not file:
        raise SessionError(
            f"{session.path} has no ELF file for {image.filename}",
            remedy="choose a program or a library with --binary",
        )
    with request.path.open("w") as output:
        output.writelines(f"{line}\n" for line in _Profile(file, coverage).lines())

    if not file.elf.section(".symtab"):
        request.notes.append(
            f"{image.name} is stripped, which BOLT refuses; give perf2bolt the file as it was "
            "before it was stripped"
        )
    elif not file.elf.section(".rela.text"):
        request.notes.append(
            f"BOLT cannot reorder the functions of {image.name} unless it is linked with "
            "-Wl,--emit-relocs"
        )
    decoding.note_unseen(request, coverage.gaps)
    profile = request.quoted()
    return f"perf2bolt {shlex.quote(str(file.path))} --pa -p {profile} -o {profile}.fdata"


def _choose(request: Request, coverage: Coverage) -> Image:
    """The image that --binary names, or else the program that ran the most blocks."""
    blocks: Counter[Image] = Counter()
    for span, count in coverage.blocks.items():
        blocks[span.image] += count
    if name := request.options.binary:
        found = decoding.named(name, blocks)
        if len({image.filename for image in found}) > 1:
            paths = decoding.listed(image.filename for image in found)
            raise UsageError(f"{name} could be any of {paths}", remedy="give --binary the path")
    else:
        found = sorted(_programs(request.session) & blocks.keys()) or sorted(blocks)
    chosen = max(found, key=blocks.__getitem__)
    if others := [image.filename for image in found if image != chosen]:
        request.notes.append(
            f"the profile is of {chosen.filename}, which ran more than {decoding.listed(others)}; "
            "choose with --binary"
        )
    return chosen


def _programs(session: Session) -> set[Image]:
    """The first code of each address space, since the kernel maps the program before the rest."""
    firsts = set()
    for pid in {thread.pid for thread in session.threads}:
        is_first = True
        for _, mapping in session.mapping_changes(pid):
            if mapping and mapping.executable and is_first:
                firsts.add(mapping)
            is_first = not mapping or (is_first and not mapping.executable)
    return {image_of(session, mapping)[0] for mapping in firsts}


class _Profile:
    def __init__(self, file: ImageFile, coverage: Coverage) -> None:
        self._file, self._coverage = file, coverage

    def lines(self) -> Iterator[str]:
        taken: Counter[tuple[int, int]] = Counter()
        straight: Counter[tuple[int, int]] = Counter()
        returns: Counter[int] = Counter()
        for edge, count in self._coverage.edges.items():
            source = self._address(edge.image, edge.offset)
            target = self._address(edge.target_image, edge.target)
            if source == target == ELSEWHERE:
                continue
            (taken if edge.taken else straight)[source, target] += count
            if source == ELSEWHERE or self._is_return(edge.offset):
                returns[target] += count

        executions = Executions(self._file, self._coverage)
        for span, count in self._coverage.blocks.items():
            if first := self._address(span.image, span.offset):
                last, end = first + span.last - span.offset, first + span.size
                straight[first, last] += count
                if not self._jumps(span.last):  # a page or a system call ended it
                    straight[last, end] += min(count, executions[end])

        for (source, target), count in sorted(taken.items()):
            yield f"B {source:x} {target:x} {count} 0"
        for (first, last), count in sorted(straight.items()):
            if count and first < last and self._in_one_function(first, last):
                yield f"F {first:x} {last:x} {count}"
        for target, count in sorted(returns.items()):
            if self._in_one_function(target - 1, target):
                yield f"f {target:x} {target:x} {count}"

    def _address(self, image: Image, offset: int) -> int:
        return (image == self._file.image and self._file.address_of(offset)) or ELSEWHERE

    def _in_one_function(self, first: int, last: int) -> bool:
        """BOLT has no blocks for PLT stubs, and counts a range in one as a mismatch."""
        symbol = self._file.symbols.at(first)
        return bool(
            symbol and last < symbol.address + symbol.size and not symbol.name.endswith("@plt")
        )

    def _code(self, offset: int) -> bytes:
        return self._file.elf.data[offset : offset + LONGEST_INSTRUCTION]

    def _is_return(self, offset: int) -> bool:
        return Decoder(64, self._code(offset)).decode().flow_control == FlowControl.RETURN

    def _jumps(self, offset: int) -> bool:
        code = self._code(offset)
        return is_branch(code, 64) and not code.startswith(_SYSCALL)
