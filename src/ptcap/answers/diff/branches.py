"""Numbers the branches of two runs alike, but for those that are noise."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from ptcap.answers.diff.meetings import EXIT, Meetings
from ptcap.decode import _native as native
from ptcap.decode.stacks.roles import role_of
from ptcap.reader.model import is_generated

if TYPE_CHECKING:
    from ptcap.decode.code_regions import Region
    from ptcap.decode.model import Function, Image
    from ptcap.reader import Session

_SYSTEM = re.compile(
    r"(ld|ld-linux.*|ld-musl.*|lib(c|c\.musl.*|m|dl|rt|pthread))(-[\d.]+)?\.so[.\d]*|\[v(dso|syscall)\]"
)


class Branches:
    """Unless `everything` counts, those of the C library, the loader and stubs have no number.

    Nor have those of generated code, which has no place that lasts from run to run.
    """

    def __init__(self, sessions: tuple[Session, Session], everything: bool) -> None:
        self.regions: dict[int, Region] = {}  # by the number that logs have for them
        self.has_generated_code = False
        self._meetings, self._everything = Meetings(sessions), everything
        self._numbers: dict[tuple[Image, int], int] = {}
        self._places: list[tuple[Image, int]] = []

    def __len__(self) -> int:
        return len(self._places)

    def number_of(self, graph: int, offset: int) -> int:
        region = self.regions[graph]
        if not self._counts(region.function_at(offset)):
            return 0
        return self._number(region.names.image, region.offset + offset)

    def meeting_of(self, branch: int) -> int:
        """Of the ways that either run took, the branch's nearest post-dominator, or 0."""
        if not branch:
            return 0
        image, offset = self._places[branch - 1]
        meeting = self._meetings.of(image, offset)
        return 0 if meeting == EXIT else self._number(image, meeting)

    def _counts(self, function: Function) -> bool:
        if function.kind == "python" or is_generated(function.image.filename):
            self.has_generated_code = True
            return False
        is_system = (
            _SYSTEM.fullmatch(function.image.name) or role_of(function.name) & native.BLOCK_STUB
        )
        return self._everything or not is_system

    def _number(self, image: Image, offset: int) -> int:
        if (image, offset) not in self._numbers:
            self._places.append((image, offset))
            self._numbers[image, offset] = len(self._places)
        return self._numbers[image, offset]
