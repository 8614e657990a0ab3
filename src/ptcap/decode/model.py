"""The values that every view of a trace shares."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ptcap.text import plural

if TYPE_CHECKING:
    from ptcap.reader import Session

KEPT_GAPS = 1000


class Image(tuple[str]):
    """A file of code, equal to another with the same content, in any session and under any name.

    Where there is no file to compare, the build-id or else the name decides. Offsets within an
    image are file offsets, but in generated code and in the kernel they are addresses.
    """

    # A tuple of its identity, since coverage hashes an image for each block and each edge.
    filename: str
    build_id: str | None

    def __new__(cls, filename: str, build_id: str | None = None, content: str = "") -> Image:
        image = super().__new__(cls, (content or build_id or filename,))
        image.filename, image.build_id = filename, build_id
        return image

    def __reduce__(self) -> tuple[object, ...]:
        return Image, (self.filename, self.build_id, self._identity)

    @property
    def _identity(self) -> str:
        return self[0]

    @property
    def name(self) -> str:
        """The last part of the filename."""
        return self.filename.rpartition("/")[2] or self.filename

    def __repr__(self) -> str:
        return f"<Image {self.filename}>"


class Function(NamedTuple):
    """A function, which starts at `offset` in its image.

    One without a symbol is named like `gzip+0x4a10`. All the code of an image that lies in no
    known function counts as one, named like `[gzip]`, whose size is 0.
    """

    name: str
    image: Image
    offset: int
    size: int

    @property
    def kind(self) -> str:
        """`native`, `python`, or `inline` for a function's inlined copies, which have no place."""
        return "native"

    @property
    def file(self) -> str | None:
        """The source of a Python function."""
        return None


class InlinedFunction(Function):
    __slots__ = ()

    @property
    def kind(self) -> str:
        return "inline"


class PythonFunction(Function):
    """Its name is its qualified one, its image is its source, and its code is CPython's stub."""

    __slots__ = ()

    @property
    def kind(self) -> str:
        return "python"

    @property
    def file(self) -> str:
        return self.image.filename


_CAUSES = {
    "window": "a snapshot or a sample begins; what ran before it was not recorded",
    "lost": "trace was lost while recording",
    "overflow": "the processor's trace buffer overflowed",
    "altered": "the session has changed since it was recorded",
    "missing-code": "the session lacks the code",
    "bad-instruction": "the saved code has no valid instruction",
    "bad-packet": "the trace is damaged",
    "mismatch": "the trace does not fit the saved code",
    "unknown-return": "a compressed return belongs to a call that was not decoded",
}


class Gap(NamedTuple):
    """A place where some of what a thread ran is unknown.

    `kind` is `window`, `lost`, `overflow`, `altered`, `missing-code`, `bad-instruction`,
    `bad-packet`, `mismatch` or `unknown-return`. `offset` is in the stream's file. `address` is
    where the flow had come to, and `filename` what was mapped there. `instructions` counts the
    thread's so far.

    Decoding resumes at the next PSB after `window`, `lost` and `bad-packet`, and otherwise at the
    next address that the trace gives in code that the session has. On a processor that sends a
    branch's target after the outcomes of later branches, such as Broadwell, it waits for an
    interrupt, a system call or a PSB.
    """

    kind: str
    pid: int
    tid: int
    stream: str
    offset: int
    address: int | None
    filename: str | None
    time: int | None
    instructions: int

    @property
    def is_error(self) -> bool:
        """False for the start of a window, which was chosen."""
        return self.kind != "window"

    @property
    def cause(self) -> str:
        return _CAUSES[self.kind]

    def __str__(self) -> str:
        place = "" if self.address is None else f" at {self.address:#x}"
        place += f" in {self.filename}" if self.filename else ""
        return f"{self.cause}{place} (thread {self.tid}, {self.stream} offset {self.offset:#x})"


class Gaps:
    """The gaps of a whole trace. Iterating gives the first 1,000 of each kind; `counts` has all."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._kept: list[Gap] = []

    def add(self, gap: Gap) -> None:
        self.counts[gap.kind] += 1
        if self.counts[gap.kind] <= KEPT_GAPS:
            self._kept.append(gap)

    def __iter__(self) -> Iterator[Gap]:
        return iter(self._kept)

    def __bool__(self) -> bool:
        return bool(self._kept)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Gaps) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"<Gaps {dict(self.counts)}>"


def guess_note(guesses: int) -> str:
    return (
        f"call stacks are a guess in {plural(guesses, 'place')}, where a stack was switched or "
        "unwound; own counts are exact"
    )


def has_hardware_time(session: Session) -> bool:
    """Whether times are the program's own. Those of a software trace include the tracing."""
    return session.times == "measured"


def has_waits(session: Session) -> bool:
    """Whether a timeline can show waits. In a software trace, a filter hides where they begin."""
    return has_hardware_time(session) or (session.times == "inflated" and not session.config.filter)
