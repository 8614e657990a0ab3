"""For pytest: `--ptcap=failed` keeps a trace of each failing test, and `instruction_budget`.

pytest loads this in every run, so nothing else of ptcap is imported until it is used.
"""

from __future__ import annotations

import contextlib
import re
import shlex
import shutil
import warnings
import zlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

import ptcap
from ptcap.text import printable

if TYPE_CHECKING:
    from ptcap import Session, Tracer

LONGEST_NAME = 120
LISTED_FUNCTIONS = 5

_TRACER: pytest.StashKey[Tracer] = pytest.StashKey()  # of a test that is being recorded


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ptcap")
    group.addoption("--ptcap", choices=["failed", "all"], help="Record each test, and keep these.")
    group.addoption(
        "--ptcap-dir", default="ptcap-tests", metavar="DIR", help="Where. [ptcap-tests]"
    )
    group.addoption("--ptcap-python", action="store_true", help="With Python frames, in 3.12+.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "no_ptcap: --ptcap does not record this test")
    if config.getoption("--ptcap"):
        config.pluginmanager.register(_Recorder(config), "ptcap-recorder")


class _Recorder:
    """Records the thread that runs each test, without its fixtures."""

    def __init__(self, config: pytest.Config) -> None:
        self._keeps_all = config.getoption("--ptcap") == "all"
        self._has_python = bool(config.getoption("--ptcap-python"))
        self._sessions: dict[str, Path] = {}
        self._kept: dict[str, str] = {}
        if self._has_python:  # once, since CPython can switch them on only so many times
            from ptcap.capture.caller import python_frames

            try:
                config.add_cleanup(python_frames.activate())
            except ptcap.PtcapError as error:
                raise pytest.UsageError(f"--ptcap-python: {error.problem}") from None

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, None]:
        if item.get_closest_marker("no_ptcap"):
            yield
            return
        path = _path_for(item)
        with _or_warn(item):
            path.parent.mkdir(parents=True, exist_ok=True)
            tracer = ptcap.trace(output=path, force=True, lean=True, python=self._has_python)
            tracer.start()
            item.stash[_TRACER] = tracer
        yield
        if _TRACER in item.stash:
            del item.stash[_TRACER]
            with _or_warn(item):
                tracer.close()
                self._sessions[item.nodeid] = tracer.session.path

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        report: pytest.TestReport = (yield).get_result()
        if not (path := self._sessions.pop(item.nodeid, None)):
            return
        if report.failed or self._keeps_all:
            report.user_properties.append(("ptcap", str(path)))
            item.user_properties.append(("ptcap", str(path)))
            command = f"ptcap report {shlex.quote(str(path))}" + " --python" * self._has_python
            report.sections.append(("ptcap", f"its trace is kept: {command}"))
        else:
            shutil.rmtree(path)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if path := dict(report.user_properties).get("ptcap"):
            self._kept[report.nodeid] = str(path)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._kept:
            terminalreporter.section("ptcap sessions")
        for test, path in self._kept.items():
            terminalreporter.line(f"{test}: {path}")


@contextlib.contextmanager
def _or_warn(item: pytest.Item) -> Iterator[None]:
    try:
        yield
    except (ptcap.PtcapError, OSError) as error:
        with warnings.catch_warnings():
            warnings.simplefilter("always")  # it must not fail the test
            item.warn(pytest.PytestWarning(f"ptcap could not record this test: {error}"))


def _path_for(item: pytest.Item, suffix: str = "") -> Path:
    """The same in every run, and another for each test, whatever characters its name has."""
    name = re.sub(r"[^A-Za-z0-9_.]+", "-", item.nodeid)[-LONGEST_NAME:].strip("-.")
    mark = zlib.crc32(item.nodeid.encode(errors="backslashreplace"))
    folder = item.config.invocation_params.dir / str(item.config.getoption("--ptcap-dir"))
    return folder / f"{name}-{mark:08x}{suffix}"


@dataclass
class Spent:
    """What a block with a budget cost, once it has ended."""

    instructions: int = 0


Budget = Callable[..., contextlib.AbstractContextManager[Spent]]


@pytest.fixture
def instruction_budget(request: pytest.FixtureRequest) -> Budget:
    """`with instruction_budget(50_000):` fails the test if its thread runs more in the block.

    With `under="name"`, only the calls of that function count.
    """

    @contextlib.contextmanager
    def budget(limit: int, *, under: str | None = None) -> Iterator[Spent]:
        __tracebackhide__ = True
        spent, outer = Spent(), request.node.stash.get(_TRACER, None)
        if outer:  # regions do not nest
            outer.stop()
        try:
            overhead = 0 if under else _overhead()
            with ptcap.trace(lean=True) as tracer:
                yield spent
            spent.instructions = max(_count(tracer.session, under) - overhead, 0)
            if spent.instructions > limit:
                pytest.fail(_excess(request.node, tracer.session, spent.instructions, limit))
        finally:
            if outer:
                outer.start()

    return budget


def _count(session: Session, under: str | None) -> int:
    from ptcap import decode

    __tracebackhide__ = True
    if under:
        found = decode.function_calls(session, under, slowest=1)
        whole = found.instructions.total if found.instructions else 0
        count, gaps = whole + found.cut_short_instructions, found.gaps
    else:
        profile = decode.profile(session, tree=False)
        count, gaps = profile.instructions, profile.gaps
    if causes := [*(p.message for p in session.problems if p.is_loss), *map(str, gaps)]:
        pytest.fail(f"the block's trace is incomplete, so its count proves nothing: {causes[0]}")
    return count


@cache
def _overhead() -> int:
    """What an empty block counts: the Python that starts and stops the recording."""

    @contextlib.contextmanager
    def empty() -> Iterator[Tracer]:
        with ptcap.trace(lean=True) as tracer:
            yield tracer

    counts = []
    for _ in range(2):  # the first has more to set up
        with empty() as tracer:
            pass
        counts.append(_count(tracer.session, None))
    return min(counts)


def _excess(item: pytest.Item, session: Session, count: int, limit: int) -> str:
    from ptcap import decode

    path = _path_for(item, "-budget")
    shutil.rmtree(path, ignore_errors=True)
    shutil.copytree(session.path, path)
    busiest = decode.profile(session, tree=False).functions[:LISTED_FUNCTIONS]
    return "\n".join(
        [
            f"the block ran {count:,} instructions, and its budget is {limit:,}",
            *(f"{entry.instructions:>15,}  {printable(entry.function.name)}" for entry in busiest),
            f"its trace is kept: ptcap report {shlex.quote(str(path))}",
        ]
    )
